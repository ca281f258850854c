"""A loader's position, and the loops that move it. Plain loops and ``windows`` share it."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, repeat, tee
from typing import Any

from instep import activity
from instep.data import randomness, sampling
from instep.data.agreement import Agreement
from instep.data.attendance import Attendance
from instep.data.board import Board
from instep.data.fetching import Fetcher, Loaded, Receipt, SampleTask, StreamEnd, StreamTask
from instep.data.gathering import Trail
from instep.data.items import ItemReader
from instep.data.order import Order
from instep.data.steps import Cut, Step, count_steps
from instep.data.workers import Workers
from instep.errors import InstepError
from instep.runtime.members import Group, members_of


@dataclass(frozen=True, slots=True)
class Batching:
    per_rank: int | None
    overall: int | None
    drop_last: bool
    batched: bool
    collate: Callable[[Any], Any]


@dataclass(slots=True)
class Visit:
    """One loop over a loader."""

    epoch: int
    cut: Cut
    sharers: int
    """The number of ranks if a sampler or stream has done the sharding, so that positions are one rank's. Else 1."""
    generation: int
    steps: Generator[Loaded]
    seen: Trail = field(default_factory=Trail)


class Cursor:
    def __init__(
        self, order: Order, batching: Batching, group: Group, checks_data: bool, options: dict[str, Any]
    ) -> None:
        self.order = order
        self.epoch = self.consumed = 0
        self.seen = Trail()
        self._batching = batching
        self._group = group
        self._options = options
        self._items = ItemReader()
        self._workers = self._new_workers()  # now, so that torch refuses bad options now
        board = Board(order.dataset_length(), group)
        self._agreement, self._attendance = Agreement(board, not order.may_be_local()), Attendance(board)
        self._checks_data = checks_data
        self._has_compared_items = False
        self._generation = 0  # counts up to invalidate the loops that are under way
        self._restored = False
        self._checked_epoch: int | None = None
        self._counts: dict[tuple[int, Cut, int], int] = {}

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._generation += 1
            self._move(epoch, 0)

    def restore(self, epoch: int, consumed: int) -> None:
        self._generation += 1
        self._move(epoch, consumed)
        self._restored = True

    def count(self, merge: bool) -> int:
        """Steps in a whole epoch. Raises ``TypeError`` where that is unknown."""
        cut, _ = self._cut(merge)
        length = self.order.length(cut)
        if not self.order.batched:
            return count_steps(length, cut)
        key = self.epoch, cut, length
        if key not in self._counts:
            self._counts[key] = sum(1 for _ in self.order.steps(self.epoch, 0, cut))
            self._move(self.epoch, self.consumed)  # some samplers advance their epoch when they are read
        return self._counts[key]

    def begin(self, merge: bool) -> Visit:
        cut, sharers = self._cut(merge)
        for sampler in self.order.samplers():
            told = getattr(sampler, "epoch", None)
            if hasattr(sampler, "set_epoch") and isinstance(told, int):
                self.set_epoch(told)  # we keep it equal to the loader's, so the user changed it
        self._move(self.epoch, self.consumed if self._restored else 0)
        self._check_position()
        sample = self._compare_ranks(cut) if cut.ranks * sharers > 1 else []
        self._tell_checks(None if self._restored else self.epoch)
        self._restored = False
        if self._options.get("persistent_workers"):
            self._generation += 1  # the workers can serve one loop only
        else:
            self._workers = self._new_workers()

        epoch, start = self.epoch, self.consumed // sharers
        key: tuple[int, ...] = (self.order.seed, epoch)
        if sharers > 1 and not self.order.is_stream:
            key += (members_of(self._group, "instep.DataLoader").index,)
        workers_seed = randomness.seeds_for("workers", key, cut.rank)[0]
        if self.order.is_stream:
            results = self._workers.run(
                repeat(StreamTask(key, self._generation, epoch, start, cut)), workers_seed
            )
            steps = self._streamed_steps(results, epoch, self._checks_data and cut.ranks > 1)
        else:
            planned, ahead = tee(self.order.steps(epoch, start, cut))
            tasks = ((key, step.positions, step.items) for step in ahead)
            steps = self._indexed_steps(self._workers.run(chain(sample, tasks), workers_seed), planned, epoch)
        return Visit(epoch, cut, sharers, self._generation, steps)

    def _indexed_steps(
        self, results: Generator[Any], planned: Iterator[Step], epoch: int
    ) -> Generator[Loaded]:
        with contextlib.closing(results):
            for result in results:
                if isinstance(result, sampling.Sample):
                    self._has_compared_items = True
                    self._agreement.check_items(epoch, result)
                    continue
                step, (batch, news) = next(planned), result
                if news is not None:
                    self._items.learn(news)
                yield Loaded(Receipt(step.start, step.end, step.indices()), batch)

    def _streamed_steps(self, results: Generator[Any], epoch: int, compares: bool) -> Generator[Loaded]:
        with contextlib.closing(results):
            for result in results:
                trace = result.trace if isinstance(result, StreamEnd) else result.receipt.trace
                if trace is not None and compares:
                    waits, self._has_compared_items = not self._has_compared_items, True
                    self._agreement.check_stream(epoch, trace, waits=waits)
                if isinstance(result, StreamEnd):
                    return
                yield result

    def take(self, visit: Visit, count: int) -> list[Loaded]:
        """Up to ``count`` steps. They count as consumed only once they are committed."""
        if visit.generation != self._generation:
            raise InstepError(
                "This loop can't go on: its loader was restored, set to another epoch, or lent its "
                "persistent workers to another loop. Leave the loop and start a new one."
            )
        if visit.cut.ranks * visit.sharers > 1:
            self._agreement.check_draws()
        return list(islice(visit.steps, count))

    def commit(self, visit: Visit, receipt: Receipt) -> None:
        visit.seen.extend(receipt.indices)
        self.seen = visit.seen
        self.consumed = receipt.end * visit.sharers
        if visit.epoch != self.epoch:
            self._move(visit.epoch, self.consumed)

    def finish(self, visit: Visit) -> None:
        self.seen = visit.seen
        self._move(visit.epoch + 1, 0)
        self._attendance.loop_ended()
        self._tell_checks(None)

    def _tell_checks(self, epoch: int | None) -> None:
        if self.order.shuffle or any(getattr(one, "shuffle", None) is True for one in self.order.samplers()):
            for listener in activity.on_loop:
                listener(self, epoch)

    def _move(self, epoch: int, consumed: int) -> None:
        self.epoch, self.consumed = epoch, consumed
        for sampler in self.order.samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def _cut(self, merge: bool) -> tuple[Cut, int]:
        members, batching = members_of(self._group, "instep.DataLoader"), self._batching
        rank, ranks = members.index, len(members.ranks)
        size = batching.overall or (batching.per_rank or 1) * ranks
        if not self.order.is_presharded(rank, ranks):
            return Cut(size, rank, ranks, batching.drop_last, merge and batching.batched and size >= ranks), 1
        if size % ranks:
            raise InstepError(
                f"The sampler or stream shards by itself, so global_batch_size={size} must be a multiple of the "
                f"{ranks} ranks. Leave the sharding to the loader to use any size."
            )
        return Cut(size // ranks, 0, 1, batching.drop_last, merge=False), ranks

    def _check_position(self) -> None:
        length = self.order.dataset_length()
        if self.order.sampler is None and length is not None and self.consumed > length:
            raise InstepError(
                f"The restored position is item {self.consumed} of epoch {self.epoch}, but the data set "
                f"has {length} items. Restore with the same data, or call set_epoch to move on."
            )

    def _compare_ranks(self, cut: Cut) -> list[SampleTask]:
        """Returns what a worker has to do for the comparison of items."""
        order, epoch, is_first = self.order, self.epoch, self._checked_epoch is None
        self._attendance.loop_began()
        self._agreement.loop_began(epoch)
        if self._checked_epoch != epoch:
            self._checked_epoch = epoch
            if self._checks_data and not order.is_stream:
                self._agreement.check_length(epoch, order.dataset_length(), waits=is_first)
            # A sampler that keeps state can come apart later, when one rank has read it more often than another.
            if cut.ranks > 1 and (is_first or order.sampler is not None):
                opening = order.opening(epoch, cut)
                self._move(epoch, self.consumed)
                self._agreement.check_order(epoch, opening)
        if order.is_stream or self._has_compared_items or not self._checks_data:
            return []
        indices = order.some_indices(epoch, cut)
        self._move(epoch, self.consumed)
        return [SampleTask(indices)]

    def _new_workers(self) -> Workers:
        batching = self._batching
        fetcher = Fetcher(self.order.dataset, batching.collate, batching.batched, self._items)
        return Workers(fetcher, self._options)
