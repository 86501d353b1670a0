"""Turns each kind of tool that a client runs into a plain function, which is all that a chat template knows."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.agents import note_hosted_tool
from tokenmill.text.structure.tools import MAX_NAME_CHARS

CUSTOM_PARAMETER = "input"  # A custom tool takes free text, which becomes its function's only argument.
TOOL_SEARCH = "tool_search"

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")

ToolKind = Literal["function", "custom", "tool_search"]


class Origin(NamedTuple):
    """Says which tool a function stands for."""

    kind: ToolKind
    name: str
    namespace: str | None = None


def function_name(namespace: object, name: object) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


class Functions:
    def __init__(self) -> None:
        self._origins: dict[str, Origin] = {}

    def origin(self, function: str) -> Origin:
        return self._origins.get(function) or Origin("function", function)

    def of(self, tools: list[JsonObject], param: str) -> list[JsonObject]:
        """Gives the functions that stand for these tools, and notes where each came from."""
        return [function for index, tool in enumerate(tools) for function in self._of(tool, f"{param}[{index}]")]

    def _of(self, tool: Any, param: str, namespace: str | None = None) -> Iterator[JsonObject]:
        match tool:
            case {"type": "function", "name": str()}:
                yield self._function("function", tool, namespace)
            case {"type": "custom", "name": str()}:
                yield self._function("custom", _with_text_parameter(tool), namespace)
            case {"type": "tool_search", "execution": "client"}:
                yield self._function("tool_search", {**tool, "name": TOOL_SEARCH}, namespace)
            case {"type": "namespace", "name": str(name), "tools": [*members]} if not namespace:
                if len(name) > MAX_NAME_CHARS:
                    raise InvalidRequestError(f"{param} has a name of over {MAX_NAME_CHARS} characters.", param=param)
                functions = [
                    function
                    for index, member in enumerate(members)
                    for function in self._of(member, f"{param}.tools[{index}]", name)
                ]
                if functions and tool.get("description"):  # The first function says what the namespace is for.
                    functions[0]["description"] = f"{tool['description']}\n{functions[0].get('description') or ''}"
                yield from functions
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                note_hosted_tool(kind)
            case _:
                example = '{"type": "function", "name": "f", "parameters": {...}}'
                raise InvalidRequestError(f"{param} must look like {example}.", param=param)

    def _function(self, kind: ToolKind, tool: JsonObject, namespace: str | None) -> JsonObject:
        function: JsonObject = {key: tool[key] for key in _FUNCTION_FIELDS if key in tool}
        function["name"] = function_name(namespace, tool["name"])
        self._origins[function["name"]] = Origin(kind, tool["name"], namespace)
        return function


def chat_tool_choice(choice: str | JsonObject) -> str | JsonObject:
    """Names functions instead of tools. A hosted tool cannot be demanded."""
    match choice:
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            allowed = [named for tool in tools if (named := _named_function(tool))]
            return {"type": "allowed_tools", "mode": mode, "tools": allowed}
        case {"type": kind} if kind != "allowed_tools":
            if named := _named_function(choice):
                return named
            message = f"tool_choice demands a tool of the type {quoted(kind)}, which this server lacks."
            raise InvalidRequestError(message, param="tool_choice", code="unsupported_parameter")
    return choice


def _named_function(reference: Any) -> JsonObject | None:
    match reference:
        case {"type": "function" | "custom", "name": name}:
            return {"type": "function", "name": function_name(reference.get("namespace"), name)}
        case {"type": "function"}:
            return dict(reference)
        case {"type": "tool_search"}:
            return {"type": "function", "name": TOOL_SEARCH}
    return None


def _with_text_parameter(tool: JsonObject) -> JsonObject:
    """A regular expression is enforced. A Lark grammar is only shown, because the text is written with escapes."""
    text: JsonObject = {"type": "string", "description": "The whole input of the tool, as free text."}
    match tool.get("format"):
        case {"syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"definition": str(grammar)}:
            text["description"] = f"The whole input of the tool. It must follow this grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {CUSTOM_PARAMETER: text}, "required": [CUSTOM_PARAMETER]}
    return {**tool, "parameters": parameters}
