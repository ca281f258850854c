import json
import os
import re
import subprocess
import sys

import psutil
import pytest
from support.jobs import GLOO, INSTEP, PLAIN


def printed_json(job):
    return sorted((json.loads(line.partition("] ")[2]) for line in job.out.splitlines()), key=str)


def test_ranks_get_torchruns_variables_and_node_rank(jobs):
    jobs.script(PLAIN, "import json; print(json.dumps(dict(os.environ)))")
    job = jobs.run("-n 2 --max-restarts 4", env={"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": None})
    first, second = sorted(printed_json(job), key=lambda env: env["RANK"])
    expected = {"RANK": "1", "LOCAL_RANK": "1", "ROLE_RANK": "1", "GROUP_RANK": "0", "NODE_RANK": "0"}
    expected |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "ROLE_WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "1"}
    expected |= {"ROLE_NAME": "default", "MASTER_ADDR": "127.0.0.1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    expected |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "4"}
    assert expected.items() <= second.items()
    for name in ("RUN_ID", "ERROR_FILE", "USE_AGENT_STORE", "SIGNALS_TO_HANDLE"):
        assert second[f"TORCHELASTIC_{name}"]
    assert first["MASTER_PORT"] == second["MASTER_PORT"]
    assert 1 <= int(second["OMP_NUM_THREADS"]) <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert job.report["outcome"] == "success"
    assert job.report["culprit"] is None
    assert job.err == ""


def test_arguments_arrive_untouched(jobs):
    jobs.script("import json, sys; print(json.dumps(sys.argv))")
    words = ["-n", "5", "a b", "$HOME; `x`", "", "--help", "é"]
    job = jobs.run("-n 2", "train.py", *words, "--local_rank=${local_rank}")
    assert printed_json(job) == [["train.py", *words, f"--local_rank={rank}"] for rank in (0, 1)]


def test_a_module_and_any_program_run(jobs):
    jobs.script("", name="package/__init__.py")
    jobs.script("print(__name__, __spec__.name)", name="package/__main__.py")
    assert jobs.run("-n 1 -m", "package").out == "__main__ package.__main__\n"
    job = jobs.run("-n 2 -c", "sh", "-c", "echo $RANK of $WORLD_SIZE")
    assert sorted(job.out.splitlines()) == ["[rank 0] 0 of 2", "[rank 1] 1 of 2"]


def test_standard_input_reaches_the_script(jobs):
    jobs.script("print(input().upper())")
    job = jobs.start("-n 1", stdin=subprocess.PIPE)
    job.process.communicate(b"typed\n")
    assert job.finish(0).out == "TYPED\n"


def test_jobs_started_together_get_different_ports(jobs):
    jobs.script(PLAIN, 'print("port", os.environ["MASTER_PORT"]); sys.stdin.read()')
    started = [jobs.start("-n 1", stdin=subprocess.PIPE) for _ in range(6)]
    assert len({job.wait_for(r"port (\d+)")[0] for job in started}) == 6
    for job in started:
        job.process.communicate()
        job.finish(0)


def test_on_one_node_the_launcher_listens_on_no_network(jobs):
    jobs.script(PLAIN, 'print("ready"); sys.stdin.read()')
    job = jobs.start("-n 2", stdin=subprocess.PIPE)
    job.wait_for("ready", 2)
    sockets = [c for p in [psutil.Process(job.process.pid), *job.tree()] for c in p.net_connections("inet")]
    assert [c for c in sockets if c.status == psutil.CONN_LISTEN] == []
    job.process.communicate()
    job.finish(0)


def test_a_plain_script_may_choose_its_own_port(jobs):
    jobs.script(PLAIN, 'os.environ["MASTER_PORT"] = sys.argv[1]\n', GLOO, "dist.barrier(); print('through')")
    port = subprocess.check_output(
        [
            sys.executable,
            "-c",
            "import socket; s = socket.socket(); s.bind(('', 0)); print(s.getsockname()[1])",
        ]
    )
    assert jobs.run("-n 2", "train.py", port.strip()).out.count("through") == 2


def test_bind_gives_each_rank_its_own_cores(jobs):
    if len(os.sched_getaffinity(0)) < 4 and psutil.cpu_count(logical=False) < 2:
        pytest.skip("needs two cores")
    jobs.script(PLAIN, "print(sorted(os.sched_getaffinity(0)))")
    first, second = printed_json(jobs.run("-n 2 --bind cores"))
    assert first
    assert second
    assert not set(first) & set(second)


def test_a_read_only_home_does_not_stop_a_job(jobs, tmp_path):
    jobs.script("raise SystemExit(3)")
    (tmp_path / "home").write_text("not a folder")
    env = os.environ | {"HOME": str(tmp_path / "home"), "XDG_STATE_HOME": "", "TMPDIR": str(tmp_path)}
    done = subprocess.run([INSTEP, "run", "train.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 3
    assert re.search(r"log: (.*)", done.stderr)[1].startswith(f"{tmp_path}/instep-runs-")
    again = subprocess.run([INSTEP, "report"], env=env, capture_output=True, text=True)
    assert again.stdout == done.stderr
