"""The suites. Each is the ``run`` of a module here, and yields figures, or a sentence on what it left out."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass

from instep.bench.figures import Figure
from instep.bench.jobs import Setup

Findings = Iterator[Figure | str]


@dataclass(frozen=True)
class Suite:
    summary: str
    rough_s: int
    """Its share of the progress bar."""
    travels: bool = False
    """It runs on the ranks, devices and hosts that the user names. The others stay on this machine."""
    scales: bool = False
    """It stays on this machine, but runs on the ranks and devices that the user names."""


SUITES = {
    "start": Suite("time to the first step, and idle memory, against torchrun", 80),
    "allreduce": Suite("all-reduce against torch.distributed and Open MPI", 50, travels=True),
    "steps": Suite("training steps against stock DDP, ZeRO and no communication", 220, travels=True),
    "overhead": Suite("the cost of being watched, and of should_stop", 50),
    "checks": Suite("the cost of the checks and the time report, against torchrun", 220),
    "loader": Suite("an epoch of cheap items against torch's DataLoader", 35),
    "recovery": Suite("restarts, and throughput among crashes, against torchrun", 90),
    "snapshots": Suite(
        "the cost of a snapshot, and throughput among crashes with them, against torchrun and torchft", 240
    ),
    "checkpoints": Suite(
        "saves and restores against torch.save, async_save and torch.load", 260, scales=True
    ),
    "frameworks": Suite(
        "starts and restarts of Trainer and Lightning against torchrun, and instep.launch", 900
    ),
    "nodes": Suite("one coordinator with many simulated nodes", 15),
    "growth": Suite("5,000 parameters, ten times the model, 32 ranks", 310),
    "sweep": Suite("backend x ranks x batch size: items a second and scaling", 20, travels=True),
}


def findings(name: str, setup: Setup) -> Findings:
    found: Findings = importlib.import_module(f"{__name__}.{name}").run(setup)
    return found
