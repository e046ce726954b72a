"""Convert dataclasses to and from JSON. Unknown keys are ignored, to tolerate version skew."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_field_types = functools.cache(typing.get_type_hints)


def dumps(value: Any) -> str:
    return json.dumps(dataclasses.asdict(value), separators=(",", ":"))


def loads(kind: type[T], text: str | bytes) -> T:
    return typing.cast(T, _build(kind, json.loads(text)))


def dumps_tagged(value: Any) -> bytes:
    """Serialize a dataclass as one line, prefixed with its class name."""
    return f"{type(value).__name__} {dumps(value)}\n".encode()


def loads_tagged(union: Any, line: bytes) -> Any:
    """Parse the output of `dumps_tagged`. Raises ValueError unless its class is in `union`."""
    name, _, text = line.partition(b" ")
    for kind in typing.get_args(union):
        if kind.__name__.encode() == name:
            try:
                return loads(kind, text)
            except (TypeError, AttributeError) as error:
                raise ValueError(f"malformed {kind.__name__}: {error}") from error
    raise ValueError(f"unknown message {name[:40]!r}")


def _build(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if isinstance(kind, types.UnionType):  # always `X | None`
        return _build(typing.get_args(kind)[0], data)
    if typing.get_origin(kind) is list:
        return [_build(typing.get_args(kind)[0], item) for item in data]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{key: _build(fields[key], data[key]) for key in data.keys() & fields.keys()})
    return data
