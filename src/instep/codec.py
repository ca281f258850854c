"""Frozen records to JSON values and back, checking every field on the way in."""

import dataclasses
import functools
import types
import typing
from typing import Any, Literal, TypeVar, cast

T = TypeVar("T")
Json = dict[str, Any]


def encode(record: Any) -> Json:
    return dataclasses.asdict(record)


def decode(kind: type[T], value: object) -> T:
    """Build a record from JSON. Unknown keys are ignored; a missing or ill-typed field is a ValueError."""
    return cast(T, _decode(kind, value))


_hints = functools.cache(typing.get_type_hints)


def _decode(kind: Any, value: object) -> object:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        for option in arguments:
            try:
                return _decode(option, value)
            except ValueError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple):
            return tuple(_decode(arguments[0], item) for item in value)
    elif origin is dict:
        if isinstance(value, dict):
            return {key: _decode(arguments[1], item) for key, item in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        if isinstance(value, dict):
            fields = {
                name: _decode(hint, value[name]) for name, hint in _hints(kind).items() if name in value
            }
            try:
                return kind(**fields)
            except TypeError as error:
                raise ValueError(str(error)) from None
    elif isinstance(value, (int, float) if kind is float else kind):
        return value
    raise ValueError(f"expected {kind}, got a {type(value).__name__}")
