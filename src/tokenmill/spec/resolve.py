"""Finds a checkpoint's family and fills in its blocks.

A family's file has `[blocks]` for what is always so, and a section per convention (`hf`, `gguf`) with:

    architectures   the checkpoints that the section describes
    blocks          more blocks; a value is a literal or a table that says where to look:
                      { key = "a" or ["a", "b.c"], default = ..., aliases = { stored = "ours" } }
                      { has_tensor = "name" }, { lacks_tensor = "name" }, { rows_of = "name" }
    only            config keys that we support only when absent or at the given value
    tensors         the fields of TensorNames
"""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from tokenmill.errors import ModelError
from tokenmill.spec.schema import Blocks, ModelSpec, TensorNames
from tokenmill.types.tensor import StoredTensor

MAX_LAYERS = 1024
MAX_SIZE = 2**24  # of any width or count; products of two then fit the kernels' integers


def resolve_spec(
    convention: str, architecture: str, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]
) -> ModelSpec:
    family = _find_family(convention, architecture)
    section = family[convention]
    problems = [
        f"{key} = {found!r} is not supported (only {value!r} is)"
        for key, value in section.get("only", {}).items()
        if (found := _look_up(config, key)) not in (None, value)
    ]
    rules = family["blocks"] | section["blocks"]
    values = {}
    for field in fields(Blocks):
        origin, value = _evaluate(field.name, rules.get(field.name), config, tensors)
        if value is None:
            if field.default is MISSING:
                problems.append(f"{origin} is missing")
        elif expected := _violated_type(field.type, value):
            problems.append(f"{origin} = {value!r} is not supported (it must be {expected})")
        else:
            values[field.name] = value

    if not problems:
        names = {key: tuple(value) if isinstance(value, list) else value for key, value in section["tensors"].items()}
        spec = ModelSpec(family["name"], Blocks(**values), TensorNames(**names))
        problems = _contradictions(spec)
    if problems:
        raise ModelError(
            f"This {architecture} model cannot be run as configured: {'; '.join(problems)}. "
            "Check that its files are the publisher's own, or choose another model."
        )
    return spec


@cache
def _families() -> list[dict[str, Any]]:
    files = sorted((Path(__file__).parent / "families").glob("*.toml"))
    return [tomllib.loads(file.read_text(encoding="utf-8")) | {"name": file.stem} for file in files]


def _find_family(convention: str, architecture: str) -> dict[str, Any]:
    known = {name: family for family in _families() for name in family.get(convention, {}).get("architectures", ())}
    if architecture not in known:
        raise ModelError(f"The architecture {architecture!r} is not supported. Choose one of: {', '.join(known)}.")
    return known[architecture]


def _evaluate(name: str, rule: Any, config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> tuple[str, Any]:
    """Where the value comes from, for messages, and the value or None."""
    match rule:
        case {"has_tensor": tensor}:
            return tensor, tensor in tensors
        case {"lacks_tensor": tensor}:
            return tensor, tensor not in tensors
        case {"rows_of": tensor}:
            return f"the tensor {tensor}", tensors[tensor].shape[0] if tensor in tensors else None
        case {"key": keys}:
            keys = [keys] if isinstance(keys, str) else keys
            for key in keys:
                if (value := _look_up(config, key)) is not None:
                    return key, rule.get("aliases", {}).get(str(value), value)
            return keys[0], rule.get("default")
    return name, rule


def _look_up(config: Any, key: str) -> Any:
    """GGUF's keys have dots in them; in config.json a dot steps into an object."""
    if not isinstance(config, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return config.get(key) if key in config or not dot else _look_up(config.get(outer), inner)


def _violated_type(kind: Any, value: Any) -> str | None:
    if get_origin(kind) is Literal:
        return None if value in get_args(kind) else f"one of {', '.join(get_args(kind))}"
    if kind is bool:
        return None if isinstance(value, bool) else "true or false"
    if kind is float:
        return None if type(value) in (int, float) and 0 < value < math.inf else "a positive number"
    return None if type(value) is int and 0 < value <= MAX_SIZE else f"a whole number from 1 to {MAX_SIZE}"


def _contradictions(spec: ModelSpec) -> list[str]:
    blocks = spec.blocks
    checks = {
        f"{blocks.layers} layers are more than {MAX_LAYERS}": blocks.layers > MAX_LAYERS,
        f"{blocks.heads} heads cannot share {spec.kv_heads} KV heads evenly": blocks.heads % spec.kv_heads,
        f"{blocks.heads} heads of size {spec.head_dim} are not usable": not 0
        < blocks.heads * spec.head_dim
        <= MAX_SIZE,
        f"{spec.rope_dim} rotary dimensions do not suit heads of {spec.head_dim}": blocks.positions == "rotary"
        and (spec.rope_dim % 2 or spec.rope_dim > spec.head_dim),
    }
    return [problem for problem, found in checks.items() if found]
