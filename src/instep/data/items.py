"""Reads items as if the global generators were seeded for each, but seeds only those that the data set uses.

Seeding all three takes many times as long as reading a cheap item. So a data set is on trial at first: all are seeded,
and those that it uses are noted. After that the others are only compared, before and after a batch. If one has changed,
it is seeded from then on, and the batch is read again.
"""

import sys
import time
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

from instep.data import randomness
from instep.runtime import eager, global_generators
from instep.runtime.generators import seeds_along

_TRIAL_ITEMS, _TRIAL_ITEMS_AN_EPOCH = 256, 4
_SLOW_S, _MOST_SLOWNESS = 200e-6, 16
"""Seeding adds little to slower items, so a data set that has them need never be read twice."""
_ALL = frozenset(("torch", "python", "numpy"))
_ASKING = frozenset(
    ("initial_seed", "get_state", "getstate", "clone_state", "get_rng_state", "get_bit_generator")
)
"""Code with these names may depend on a generator and leave it as it was, as ``fork_rng`` does."""


class ItemReader:
    def __init__(self) -> None:
        self._used: frozenset[str] = frozenset()
        self._key: tuple[int, ...] = ()
        self._trial_left = _TRIAL_ITEMS
        self._slowness = 0
        """By how many the slow items have lately outnumbered the others."""
        self._told: frozenset[str] | None = None

    def news(self) -> frozenset[str] | None:
        """The generators that the data set uses, when the trial has ended and whenever another has joined them."""
        if self._told == self._used or self._is_on_trial():
            return None
        self._told = self._used
        return self._used

    def learn(self, used: frozenset[str]) -> None:
        """Take a worker's news, so that the workers of later epochs start with it."""
        self._used |= used
        self._trial_left = 0

    def read(
        self, dataset: Any, indices: Sequence[Any], key: tuple[int, ...], positions: Sequence[int]
    ) -> list[Any]:
        if key != self._key:  # a script may turn augmentation on between epochs
            self._key, self._trial_left = key, max(self._trial_left, _TRIAL_ITEMS_AN_EPOCH)
        items: list[Any] = []
        if self._is_on_trial():
            with randomness.borrowed():
                for index, position in zip(indices, positions, strict=True):
                    randomness.reseed("item", key, position)
                    items.append(self._watch(dataset, index))
                    if not self._is_on_trial():
                        break
            indices, positions = indices[len(items) :], positions[len(items) :]
        while (rest := self._try(dataset, indices, key, positions)) is None:
            pass
        return items + rest if items else rest

    def _is_on_trial(self) -> bool:
        return self._trial_left > 0 and self._used != _ALL

    def _try(
        self, dataset: Any, indices: Sequence[Any], key: tuple[int, ...], positions: Sequence[int]
    ) -> list[Any] | None:
        """None if an item has used a generator that was not seeded."""
        generators = global_generators.present()
        before, seeders, surprises = [], {}, set()
        for number, generator in enumerate(generators):
            before.append(state := generator.save())
            if generator.name in self._used or state.mark is None:
                seeders[number] = generator.seed
        try:
            try:
                items = _read(dataset, indices, seeders, key, positions)
            finally:
                for number, generator in enumerate(generators):
                    if number in seeders:
                        generator.load(before[number])
                    elif generator.mark() != before[number].mark:
                        generator.load(before[number])
                        surprises.add(generator.name)
        except Exception:
            if not surprises:  # else the wrong numbers may be to blame
                raise
        if surprises:
            self._used |= surprises
            return None
        return items

    def _watch(self, dataset: Any, index: Any) -> Any:
        # A thread has room for one profiler, and the script's own comes first.
        if sys.getprofile() is not None:
            return dataset[index]
        marks = [(generator, generator.mark()) for generator in global_generators.present()]
        start = time.perf_counter()
        sys.setprofile(self._note_call)
        try:
            item = dataset[index]
        finally:
            if sys.getprofile() == self._note_call:
                sys.setprofile(None)
        self._slowness = max(self._slowness + (1 if time.perf_counter() - start > _SLOW_S else -1), 0)
        self._trial_left -= 1
        self._used |= {generator.name for generator, mark in marks if generator.mark() != mark}
        if self._slowness > _MOST_SLOWNESS:
            self._used = _ALL
        return item

    @eager.never_compiled
    def _note_call(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call":
            names = [callee.__name__]
        elif event == "call":
            # NumPy's functions cause no event, and may have been imported under another name.
            values = map(frame.f_globals.get, frame.f_code.co_names)
            names = [
                getattr(one, "__name__", "") for one in values if type(one) in (MethodType, BuiltinMethodType)
            ]
            names += frame.f_code.co_names
        else:
            return
        if not _ASKING.isdisjoint(names):
            self._used = _ALL


def _read(
    dataset: Any,
    indices: Sequence[Any],
    seeders: dict[int, Callable[[int], object]],
    key: tuple[int, ...],
    positions: Sequence[int],
) -> list[Any]:
    if not seeders:
        return [dataset[index] for index in indices]
    items, pairs = [], tuple(seeders.items())
    for index, seeds in zip(indices, seeds_along("item", key, positions=positions), strict=True):
        for number, seed in pairs:
            seed(seeds[number])
        items.append(dataset[index])
    return items
