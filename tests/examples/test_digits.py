import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support.examples import EXAMPLES, run_example
from torch.optim.optimizer import register_optimizer_step_post_hook

import instep

LAUNCHERS = {
    "python": [],
    "torchrun": [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ],
    "instep run": ["-m", "instep", "run", "-n", "2"],
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_it_learns_under_every_launcher(launcher, tmp_path):
    command = [sys.executable, *LAUNCHERS[launcher], EXAMPLES / "digits.py"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (accuracy,) = re.findall(r"held-out accuracy: ([0-9.]+)%", done.stdout)
    assert float(accuracy) >= 97
    assert "100%" in done.stderr
    assert not list(tmp_path.iterdir())


def test_it_stops_on_a_signal_and_resumes_to_the_same_weights(tmp_path):
    def preempt_the_last_rank():
        steps = []

        def count(*_):
            steps.append(None)
            if len(steps) == 30 and instep.rank() == instep.world_size() - 1:
                os.kill(os.getpid(), signal.SIGTERM)

        register_optimizer_step_post_hook(count)

    def train(nproc, name, **options):
        files = ["--checkpoints", tmp_path / name, "--output", tmp_path / f"{name}.pt"]
        return run_example(nproc, "digits.py", "--float64", "--epochs=2", *files, **options)

    train(2, "unbroken")
    output = train(2, "same", prepare=preempt_the_last_rank, status=instep.STOPPED)
    (stopped_at,) = re.findall(r"stopped at step (3[01])", output)
    shutil.copytree(tmp_path / "same", tmp_path / "resized")
    assert f"resuming at step {stopped_at} of 46" in train(2, "same")
    train(3, "resized")
    assert "resuming at step 46 of 46" in train(1, "same")

    unbroken, same, resized = (
        torch.load(tmp_path / f"{name}.pt") for name in ("unbroken", "same", "resized")
    )
    torch.testing.assert_close(same, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(resized, unbroken, rtol=0, atol=1e-9)
