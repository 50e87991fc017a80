"""Checks that what was read from a disk has the shape of its type."""

from __future__ import annotations

import functools
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_fields = functools.lru_cache(maxsize=None)(get_type_hints)


def conforms(value: object, shape: Any) -> bool:
    """`shape` is a TypedDict, or any type that JSON has. Keys that it does not know are allowed."""
    origin, parts = get_origin(shape), get_args(shape)
    if shape is Any:
        return True
    if origin is Union or type(shape).__name__ == "UnionType":
        return any(conforms(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(conforms(item, parts[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(conforms(item, parts[1]) for item in value.values())
    if issubclass(shape, dict):
        fields = _fields(shape).items()
        return isinstance(value, dict) and all(name in value and conforms(value[name], kind) for name, kind in fields)
    if shape is float:
        return isinstance(value, (int, float)) and abs(value) < float("inf")
    return isinstance(value, shape)
