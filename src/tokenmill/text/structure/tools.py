"""The functions that a request offers, and which of them the answer may or must call."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.text.structure.output_constraints import check_size
from tokenmill.text.structure.schemas import Schema, enforceable

MAX_TOOLS = 512
NAME_CHARACTER = "[A-Za-z0-9_.:-]"
MAX_NAME_CHARS = 128
NAME = re.compile(f"{NAME_CHARACTER}{{1,{MAX_NAME_CHARS}}}")
_COMBINING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class Tool:
    parameters: Schema  # This is the function's schema, rewritten into keywords that a grammar can enforce.
    is_strict: bool
    param: str  # This is the tool's place in the request, for error messages.
    is_loosened: bool = False  # If so, its schema could not be compiled and it takes any arguments.


@dataclass(frozen=True)
class Toolset:
    offered: Sequence[Mapping[str, Any]]  # The prompt shows these, in the shape that the chat route takes.
    callable: Mapping[str, Tool]  # The answer may call these, by name.
    required: bool
    parallel: bool


def parse_tools(tools: Sequence[Any] | None, choice: Any = None, *, parallel: bool = True) -> Toolset | None:
    """Reads `tools` and `tool_choice` as the chat route takes them. Gives None if nothing may be called."""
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
        callable={name: _tool(function, places[name]) for name, function in allowed.items()},
        required=mode == "required",
        parallel=parallel and not is_one_call,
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
    """Gives the mode, and the names that it is limited to."""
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


def _tool(function: Mapping[str, Any], param: str) -> Tool:
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    match schema.get("properties"), schema.get("required", []):
        # A schema allows undeclared properties unless it says otherwise, but a function has no use for them.
        case dict(declared), list(required) if not schema.keys() & _COMBINING_KEYWORDS:
            if all(isinstance(name, str) and name in declared for name in required):
                schema.setdefault("additionalProperties", False)
    is_strict = function.get("strict") is True
    try:
        return Tool(enforceable(schema, param, strict=is_strict), is_strict, param)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"The tool {function['name']} cannot be enforced: {error}", param=param) from None
