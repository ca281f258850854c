"""Runs many jobs with faults of random kind, rank and time, and counts what instep got wrong.

    python tools/soak.py [--jobs 300] [--seed 0] [--parallel 2]

leaked   jobs of which a process, socket file or shared memory outlived the grace period plus one second
blamed   jobs whose status, culprit or kind of failure was not the true one
hung     jobs that did not end, or in which a rank had to be killed after its script was over
"""

import argparse
import concurrent.futures
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

GRACE_S = 1.0
PATIENCE_S = 120
TRAINER = Path(__file__).with_name("soak_trainer.py")

# fault -> (exit status, kind of failure)
FROM_INSIDE = {
    "none": (0, None),
    "exception": (1, "exception"),
    "exception under finally": (1, "exception"),
    "loader error": (1, "exception"),
    "exit 0": (1, "exit"),
    "exit 7": (7, "exit"),
    "segfault": (139, "signal"),
    "abort": (134, "signal"),
    "sleep": (1, "hang"),
    "hold the GIL": (1, "hang"),
    "wrong size": (1, "mismatch"),
}
FROM_OUTSIDE = {
    "kill rank": (137, "signal"),
    "stop rank": (1, "hang"),
    "Ctrl-C": (130, None),
    "SIGTERM": (143, None),
    "SIGHUP": (129, None),
    "kill launcher": (-9, None),
    "kill group": (-9, None),
    "kill launcher while starting": (-9, None),
}
FAULTS = FROM_INSIDE | FROM_OUTSIDE


def processes_of(folder):
    """Every process of a job has its TMPDIR, whoever its parent is by now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(folder) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def strike(fault, launcher, folder, size, rank, rng):
    if fault == "kill launcher while starting":
        time.sleep(rng.uniform(0, 4))
    else:
        deadline = time.monotonic() + PATIENCE_S
        while len(list(folder.glob("pid-*"))) < size and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.5))
    if fault in ("kill rank", "stop rank"):
        pid = int(next(folder.glob(f"pid-{rank}-*")).name.rpartition("-")[2])
        os.kill(pid, signal.SIGKILL if fault == "kill rank" else signal.SIGSTOP)
    elif fault in ("kill group", "Ctrl-C"):
        os.killpg(launcher.pid, signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
    else:
        launcher.send_signal(getattr(signal, fault, signal.SIGKILL))


def soak_one(seed):
    """The fault, what went wrong, the seconds from a signal until nothing was left, and the output."""
    rng = random.Random(seed)
    fault, size = rng.choice(list(FAULTS)), rng.choice([2, 2, 3])
    rank, step = rng.randrange(size), rng.randrange(1, 30)
    engine = rng.choice(["ddp", "instep"])
    method = "spawn" if rng.random() < 0.1 else "fork"
    status, kind = FAULTS[fault]
    options = f"-n {size} --start-method {method} --grace {GRACE_S} --save-grace {GRACE_S} --log-dir logs"
    options += " --hang-timeout 4" if kind == "hang" else ""
    script = [TRAINER, engine, fault, rank, step]
    command = [sys.executable, "-m", "instep", "run", *options.split(), *map(str, script)]
    problems, took_s = set(), None
    with tempfile.TemporaryDirectory(prefix="soak") as name, open(f"{name}/output", "w+") as output:
        folder = Path(name)
        env = os.environ | {"TMPDIR": name}
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        launcher = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
        if fault in FROM_OUTSIDE:
            strike(fault, launcher, folder, size, rank, rng)
        struck_at = time.monotonic()
        try:
            launcher.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            problems.add("hung")
        # A launcher that ends by itself must have cleaned up by then.
        while (left := processes_of(folder)) and status < 0 and time.monotonic() < struck_at + GRACE_S + 1:
            time.sleep(0.02)
        if fault in FROM_OUTSIDE and kind != "hang":
            took_s = time.monotonic() - struck_at
        files = [path for path in folder.rglob("*") if path.is_socket()]
        files += [p for mark in folder.glob("shm-*") if (p := Path("/dev/shm", mark.name[4:])).exists()]
        if left or files or (took_s or 0) > GRACE_S + 1:
            problems.add("leaked")
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        text = (folder / "output").read_text()
        if "its script had ended" in text:
            problems.add("hung")
        if launcher.wait() != status or (status >= 0 and not is_rightly_blamed(folder, kind, rank, size)):
            problems.add("blamed")
    told = f"seed {seed}: {fault}, rank {rank} of {size}, {engine}, {method}: status {launcher.returncode}"
    return fault, problems, took_s, f"{told}, {took_s} s, left {left} {files}\n{text}"


def is_rightly_blamed(folder, kind, rank, size):
    try:
        culprit = json.loads((folder / "logs/report.json").read_text())["culprit"]
    except OSError:
        return False
    if culprit is None or kind is None:
        return culprit is kind
    # Of two ranks that disagree, nobody can tell which is wrong.
    return culprit["kind"] == kind and (culprit["rank"] == rank or (kind == "mismatch" and size == 2))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first job's; the others count up")
    parser.add_argument("--parallel", type=int, default=2)
    args = parser.parse_args()
    faults, wrong, slowest_s = Counter(), Counter(), 0.0
    with concurrent.futures.ThreadPoolExecutor(args.parallel) as pool:
        for fault, problems, took_s, details in pool.map(soak_one, range(args.seed, args.seed + args.jobs)):
            faults[fault] += 1
            wrong.update(problems)
            slowest_s = max(slowest_s, took_s or 0)
            if problems:
                print(f"{', '.join(problems).upper()} {details}", flush=True)
            if faults.total() % 25 == 0:
                print(f"{faults.total()} of {args.jobs} jobs", file=sys.stderr, flush=True)
    print(", ".join(f"{fault}: {count}" for fault, count in sorted(faults.items())))
    print(f"longest time from a signal until nothing was left: {slowest_s:.2f} s (grace {GRACE_S:g} s)")
    print(
        f"{args.jobs} jobs: {wrong['leaked']} leaked, {wrong['blamed']} wrongly blamed, {wrong['hung']} hung"
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
