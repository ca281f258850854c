"""Real measurements, of which the shape is checked and never the speed."""

import json
import re
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.cluster import wait_until
from support.commandline import INSTEP

from instep import cli
from instep.bench import jobs, results
from instep.bench.figures import Figure, series
from instep.bench.suites import SUITES, allreduce, steps
from instep.cli import bench
from instep.errors import InstepError

ROOT = Path(__file__).parents[2]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_checkpoints(figures):
    node, shards, growth, timed = figures[0], figures[1:7], figures[7], figures[8:]
    assert [figure["at_most"] for figure in timed] == [1.1, 0.2, 1, None, 1.1, 1.1]
    assert [len(figure["ours"]["samples"]) for figure in timed] == [2, 2, 2, 1, 2, 2]
    assert node["facts"]["bytes"] == pytest.approx(10e6, rel=0.05)
    assert node["score"] > 90 and node["peer"]["median"] > 90  # a copy of the state can't go unseen
    shares = [figure["facts"]["bytes"] / node["facts"]["bytes"] for figure in shards]
    assert shares == pytest.approx([2 / 3] * 3 + [1 / 2] * 3)
    assert shards[3]["name"].startswith("10 MB, FSDP2: what a rank reads") and shards[3]["score"] > 90
    assert "over 10 background saves" in growth["name"]


def test_from_the_command_to_the_published_page(tmp_path):
    words = [
        "--quick",
        "steps",
        "sweep",
        "nodes",
        "checkpoints",
        "--json",
        "--cpu",
        "-n",
        "2",
        "--models",
        "small",
    ]
    printed = run(INSTEP, "bench", *words, "--batch-sizes", "4,8", "--folder", tmp_path)
    assert not any(tmp_path.iterdir())
    suites = json.loads(printed)["suites"]
    step = suites["steps"]["figures"][0]
    assert step["peer"]["label"] in ("DDP", "tuned DDP") and len(step["ours"]["samples"]) == 2
    assert step["score"] == pytest.approx(step["peer"]["median"] / step["ours"]["median"])
    assert step["met"] == (step["score"] >= 2.2)
    swept = {
        (f["facts"]["batch"], f["facts"]["ranks"], f["facts"]["backend"]) for f in suites["sweep"]["figures"]
    }
    assert swept == {(batch, *job) for batch in (4, 8) for job in ((1, ""), (2, "shm"), (2, "gloo"))}
    _, shm, gloo, *_ = suites["sweep"]["figures"]
    assert shm["peer"] == gloo["peer"] and shm["facts"]["shared_memory"] > gloo["facts"]["shared_memory"]
    gathering, spreading, both, _ = (figure["score"] for figure in suites["nodes"]["figures"])
    assert gathering + spreading == pytest.approx(both, rel=1e-3)
    check_checkpoints(suites["checkpoints"]["figures"])

    (tmp_path / "bench.json").write_text(printed)
    page = Path(shutil.copy(ROOT / "docs/performance.md", tmp_path))
    before = page.read_text()
    run(sys.executable, ROOT / "tools/publish_figures.py", tmp_path / "bench.json", "--docs", tmp_path)
    blocks = re.compile(r"<!-- figures: .*?<!-- end -->", re.DOTALL)
    assert blocks.split(page.read_text()) == blocks.split(before)
    assert "| small, batch 4, 2 ranks, gloo |" in page.read_text() and "`--quick` run" in page.read_text()
    assert "| 10 MB: blocking save |" in page.read_text()
    assert {path.name for path in tmp_path.glob("images/*")} == {"steps.png", "sweep.png"}


def test_the_readme_gets_headlines_and_the_page_our_losses(tmp_path):
    place = {"ranks": 2, "nodes": 1, "device": "cpu", "threads": 1}
    summed = {"size": 16 << 20, "peer": "torch", "place": place, "times": {"instep": [2], "Gloo": [1]}}
    times = {"instep": [1], "no communication": [1], "DDP": [3], "tuned DDP": [4]}
    found = {
        "start": [
            Figure("command to first step, 2 ranks", "s", series("instep", [1]), series("torchrun", [2]))
        ],
        "allreduce": [allreduce.figure(summed)],
        "steps": list(steps.figures({"model": "small", "times": times, "place": place})),
        "recovery": [],
    }
    (tmp_path / "docs").mkdir()
    page, readme = tmp_path / "docs/performance.md", tmp_path / "README.md"
    page.write_text("<!-- figures: machine -->\n<!-- end -->\n<!-- figures: shortfalls -->\n<!-- end -->\n")
    readme.write_text("<!-- figures: headline -->\n<!-- end -->\n")

    def publish(found):
        outcomes = {name: results.Outcome(figures) for name, figures in found.items()}
        (tmp_path / "in.json").write_text(json.dumps(results.document(results.machine(), False, outcomes)))
        run(sys.executable, ROOT / "tools/publish_figures.py", tmp_path / "in.json", "--docs", page.parent)
        return (
            re.findall(r"^\| (\w+).* (\S+x)", readme.read_text(), re.MULTILINE),
            re.findall(r"^  - (.*?) \(", page.read_text(), re.MULTILINE),
            re.findall(r"^- [\d-]+, (.*?):", page.read_text(), re.MULTILINE),
        )

    ratios, losses, runs = publish(found)
    assert ratios == [("command", "2.00x"), ("all", "0.500x"), ("training", "3.00x")]
    assert losses == ["all-reduce of 16 MiB, 2 ranks"] * 2 and runs == ["start, allreduce, steps, recovery"]

    slower = Figure("command to first step, 2 ranks", "s", series("instep", [4]), series("torchrun", [2]))
    ratios, later_losses, runs = publish({"start": [slower]})
    assert ratios == [("command", "0.500x"), ("all", "0.500x"), ("training", "3.00x")]
    assert later_losses == [*losses, slower.name] and runs == ["allreduce, steps, recovery", "start"]

    twice = [tmp_path / "in.json"] * 2
    run(sys.executable, ROOT / "tools/publish_figures.py", *twice, "--docs", page.parent)
    assert re.findall(r"^- [\d-]+, (.*?):", page.read_text(), re.MULTILINE) == runs


