"""The parameters that a reducer answers for, and what has become of them."""

import ctypes
import operator
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from instep.ddp import consistency
from instep.ddp.buckets import layout

# A parameter's state on one rank. Over all ranks, the greatest counts.
FROZEN, UNUSED, SPARSE, DENSE = range(4)
_FIRST_BYTES = 64  # torch aligns memory to as many
_dtype_of = operator.attrgetter("dtype")


class Parameters:
    """Holds parameters weakly. Their hooks hold the reducer from C++, where the garbage collector can't see
    a cycle, so a strong reference would keep every replicated model alive for ever."""

    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        pairs = list(named)
        self.names = [name for name, _ in pairs]
        self.refs = [weakref.ref(param) for _, param in pairs]
        self.forms = [layout.form_of(param) for _, param in pairs]
        self.checksum = consistency.checksum(self.describe())
        self._glance: list[int | torch.dtype] = []
        self._views: dict[int, memoryview] = {}

    def alive(self) -> list[tuple[str, Tensor]]:
        pairs = zip(self.names, self.refs, strict=True)
        return [(name, param) for name, ref in pairs if (param := ref()) is not None]

    def gradient(self, index: int) -> Tensor | None:
        param = self.refs[index]()
        return None if param is None else param.grad

    def describe(self) -> list[str]:
        return consistency.describe("parameter", zip(self.names, self.forms, strict=True))

    def look(self) -> tuple[bytes, bool]:
        """Each parameter's state, and whether any was moved, cast or reshaped since the last look."""
        params = list(map(operator.call, self.refs))
        states = _states_of(params)
        # Each such change gives a parameter new memory, which is cheap to see. A tuple for each would be
        # dear: thousands of them set off full garbage collections.
        alive = [param for param in params if param is not None]
        glance = [*map(Tensor.data_ptr, alive), *map(_dtype_of, alive)]
        if glance == self._glance:
            return states, False
        self._glance, self._views = glance, {}
        forms = [form if p is None else layout.form_of(p) for p, form in zip(params, self.forms, strict=True)]
        if forms == self.forms:
            return states, False
        self.forms = forms
        self.checksum = consistency.checksum(self.describe())
        return states, True

    def first_bytes(self, param: Tensor) -> memoryview:
        """Empty unless the parameter is in CPU memory. Read it only right after `look`, which drops stale views."""
        if (view := self._views.get(id(param))) is None:
            view = memoryview(b"")
            if param.is_cpu and param.is_contiguous() and (address := param.data_ptr()):
                view = memoryview((ctypes.c_char * min(param.nbytes, _FIRST_BYTES)).from_address(address))
            self._views[id(param)] = view
        return view


def _states_of(params: Iterable[Tensor | None]) -> bytes:
    states = bytearray()
    for param in params:
        if param is None:
            states.append(FROZEN)
        elif (gradient := param.grad) is None:
            states.append(UNUSED if param.requires_grad else FROZEN)
        else:
            states.append(SPARSE if gradient.is_sparse else DENSE)
    return bytes(states)
