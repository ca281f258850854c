"""The global generators as bytes."""

import pickle
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from instep.checkpoint import tensors
from instep.checkpoint.snapshots.choice import Key
from instep.runtime import generators, global_generators


class _Pickled:
    def __init__(self, generator: global_generators.GlobalGenerator) -> None:
        self._generator = generator
        self._state: object = None
        self._content = b""

    def __call__(self) -> bytes:
        if (state := self._generator.save()) is not self._state:
            self._state, self._content = state, pickle.dumps(state.value, 5)
        return self._content


def _of_torch(get: Callable[[], Any]) -> bytes:
    state = get()
    return bytes(tensors.bytes_of(state))


def readers(device: torch.device) -> dict[Key, Callable[[], bytes]]:
    pickled = {one.name: _Pickled(one) for one in global_generators.present() if one.name != "torch"}
    return {
        ("random", name): pickled.get(name) or partial(_of_torch, source.get)
        for name, source in generators.global_sources(device).items()
    }


def put(name: str, source: generators.Source, content: bytes) -> None:
    """The reverse of a reader."""
    if name == "python":
        random.setstate(pickle.loads(content))
    elif name == "numpy":
        source.put(pickle.loads(content))
    else:
        source.put(torch.frombuffer(bytearray(content), dtype=torch.uint8))
