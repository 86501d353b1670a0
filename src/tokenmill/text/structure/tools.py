"""The functions that a request offers, and which of them the answer may or must call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.text.structure.output_constraints import check_size, json_rule

MAX_TOOLS = 512
NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class Toolset:
    offered: Sequence[Mapping[str, Any]]  # what the prompt shows, in the chat route's shape
    rules: Mapping[str, str]  # for each function that may be called, the grammar of its arguments
    required: bool
    parallel: bool
    strict: Mapping[str, str]  # for each function whose schema must be enforced, its place in the request


def parse_tools(tools: Sequence[Any] | None, choice: Any = None, *, parallel: bool = True) -> Toolset | None:
    """From `tools` and `tool_choice` as the chat route takes them. None if nothing may be called."""
    functions = _functions(tools or [])
    mode, names = _choice(choice or "auto")
    if unknown := [name for name in names or () if not isinstance(name, str) or name not in functions]:
        message = f"tool_choice names {quoted(unknown[0])}, which is not among the tools."
        raise InvalidRequestError(message, param="tool_choice")
    allowed = {name: function for name, function in functions.items() if names is None or name in names}
    if not allowed and mode == "required":
        raise InvalidRequestError("tool_choice requires a call, but no tools are given.", param="tool_choice")
    if not allowed or mode == "none":
        return None
    places = {name: f"tools[{index}]" for index, name in enumerate(functions)}
    is_one_call = isinstance(choice, Mapping) and choice.get("type") == "function"
    return Toolset(
        offered=[{"type": "function", "function": function} for function in functions.values()],
        rules={name: _arguments_rule(function, places[name]) for name, function in allowed.items()},
        required=mode == "required",
        parallel=parallel and not is_one_call,
        strict={name: places[name] for name, function in allowed.items() if _is_strict(function)},
    )


def _functions(tools: Sequence[Any]) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise InvalidRequestError(f"tools must be a list of at most {MAX_TOOLS} functions.", param="tools")
    check_size(tools, "tools")
    functions: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(tools):
        param = f"tools[{index}]"
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function}:
                if not NAME.fullmatch(name) or name in functions:
                    problem = "needs a name of its own, of up to 128 letters, digits and the characters _ - . :"
                    raise InvalidRequestError(f"{param} {problem}", param=param)
                if not isinstance(function.get("parameters") or {}, Mapping):
                    raise InvalidRequestError(f"The parameters of {param} must be a JSON schema.", param=param)
                functions[name] = {key: value for key, value in function.items() if value is not None}
            case _:
                example = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
                raise InvalidRequestError(f"{param} must look like {example}.", param=param)
    return functions


def _choice(choice: object) -> tuple[str, list[Any] | None]:
    """The mode, and the names that it is limited to."""
    match choice:
        case str("none" | "auto" | "required" as mode):
            return mode, None
        case {"type": "function"}:
            return "required", [_name_in(choice)]
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]}}:
            return mode, list(map(_name_in, tools))
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": [*tools]}:
            return mode, list(map(_name_in, tools))
    raise InvalidRequestError(
        'tool_choice must be "none", "auto", "required", or an object of the type "function" or "allowed_tools".',
        param="tool_choice",
    )


def _name_in(reference: object) -> object:
    """The chat route nests the name, and /v1/responses does not."""
    match reference:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None


def _arguments_rule(function: Mapping[str, Any], param: str) -> str:
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    match schema.get("properties"), schema.get("required", []):
        # A schema allows undeclared properties unless it says otherwise, but a function has no use for them.
        case dict(declared), list(required) if not schema.keys() & _COMBINING_KEYWORDS:
            if all(isinstance(name, str) and name in declared for name in required):
                schema.setdefault("additionalProperties", False)
    try:
        return json_rule(schema, param, strict=_is_strict(function))
    except InvalidRequestError as error:
        raise InvalidRequestError(f"The tool {function['name']} cannot be enforced: {error}", param=param) from None


def _is_strict(function: Mapping[str, Any]) -> bool:
    return function.get("strict") is True
