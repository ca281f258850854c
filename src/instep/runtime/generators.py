"""Random state: ``instep.seed``, and the ways to save and seed each kind of generator."""

import hashlib
import importlib.util
import numbers
import random
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from instep.errors import InstepError
from instep.runtime import context

_SEEDS = struct.Struct("<3I")


class Source(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


def seed(n: int) -> None:
    """Seed Python, NumPy and torch, on every device, with a stream of this rank's own.

    The stream depends on ``n`` and the rank alone, so rank 0 draws the same weights in a job of any size.
    """
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise InstepError(f"instep.seed takes a whole number, not {n!r}.")
    # The generators keep 32 bits. With an odd stride no two ranks share them, as a few in a large job would by hashing.
    for_torch, for_python, for_numpy = (
        (base + context.rank() * 0x9E3779B1) % 2**32 for base in seeds_for("seed", int(n))
    )
    torch.manual_seed(for_torch)
    random.seed(for_python)
    if importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").seed(for_numpy)


def seeds_for(*key: object) -> tuple[int, ...]:
    """Three unrelated seeds. All three libraries use the Mersenne Twister, so one seed would tie them."""
    return _SEEDS.unpack(hashlib.blake2b(repr(key).encode(), digest_size=_SEEDS.size).digest())


def seeds_along(*key: object, positions: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """``seeds_for(*key, position)`` for each, in a third of the time."""
    begun = hashlib.blake2b(repr((*key, 0)).removesuffix("0)").encode(), digest_size=_SEEDS.size)
    for position in positions:
        whole = begun.copy()
        whole.update(b"%d)" % position)
        yield _SEEDS.unpack(whole.digest())


def source_of(value: Any) -> Source | None:
    """How to save and restore ``value``, if it is a generator of torch, Python or NumPy."""
    if isinstance(value, torch.Generator):
        return Source(value.get_state, value.set_state, value.manual_seed)
    if type(value) is random.Random:
        return _python(value)
    if (numpy := sys.modules.get("numpy.random")) and isinstance(value, numpy.RandomState):
        return _legacy_numpy(value)
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return Source(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    return None


def global_sources(device: torch.device) -> dict[str, Source]:
    """The generators that this rank's training can draw on, by the names they are stored under."""
    default = torch.default_generator
    sources = {
        "python": _python(random),
        "torch": Source(default.get_state, default.set_state, default.manual_seed),
    }
    if numpy := sys.modules.get("numpy"):
        sources["numpy"] = _legacy_numpy(numpy.random)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        sources[device.type] = Source(
            lambda: module.get_rng_state(device),
            lambda state: module.set_rng_state(state, device),
            module.manual_seed,
        )
    return sources


def _python(generator: Any) -> Source:
    def get() -> Any:
        version, words, gauss = generator.getstate()
        return version, torch.tensor(words, device="cpu"), gauss  # 625 separate numbers load slowly

    def put(state: Any) -> None:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))

    return Source(get, put, generator.seed)


def _legacy_numpy(generator: Any) -> Source:
    return Source(lambda: generator.get_state(legacy=False), generator.set_state, generator.seed)
