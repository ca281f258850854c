"""Turns a step into a batch, in the rank or in a worker.

torch's loader sees a map-style data set whose indices are the tasks below. A task holds everything that
changes between epochs, so persistent workers need no other word from the rank.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset, TensorDataset, default_collate, default_convert

from instep.data import randomness, sampling
from instep.data.items import ItemReader
from instep.data.steps import Cut, Step, cut_items
from instep.data.streams import Trace, Tracer

IndexTask = tuple[tuple[int, ...], Sequence[int], Sequence[Any]]
"""A key, which seeds an item together with its position, then the positions and the indices."""
Fetched = tuple[Any, frozenset[str] | None]
"""The answer to that: the batch, and the reader's news. With classes, the two take three times as long to pickle."""


@dataclass(frozen=True, slots=True)
class StreamTask:
    """Asks for the next step of a stream. Another ``visit`` starts the stream again."""

    key: tuple[int, ...]
    visit: int
    epoch: int
    start: int
    cut: Cut


@dataclass(frozen=True, slots=True)
class SampleTask:
    """A worker does this too, since a data set may open its files on first use, or need ``worker_init_fn``."""

    indices: Sequence[Any]


@dataclass(slots=True)
class Receipt:
    """What a batch stands for. Being no container, it passes through torch's pinning as it is."""

    start: int
    end: int
    indices: Sequence[int]
    """Of this rank's items, or their positions in a stream. Empty when it has no batch in this step."""
    trace: Trace | None = None


class Loaded(NamedTuple):
    receipt: Receipt
    batch: Any


@dataclass(frozen=True, slots=True)
class StreamEnd:
    trace: Trace


Task = IndexTask | StreamTask | SampleTask
Result = Fetched | Loaded | sampling.Sample | StreamEnd
_DRAW_NOTHING = frozenset((TensorDataset, torch.Tensor, list, tuple, range))
"""Data sets of these exact types need no seeding, and no trial."""


class Fetcher:
    def __init__(self, dataset: Any, collate: Callable[[Any], Any], batched: bool, items: ItemReader) -> None:
        self.dataset = dataset
        self._items = items
        self._collate = collate
        self._batched = batched
        self._visit = -1
        self._stream: Iterator[Step] = iter(())
        self._tracer = Tracer()

    def __getitem__(self, task: Task) -> Result:
        try:
            if isinstance(task, tuple):
                key, positions, indices = task
                batch = self._join(self._read(*task), key, positions) if indices else None
                return batch, self._items.news()
            if isinstance(task, SampleTask):
                return sampling.sample(self.dataset, task.indices)
            if (step := self._next_of_stream(task)) is None:
                return StreamEnd(self._tracer.trace(is_whole=True))
            receipt = Receipt(step.start, step.end, step.positions, self._tracer.trace_if_due())
            return Loaded(receipt, self._join(step.items, task.key, step.positions) if step.items else None)
        except StopIteration as error:
            raise RuntimeError("The data set or collate_fn raised StopIteration in an epoch.") from error

    def _join(self, items: Any, key: tuple[int, ...], positions: Sequence[int]) -> Any:
        items = items if self._batched else items[0]
        if self._collate in (default_collate, default_convert):  # they draw nothing
            return self._collate(items)
        with randomness.borrowed():
            randomness.reseed("collate", key, positions[0])
            return self._collate(items)

    def _next_of_stream(self, task: StreamTask) -> Step | None:
        if task.visit != self._visit:
            self._visit, self._tracer = task.visit, Tracer()
            self._stream = randomness.isolated(self._stream_steps(task), "stream", task.key)
        return next(self._stream, None)

    def _stream_steps(self, task: StreamTask) -> Iterator[Step]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(task.epoch)
        items = self._tracer.follow(self.dataset) if task.cut.ranks > 1 else self.dataset
        yield from cut_items(items, task.start, task.cut)

    def _read(self, key: tuple[int, ...], positions: Sequence[int], indices: Sequence[Any]) -> Any:
        dataset: Any = self.dataset
        while type(dataset) is Subset and all(isinstance(index, int) for index in indices):
            dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
        if type(dataset) in _DRAW_NOTHING:
            return [dataset[index] for index in indices]
        if getattr(dataset, "__getitems__", None):
            with randomness.borrowed():
                randomness.reseed("item", key, positions[0])
                return dataset.__getitems__(list(indices))
        return self._items.read(dataset, indices, key, positions)