def test_the_page_has_a_place_for_every_suite():
    marked = re.findall(r"<!-- figures: (.*?) -->", (ROOT / "docs/performance.md").read_text())
    assert sorted(marked) == sorted(
        [*SUITES, "machine", "shortfalls", "two hosts steps", "two hosts pairs", "two hosts recovery"]
    )


def test_over_ssh(cluster):
    words = [INSTEP, "bench", "sweep", "--quick", "--cpu", "--hosts", "node1:2,node2:1", "--models", "small"]
    shown = cluster.run("head", [*words, "--batch-sizes", "4", "--backends", "shm,gloo,nccl"]).stdout
    rows = re.findall(r"batch 4, (\d) ranks, (\w+) .* items/s.*DDP .*% efficient", shown)
    assert rows == [("2", "shm"), ("2", "gloo"), ("3", "gloo")]
    assert "nccl was not measured" in shown


def test_the_plain_script_is_restarted_and_resumes(tmp_path):
    words = [
        *jobs.local("instep", 2),
        "--max-restarts=1",
        jobs.PLAIN_SCRIPT,
        "endure",
        tmp_path / "saved",
        "1",
    ]
    with jobs.Job(words, jobs.ALIKE) as job:
        events = [job.read() for _ in range(6)]
    first, second = (event for event in events if event["event"] == "crash")
    assert second["at"] > first["at"] and second["step"] > 1 and (tmp_path / "saved").exists()


def test_a_job_that_fails_says_why():
    failing = jobs.Job([sys.executable, "-c", "raise KeyError('lost')"])
    with failing, pytest.raises(InstepError, match=r"(?s)status 1 .*KeyError: 'lost'"):
        failing.read()


def test_a_sweep_with_no_usable_backend_fails_before_it_measures():
    def no_room_to_share():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    line = "bench sweep --cpu -n 2 --quick --json --models small --backends nccl,shm"
    done = subprocess.run(
        [INSTEP, *line.split()], capture_output=True, text=True, preexec_fn=no_room_to_share
    )
    assert done.returncode == 1 and "nccl was not" in done.stderr and "shm was not" in done.stderr
    assert json.loads(done.stdout)["suites"]["sweep"]["figures"] == []


def test_a_sweep_says_that_it_left_out_shared_memory(monkeypatch):
    monkeypatch.setenv("INSTEP_SHM", "0")
    line = "bench sweep --cpu -n 2 --quick --json --models small --batch-sizes 2"
    suite = json.loads(run(INSTEP, *line.split()))["suites"]["sweep"]
    assert [figure["facts"]["backend"] for figure in suite["figures"]] == ["", "gloo"]
    assert "shm was not measured" in suite["notes"][0]


def test_a_failed_suite_spares_the_others(monkeypatch, capsys):
    def findings(name, setup):
        yield f"{name} began"
        if name == "start":
            raise OSError("no room")

    monkeypatch.setattr(bench, "findings", findings)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert cli.exit_status(["bench", "start", "nodes", "--json"]) == 1
    shown = capsys.readouterr()
    suites = json.loads(shown.out)["suites"]
    assert suites["nodes"]["notes"] == ["nodes began"] and suites["nodes"]["error"] is None
    assert "no room" in suites["start"]["error"] and "start did not finish" in shown.err


def test_a_signal_ends_the_job_and_keeps_the_results():
    with subprocess.Popen([INSTEP, "bench", "recovery", "--json"], stdout=subprocess.PIPE) as process:
        wait_until(lambda: len(psutil.Process(process.pid).children(recursive=True)) > 1)
        process.terminate()
        printed = process.communicate()[0]
    assert process.returncode == 130 and json.loads(printed)["suites"]["recovery"]["error"] == "interrupted"


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
def test_a_second_signal_does_not_cut_the_ending_of_a_job_short(second):
    script = f"""
import signal
from instep import cli
from instep.cli import bench

def findings(name, setup):
    try:
        yield signal.raise_signal(signal.SIGTERM)
    finally:
        signal.raise_signal({int(second)})
        print("the job was ended")

bench.findings = findings
raise SystemExit(cli.exit_status(["bench", "start", "--json"]))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert ended.returncode == 130 and "the job was ended" in ended.stdout


def test_host_options_reach_the_jobs_unchanged():
    words = ["--hosts=a:2", "--hosts=b", "--ssh", "env 'A=b c' ssh", "-x", "K=v w", "--nnodes=2", "-n3"]
    context = bench.command.make_context("bench", words)
    passed = bench._setup(context.params).hosts
    assert bench.command.make_context("bench", list(passed)).params == context.params
    assert context.params["ssh"] == ("env", "A=b c", "ssh")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("speed", "There is no suite 'speed'"),
        ("-n 1", "at least 2 ranks"),
        ("--models huge", "expected one of small"),
        ("--batch-sizes 8,0", "from 1 up"),
        ("--sizes 100", "such as 100MB,2GB"),
        ("--sizes 2GB,0.1MB", "from 1MB up"),
        ("--folder /no/such/folder", "a folder that exists"),
        ("--hostfile /no/such/file", "/no/such/file"),
    ],
)
def test_bad_input_gets_one_line(line, complaint, capsys):
    assert cli.exit_status(["bench", *line.split()]) == 2
    [said] = capsys.readouterr().err.splitlines()
    assert complaint in said
