"""Random state: of the global generators, and of those that a user puts in a checkpoint."""

import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from instep.checkpoint import differences


class Source(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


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


def branch(source: Source, stored: Any, rank: int) -> None:
    """Give this rank a sequence of its own that follows from rank 0's ``stored`` state."""
    seed = hashlib.blake2b(differences.digest((stored, rank)), digest_size=4).digest()
    source.seed(int.from_bytes(seed, "little"))


def _python(generator: Any) -> Source:
    def get() -> Any:
        version, words, gauss = generator.getstate()
        return version, torch.tensor(words, device="cpu"), gauss  # 625 separate numbers load slowly

    def put(state: Any) -> None:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))

    return Source(get, put, generator.seed)


def _legacy_numpy(generator: Any) -> Source:
    return Source(lambda: generator.get_state(legacy=False), generator.set_state, generator.seed)
