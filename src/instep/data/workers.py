"""Runs tasks through torch's loader, on workers that outlive a stop signal meant for their rank.

Slurm signals every process of a job. A stock worker dies of it, torch then raises in the rank, and the
emergency save is lost. Ignoring SIGTERM won't do, since the rank ends its workers with that same signal and
then waits for them. So workers keep the signals blocked, and a thread looks at who sent each one.
"""

import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch

from instep.data.fetching import Fetcher, IndexTask, Loaded, StreamTask

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}
_CAN_SHIELD = hasattr(signal, "sigtimedwait")
_ORPHAN_CHECK_S = 0.2


class _Tasks:
    """A sampler whose content can change, which a torch loader's own attribute can't."""

    current: Iterator[IndexTask | StreamTask]

    def __iter__(self) -> Iterator[IndexTask | StreamTask]:
        return self.current


class Workers:
    """``options`` are those of torch's loader. With ``num_workers=0`` the rank does the work."""

    def __init__(self, fetcher: Fetcher, options: dict[str, Any]) -> None:
        options = dict(options)
        if options.get("num_workers") and options.get("multiprocessing_context") is None:
            # Python 3.14 defaults to a fork server, which dies of the stop signal and ends the workers.
            default = "fork" if sys.platform == "linux" else None
            options["multiprocessing_context"] = multiprocessing.get_start_method(allow_none=True) or default
        options["worker_init_fn"] = partial(_start_worker, os.getpid(), options.get("worker_init_fn"))
        self._tasks = _Tasks()
        self._seeds = torch.Generator()  # or torch would draw the workers' seed from the global generator
        self._loader: torch.utils.data.DataLoader[Any] = torch.utils.data.DataLoader(
            cast(Any, fetcher),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            generator=self._seeds,
            **options,
        )

    def run(self, tasks: Iterator[IndexTask | StreamTask], seed: int) -> Iterator[Loaded]:
        self._tasks.current = tasks
        self._seeds.manual_seed(seed)
        with _shielded(self._loader.multiprocessing_context if self._loader.num_workers else None):
            results = iter(self._loader)
        for loaded in results:
            if loaded is None:
                return
            yield loaded


def _unchanged(loaded: Any) -> Any:
    return loaded


@contextmanager
def _shielded(context: Any) -> Iterator[None]:
    """A child inherits the signal mask, so workers started here are safe from their first instruction."""
    method = context and context.get_start_method()
    if not _CAN_SHIELD or method not in ("fork", "spawn"):
        yield
        return
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # starting it unblocks SIGTERM
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(rank_pid: int, users_init: Callable[[int], None] | None, worker_id: int) -> None:
    if _CAN_SHIELD and signal.pthread_sigmask(signal.SIG_BLOCK, ()) >= _STOP_SIGNALS:
        threading.Thread(target=_end_with_rank, args=(rank_pid,), name="instep-signals", daemon=True).start()
    info: Any = torch.utils.data.get_worker_info()
    # A worker_init_fn expects its own data set here. The record is frozen, hence the detour.
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_init is not None:
        users_init(worker_id)


def _end_with_rank(rank_pid: int) -> None:
    while os.getppid() == rank_pid:
        received = signal.sigtimedwait(_STOP_SIGNALS, _ORPHAN_CHECK_S)
        if received and received.si_signo == signal.SIGTERM and received.si_pid == rank_pid:
            break
    os._exit(0)
