"""Lends the global generators of torch, Python and NumPy to loading, and gives them back untouched.

Data sets and samplers draw on the global generators, and so does dropout. Kept apart, neither depends on
how far the other has come, which is what makes a resumed run equal an unbroken one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from instep.runtime import global_generators
from instep.runtime.generators import seeds_for as seeds_for

T = TypeVar("T")
_Saved = tuple[list[tuple[global_generators.GlobalGenerator, Any]], list[tuple[torch.Generator, Any]]]


def reseed(*key: object) -> None:
    for generator, seed in zip(global_generators.present(), seeds_for(*key), strict=False):
        generator.seed(seed)


@contextmanager
def borrowed(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Whatever the block draws or seeds is undone when it ends."""
    before = _save(generators)
    try:
        yield
    finally:
        _load(before)


def isolated(source: Iterator[T], *key: object, generators: Sequence[torch.Generator] = ()) -> Iterator[T]:
    """Advance ``source`` on a random sequence of its own, which ``key`` alone decides."""
    with borrowed(generators):
        reseed(*key)
        for number, generator in enumerate(generators):
            generator.manual_seed(seeds_for(*key, number)[0])
        own = _save(generators)
    while True:
        with borrowed(generators):
            _load(own)
            try:
                value = next(source)
            except StopIteration:
                return
            own = _save(generators)
        yield value


def _save(generators: Sequence[torch.Generator]) -> _Saved:
    return (
        [(generator, generator.save()) for generator in global_generators.present()],
        [(generator, generator.get_state()) for generator in generators],
    )


def _load(saved: _Saved) -> None:
    for one, state in saved[0]:
        one.load(state)
    for other, state in saved[1]:
        other.set_state(state)
