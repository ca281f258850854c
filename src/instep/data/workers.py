"""Runs tasks, through torch's loader where they need its workers or its pinning."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, cast

import torch

from instep import loader_workers
from instep.data.fetching import Fetcher, Result, Task
from instep.runtime import internals


class _Tasks:
    """A sampler whose content can change, which a torch loader's own attribute can't."""

    current: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.current


class Workers:
    """``options`` are those of torch's loader. With ``num_workers=0`` the rank does the work."""

    def __init__(self, fetcher: Fetcher, options: dict[str, Any]) -> None:
        loader_workers.shield()
        options = dict(options)
        if options.get("num_workers") and options.get("multiprocessing_context") is None:
            # Python 3.14 defaults to a fork server, which dies of the stop signal and ends the workers.
            default = "fork" if sys.platform == "linux" else None
            options["multiprocessing_context"] = multiprocessing.get_start_method(allow_none=True) or default
        options["worker_init_fn"] = partial(_start_worker, options.get("worker_init_fn"))
        self._fetcher, self._tasks = fetcher, _Tasks()
        self._seeds = torch.Generator()  # or torch would draw the workers' seed from the global generator
        self._loader: torch.utils.data.DataLoader[Any] = torch.utils.data.DataLoader(
            cast(Any, fetcher),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=_unchanged,
            generator=self._seeds,
            **options,
        )

    def run(self, tasks: Iterator[Task], seed: int) -> Generator[Result]:
        """Closing the result ends the workers, unless they are persistent."""
        if self._loader.num_workers or self._loader.pin_memory:
            return self._run_in_loader(tasks, seed)
        return self._run_here(tasks)

    def _run_here(self, tasks: Iterator[Task]) -> Generator[Result]:
        """torch's loop marks each batch for a profiler even if none runs, which takes as long as a small batch."""
        for task in tasks:
            if internals.is_profiling():
                with torch.profiler.record_function("enumerate(DataLoader)#instep"):
                    result = self._fetcher[task]
                yield result
            else:
                yield self._fetcher[task]

    def _run_in_loader(self, tasks: Iterator[Task], seed: int) -> Generator[Result]:
        self._tasks.current = tasks
        self._seeds.manual_seed(seed)
        pid, end = os.getpid, internals.end_workers  # at exit, this may end after the module's names are gone
        results, owner = iter(self._loader), pid()
        try:
            yield from results
        finally:
            if not self._loader.persistent_workers and pid() == owner:
                end(results)


def _unchanged(loaded: Any) -> Any:
    return loaded


def _start_worker(users_init: Callable[[int], None] | None, worker_id: int) -> None:
    info: Any = torch.utils.data.get_worker_info()
    # A worker_init_fn expects its own data set here. The record is frozen, hence the detour.
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_init is not None:
        users_init(worker_id)
