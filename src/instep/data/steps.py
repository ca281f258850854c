"""Cuts an epoch's order into steps and deals each step to the ranks. Pure: no torch, no communication.

Every rank walks the same order, so all know where each step ends without asking the others.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Cut:
    """How to cut an order, and for which rank."""

    size: int
    """Items in a full step, over all ranks."""
    rank: int
    ranks: int
    drop_last: bool
    merge: bool
    """A tail of fewer items than ranks joins the step before."""


class Step(NamedTuple):
    """The positions ``start`` to ``end`` of an epoch's order, and this rank's share of them."""

    start: int
    end: int
    positions: Sequence[int]
    items: Sequence[Any]

    def indices(self) -> Sequence[int]:
        """Where the items stand in their data set. Keys that aren't 64-bit numbers count by their position."""
        try:
            return array("q", self.items)
        except (TypeError, OverflowError):
            return self.positions


def count_steps(items: int, cut: Cut) -> int:
    """How many steps ``cut_items`` makes of a whole epoch."""
    full, tail = divmod(items, cut.size)
    if not tail or cut.drop_last or (cut.merge and full and tail < cut.ranks):
        return full
    return full + 1


def cut_items(order: Iterable[Any], start: int, cut: Cut) -> Iterator[Step]:
    """Steps of ``cut.size`` items from position ``start`` on, dealt in turn like cards."""
    rest = islice(order, start, None)
    lookahead = cut.ranks if cut.merge and not cut.drop_last and cut.ranks > 1 else 0
    held: list[Any] = []
    while True:
        held += islice(rest, cut.size + lookahead - len(held))
        if not held or (cut.drop_last and len(held) < cut.size):
            return
        count = cut.size if len(held) == cut.size + lookahead else len(held)
        end = start + count
        yield Step(start, end, range(start + cut.rank, end, cut.ranks), held[cut.rank : count : cut.ranks])
        del held[:count]
        start = end


def cut_batches(batches: Iterable[Iterable[Any]], start: int, cut: Cut) -> Iterator[Step]:
    """Steps of one ready-made batch per rank, from item position ``start`` on. ``cut.size`` plays no part."""
    rest = _batches_from(batches, start)
    current = list(islice(rest, cut.ranks))
    while current and not (cut.drop_last and len(current) < cut.ranks):
        following = list(islice(rest, cut.ranks))
        items = list(chain.from_iterable(current))
        bounds = _halve_largest([0, *accumulate(map(len, current))], cut.ranks)
        share = list(range(*bounds[cut.rank : cut.rank + 2])) if cut.rank + 1 < len(bounds) else []
        if cut.merge and not cut.drop_last and sum(map(len, following)) < cut.ranks:
            before = len(items)
            items += chain.from_iterable(following)
            share += range(before + cut.rank, len(items), cut.ranks)
            following = []
        yield Step(start, start + len(items), [start + at for at in share], [items[at] for at in share])
        start += len(items)
        current = following


def _batches_from(batches: Iterable[Iterable[Any]], start: int) -> Iterator[list[Any]]:
    for batch in map(list, batches):
        if start < len(batch):
            yield batch[start:]
        start = max(start - len(batch), 0)


def _halve_largest(bounds: list[int], wanted: int) -> list[int]:
    """Split batches until every rank has one. Pooling them instead would mix a sampler's buckets."""
    while len(bounds) - 1 < min(wanted, bounds[-1]):
        low, high = max(pairwise(bounds), key=lambda span: span[1] - span[0])
        bounds = sorted([*bounds, (low + high + 1) // 2])
    return bounds
