"""The global CPU generators of torch, Python and NumPy, for code that saves them at every step.

Python and NumPy take 10 and 40 µs to give their state, and most scripts never draw from them while they train.
So a state is asked for only when the generator's memory has changed. That memory is only ever read and compared.
"""

import ctypes
import functools
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_TWISTER_BYTES = 625 * 4
"""624 words, and the position in them."""


class State(NamedTuple):
    value: Any
    mark: object
    """What ``mark()`` returns as long as nobody uses the generator. None if a use might not show there."""


class GlobalGenerator(ABC):
    name: str
    seed: Callable[[int], object]
    _latest = State(None, None)

    @abstractmethod
    def mark(self) -> object: ...

    def save(self) -> State:
        state = self._latest
        if state.mark is None or self.mark() != state.mark:
            self._latest = state = self._get()
        return state

    def load(self, state: State) -> None:
        self._put(state.value)
        self._latest = state

    @abstractmethod
    def _get(self) -> State: ...

    @abstractmethod
    def _put(self, value: Any) -> None: ...


class _Torch(GlobalGenerator):
    name = "torch"

    def __init__(self) -> None:
        self._generator = torch.default_generator
        self.seed = self._generator.manual_seed  # torch.manual_seed would also reach every GPU
        self._bytes = ctypes.c_char * self._generator.get_state().nbytes

    def mark(self) -> object:
        state = self._generator.get_state()
        return self._bytes.from_address(state.data_ptr()).raw

    def _get(self) -> State:
        return State(self._generator.get_state(), self.mark())

    def _put(self, value: Any) -> None:
        self._generator.set_state(value)


class _Python(GlobalGenerator):
    name = "python"

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self.seed = self._generator.seed
        self._memory = _fields_of(self._generator, random.Random.__mro__[1])

    def mark(self) -> object:
        return self._memory.raw, self._generator.gauss_next

    def _get(self) -> State:
        return State(self._generator.getstate(), self.mark() if len(self._memory) >= _TWISTER_BYTES else None)

    def _put(self, value: Any) -> None:
        self._generator.setstate(value)


class _NumPy(GlobalGenerator):
    name = "numpy"

    def __init__(self) -> None:
        self._module = sys.modules["numpy"].random
        self.seed = self._module.seed
        self._current_bits: Any = getattr(self._module, "get_bit_generator", lambda: None)  # since 1.24
        self._bits, self._words = self._current_bits(), None
        if type(self._bits) is self._module.MT19937:
            self._words = (ctypes.c_char * _TWISTER_BYTES).from_address(self._bits.ctypes.state_address)
        # A normal number that was drawn ahead lies here, and is used up without a change in the words.
        self._fields = _fields_of(self._module.get_state.__self__, self._module.RandomState)

    def mark(self) -> object:
        if self._words is None or self._current_bits() is not self._bits:
            return None
        return self._words.raw, self._fields.raw

    def _get(self) -> State:
        state = self._module.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # set_state reads an array 20 times slower
        return State(state, self.mark())

    def _put(self, value: Any) -> None:
        self._module.set_state(value)


def _fields_of(value: object, compiled: type) -> Any:
    """The memory that a compiled class adds to its instances. Both generators live as long as the process."""
    size = compiled.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(value) + object.__basicsize__)


def present() -> tuple[GlobalGenerator, ...]:
    """In the order of ``seeds_for``. NumPy's is among them once it has been imported."""
    return _present(bool(sys.modules.get("numpy")))


@functools.cache
def _present(has_numpy: bool) -> tuple[GlobalGenerator, ...]:
    return (*_present(False), _NumPy()) if has_numpy else (_Torch(), _Python())
