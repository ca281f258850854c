"""Turns values into trees that ``torch.load(weights_only=True)`` can read, and back.

What torch reads by itself stays as it is, so weights open without instep. Other common values become a
dict ``{"__instep__": kind, "value": ...}``. The kinds are part of the stored format: add, but never change.
"""

import copy
import datetime
import io
import pathlib
import pickle
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from instep.errors import InstepError

TAG = "__instep__"
_ATOMS = (type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter)
_FACTORIES = {factory.__name__: factory for factory in (bool, int, float, str, list, dict, set)}


class _Kind(NamedTuple):
    types: tuple[type, ...]
    take_apart: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


_KINDS = {
    "path": _Kind((type(pathlib.Path()),), str, pathlib.Path),
    "pure-path": _Kind((type(pathlib.PurePath()),), str, pathlib.PurePath),
    "namespace": _Kind((Namespace,), vars, lambda fields: Namespace(**fields)),
    "simple-namespace": _Kind((SimpleNamespace,), vars, lambda fields: SimpleNamespace(**fields)),
    "set": _Kind((set,), lambda members: sorted(members, key=repr), set),
    "frozenset": _Kind((frozenset,), lambda members: sorted(members, key=repr), frozenset),
    "range": _Kind((range,), lambda span: (span.start, span.stop, span.step), lambda parts: range(*parts)),
    "deque": _Kind((deque,), lambda queue: (list(queue), queue.maxlen), lambda parts: deque(*parts)),
    "bytes": _Kind((bytes,), lambda data: data.decode("latin-1"), lambda text: text.encode("latin-1")),
    "big-int": _Kind((int,), hex, lambda text: int(text, 16)),
    "date": _Kind((datetime.date,), datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": _Kind((datetime.datetime,), datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": _Kind(
        (datetime.timedelta,),
        lambda span: (span.days, span.seconds, span.microseconds),
        lambda parts: datetime.timedelta(*parts),
    ),
    "version": _Kind((torch.torch_version.TorchVersion,), str, torch.torch_version.TorchVersion),
    "pairs": _Kind((), list, dict),
    "defaultdict": _Kind((), list, lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1])),
    "numpy": _Kind((), list, lambda parts: _numpy_value(*parts)),
}
_KIND_OF = {cls: name for name, kind in _KINDS.items() for cls in kind.types}


def encode(value: Any, where: str, set_aside: Callable[[Any, str], Any] | None = None) -> Any:
    """The storable form of ``value``, sharing its tensors. ``where`` names it in an error.

    ``set_aside`` may return a marker for a value that is stored elsewhere.
    """
    cls = type(value)
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return value.detach()
    if cls in _ATOMS or (cls is int and value.bit_length() < 2000):
        return value
    if cls is list or cls is tuple:
        return cls(encode(member, f"{where}[{at}]", set_aside) for at, member in enumerate(value))
    if cls in _MAPPINGS and TAG not in value and all(type(key) in (str, int) for key in value):
        members = {key: encode(member, f"{where}[{key!r}]", set_aside) for key, member in value.items()}
        return like(value, members)
    if described := _describe(value):
        return {TAG: described[0], "value": encode(described[1], where, set_aside)}
    if set_aside and (marker := set_aside(value, where)):
        return marker
    if not _survives_loading(value):
        raise InstepError(
            f"{where} is a {cls.__module__}.{cls.__qualname__}, which a checkpoint can't read back without "
            "running code. Store it as a dict of plain values, give it state_dict and load_state_dict "
            "methods, or allow its class with torch.serialization.add_safe_globals."
        )
    return value


def decode(tree: Any) -> Any:
    if type(tree) is list or type(tree) is tuple:
        return type(tree)(map(decode, tree))
    if type(tree) not in _MAPPINGS:
        return tree
    if TAG not in tree:
        return like(tree, {key: decode(member) for key, member in tree.items()})
    if tree[TAG] not in _KINDS:
        raise InstepError(f"A stored value is of the kind {tree[TAG]!r}. Upgrade instep to read it.")
    return _KINDS[tree[TAG]].rebuild(decode(tree["value"]))


def snapshot(tree: Any, *, to_cpu: bool, always_copy: bool) -> Any:
    """An encoded tree that is ready for ``torch.save``. Tied tensors stay tied.

    With ``always_copy`` it shares nothing with the live state, so training can go on while it is written.
    """
    copies: dict[object, torch.Tensor] = {}

    def visit(node: Any) -> Any:
        if type(node) is list or type(node) is tuple:
            return type(node)(map(visit, node))
        if type(node) in _MAPPINGS:
            return like(node, {key: visit(member) for key, member in node.items()})
        if not is_dense(node):
            return copy.deepcopy(node) if always_copy and type(node) not in _ATOMS else node
        identity = (node.device, node.data_ptr(), node.dtype, node.shape, node.stride())
        if identity not in copies:
            # torch.save writes a view's whole storage, such as the flat buffer under a parameter.
            must_copy = always_copy or node.untyped_storage().nbytes() > node.nbytes
            copies[identity] = node.to("cpu" if to_cpu else node.device, copy=must_copy)
        return copies[identity]

    return visit(tree)


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor, with its numbers in one storage."""
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_quantized or value.is_nested)


def like(original: Any, content: dict[Any, Any]) -> Any:
    """``content`` in the class of ``original``, with the layer versions that a module's state carries."""
    result = type(original)(content)
    if hasattr(original, "_metadata"):
        result._metadata = original._metadata
    return result


def _survives_loading(value: Any) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError, ValueError):
        return False
    return True


def _describe(value: Any) -> tuple[str, Any] | None:
    cls = type(value)
    if cls in _KIND_OF:
        return _KIND_OF[cls], _KINDS[_KIND_OF[cls]].take_apart(value)
    if cls in _MAPPINGS:
        return "pairs", list(value.items())
    if cls is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", (value.default_factory.__name__, dict(value))
    numpy = sys.modules.get("numpy")
    if numpy and (cls is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind not in "OVT":
        array = numpy.asarray(value)
        data = torch.from_numpy(numpy.frombuffer(array.tobytes(), "uint8").copy())
        return "numpy", (array.dtype.str, array.shape if cls is numpy.ndarray else None, data)
    return None


def _numpy_value(dtype: str, shape: tuple[int, ...] | None, data: torch.Tensor) -> Any:
    flat = data.cpu().numpy().view(dtype)
    return flat[0] if shape is None else flat.reshape(shape).copy()
