"""Convert dataclasses to and from JSON. Unknown keys are ignored, to tolerate version skew."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def dumps(value: Any) -> str:
    return json.dumps(dataclasses.asdict(value), separators=(",", ":"))


def loads(kind: type[T], text: str | bytes) -> T:
    build, data = _builder(typing.cast(Any, kind)), json.loads(text)
    return typing.cast(T, build(data) if build else data)


def dumps_tagged(value: Any) -> bytes:
    """Serialize a dataclass as one line, prefixed with its class name."""
    return f"{type(value).__name__} {dumps(value)}\n".encode()


def loads_tagged(union: Any, line: bytes) -> Any:
    """Parse the output of `dumps_tagged`. Raises ValueError unless its class is in `union`."""
    name, _, text = line.partition(b" ")
    if not (kind := _classes_by_name(union).get(name)):
        raise ValueError(f"unknown message {name[:40]!r}")
    try:
        return loads(kind, text)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"malformed {kind.__name__}: {error}") from error


@functools.cache
def _classes_by_name(union: Any) -> dict[bytes, type]:
    return {kind.__name__.encode(): kind for kind in typing.get_args(union)}


@functools.cache
def _builder(kind: Any) -> Callable[[Any], Any] | None:
    """Return the function that makes a `kind` of parsed JSON, or None if that is one already."""
    if isinstance(kind, types.UnionType):  # always `X | None`
        return _builder(typing.get_args(kind)[0])
    if typing.get_origin(kind) is list:
        build_item = _builder(typing.get_args(kind)[0])
        return build_item and (lambda items: list(map(build_item, items)))
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return None
    hints = typing.get_type_hints(kind)
    nested = {name: inner for name, hint in hints.items() if (inner := _builder(hint))}

    def build(data: dict[str, Any]) -> Any:
        fields = {name: value for name, value in data.items() if name in hints}
        for name, build_field in nested.items():
            if fields.get(name) is not None:
                fields[name] = build_field(fields[name])
        return kind(**fields)

    return build
