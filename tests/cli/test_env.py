import json
import subprocess
import sys


def env_command(*args, **variables):
    command = [sys.executable, "-X", "importtime", "-m", "instep", "env", *args]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    imports = [line for line in done.stderr.splitlines() if line.startswith("import time")]
    assert not any(line.endswith((" torch", " mpi4py")) for line in imports)
    return done.returncode, done.stdout, [line for line in done.stderr.splitlines() if line not in imports]


def test_json_has_null_for_what_variables_cannot_tell():
    _, out, _ = env_command("--json", PMI_RANK="1", PMI_SIZE="4")
    shown = json.loads(out)
    assert (shown["source"], shown["rank"], shown["world_size"]) == ("mpich", 1, 4)
    for name in "local_rank", "local_world_size", "node_rank", "master_addr", "master_port":
        assert shown[name] is None


def test_the_table_says_where_each_value_came_from():
    _, out, _ = env_command(PMI_RANK="1", PMI_SIZE="4", MASTER_ADDR="first")
    rows = [line.split() for line in out.splitlines()]
    assert ["rank", "1", "PMI_RANK"] in rows
    assert ["master_addr", "first", "MASTER_ADDR"] in rows


def test_bad_variables_get_one_line():
    status, out, [line] = env_command(RANK="1")
    assert (status, out) == (2, "")
    assert "RANK is 1, but WORLD_SIZE is not set" in line
