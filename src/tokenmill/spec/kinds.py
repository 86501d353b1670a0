"""Which values each block accepts."""

import difflib
import sys
from collections.abc import Collection
from dataclasses import fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from tokenmill.spec.schema import Count, Layers, ModelConfig

MAX_SIZE = 2**24  # of any width or count; products of two then fit the kernels' integers

FIELDS = {field.name: field for field in fields(ModelConfig)}


def expectation(block: str, value: Any) -> str | None:
    """What the value should have been, or None if the block accepts it."""
    kind: Any = FIELDS[block].type
    if get_origin(kind) in (Union, UnionType):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return None if value in get_args(kind) else f"one of {', '.join(get_args(kind))}"
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if kind is str:
        return None if isinstance(value, str) and value else "text"
    if kind is float:
        return None if _is_positive(value) else "a positive number"
    if kind == Layers:
        is_layers = isinstance(value, list) and all(type(layer) is int for layer in value)
        return None if is_layers else "a list of layer numbers"
    if get_origin(kind) is tuple:
        return None if isinstance(value, list) and all(map(_is_positive, value)) else "a list of positive numbers"
    least = 0 if kind is Count else 1
    return None if type(value) is int and least <= value <= MAX_SIZE else f"a whole number from {least} to {MAX_SIZE}"


def unknown(key: str, accepted: Collection[str], place: str = "") -> str:
    close = difflib.get_close_matches(key, accepted, 1)
    remedy = f"did you mean {close[0]}?" if close else f"the choices are {', '.join(accepted)}"
    return f"{place}{key:.80} is unknown ({remedy})"


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= sys.float_info.max
