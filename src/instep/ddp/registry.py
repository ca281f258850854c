"""Which reducer answers for which parameter. None of it is kept on a model, so copies and pickles are plain."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from instep.ddp import internals
from instep.ddp.reducer import Reducer
from instep.dist import runtime
from instep.errors import InstepError


@dataclass(frozen=True, slots=True)
class _Entry:
    model: weakref.ref[torch.nn.Module]
    alone: bool
    """Its group has one rank."""
    reducer: Reducer | None


generation = 0
"""Rises when ownership changes."""
_entries: dict[int, _Entry] = {}
# A reducer lives through its hooks for as long as its parameters do, even if their container was a temporary.
_owners: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


def owner_of(param: Tensor) -> Reducer | None:
    return _owners.get(id(param))


def release(model: torch.nn.Module) -> None:
    """Take the model, whose parameters may have been replaced, away from whichever reducers have part of it."""
    taken = {id(param) for param in model.parameters()}
    tables = {id(internals.buffer_table(module)) for module in model.modules()}
    previous = _entries.pop(id(model), None)
    for reducer in set(_owners.values()):
        superseded = previous is not None and previous.reducer is reducer
        kept = [] if superseded else [(name, p) for name, p in reducer.named if id(p) not in taken]
        if len(kept) < len(reducer.named):
            reducer.buffers.tables = [table for table in reducer.buffers.tables if id(table) not in tables]
            _shrink(reducer, kept)


def add(model: torch.nn.Module, reducer: Reducer | None) -> None:
    global generation
    generation += 1
    key, entries = id(model), _entries
    _entries[key] = _Entry(weakref.ref(model, lambda _: entries.pop(key, None)), reducer is None, reducer)
    if reducer is not None:
        _owners.update({id(param): reducer for param in reducer.params})
        runtime.on_shutdown(_release_all)


def unowned_parameters() -> dict[int, str]:
    """By id, the names of parameters that are in a replicated model, but that no reducer answers for."""
    models = [entry.model() for entry in list(_entries.values()) if not entry.alone]
    named = (pair for model in models if model is not None for pair in model.named_parameters())
    return {id(param): name for name, param in named if id(param) not in _owners and not is_alone(param)}


def is_alone(param: Tensor) -> bool:
    """Whether the parameter was replicated over a group of one rank."""
    models = [entry.model() for entry in list(_entries.values()) if entry.alone]
    return any(param is other for model in models if model is not None for other in model.parameters())


def reducers_of(params: list[Tensor], what: str) -> list[Reducer]:
    """The reducers of these parameters, in the order that all ranks share."""
    found = set()
    for param in params:
        reducer = _owners.get(id(param))
        if reducer is not None:
            found.add(reducer)
        elif param.requires_grad and runtime.world_size() > 1 and not is_alone(param):
            raise InstepError(
                f"{what} got a model that is not replicated, or whose parameters were replaced since. "
                "Call instep.replicate(model) first."
            )
    return sorted(found, key=lambda reducer: reducer.number)


def _shrink(reducer: Reducer, kept: list[tuple[str, Tensor]]) -> None:
    global generation
    generation += 1
    for param in reducer.params:
        del _owners[id(param)]
    reducer.take(kept)
    _owners.update({id(param): reducer for param in reducer.params})
    if not kept:
        reducer.link.close()


def _release_all() -> None:
    for reducer in set(_owners.values()):
        _shrink(reducer, [])
