"""The items of a response's output. A stream announces each, sends its deltas, and then sends it again whole."""

import secrets
from abc import ABC, abstractmethod
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from tokenmill.server.protocols.openai.responses.tools import CUSTOM_PARAMETER, Origin
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.logprobs import ScoredToken
from tokenmill.text.structure.reader import new_call_id, parsed_arguments

Status = Literal["in_progress", "completed", "incomplete"]
StreamEvent = tuple[str, dict[str, Any]]  # It holds an event's type without "response.", and the event's fields.

_CALL_ID_PREFIXES = {"function": "fc", "custom": "ctc", "tool_search": "tsc"}


class OutputText(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[JsonObject]]
    logprobs: NotRequired[list[ScoredToken]]


class TextOutput(TypedDict):
    id: str
    status: Status
    type: Literal["message", "reasoning"]
    content: list[OutputText]
    role: NotRequired[Literal["assistant"]]
    summary: NotRequired[list[JsonObject]]


class CallOutput(TypedDict):
    id: str
    status: Status
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str | JsonObject]
    input: NotRequired[str]
    execution: NotRequired[Literal["client"]]


class OutputItem(ABC):
    def __init__(self, id_prefix: str, index: int, kind: str) -> None:
        self.kind = kind  # Only parts of this kind extend the item.
        self._status: Status = "in_progress"
        self._id = f"{id_prefix}_{secrets.token_hex(12)}"
        self._place = {"item_id": self._id, "output_index": index}
        self._pieces: list[str] = []

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    @abstractmethod
    def document(self) -> TextOutput | CallOutput: ...

    @abstractmethod
    def extend(self, text: str, logprobs: list[ScoredToken]) -> list[StreamEvent]: ...

    def opening(self) -> list[StreamEvent]:
        return [("output_item.added", {"output_index": self._place["output_index"], "item": self.document()})]

    def closing(self, status: Status) -> list[StreamEvent]:
        self._status = status
        return [("output_item.done", {"output_index": self._place["output_index"], "item": self.document()})]


class CallItem(OutputItem):
    """The model writes every call as a function's, with JSON arguments. Only a real function's go out as they come."""

    def __init__(self, index: int, tool: Origin) -> None:
        super().__init__(_CALL_ID_PREFIXES[tool.kind], index, "arguments")
        self._tool, self._call_id = tool, new_call_id()

    def document(self) -> CallOutput:
        call: CallOutput = {"id": self._id, "status": self._status, "type": "function_call", "call_id": self._call_id}
        if self._tool.namespace:
            call["namespace"] = self._tool.namespace
        if self._tool.kind == "function":
            return {**call, "name": self._tool.name, "arguments": self._text}
        arguments = parsed_arguments(self._text) or {}
        if self._tool.kind == "tool_search":
            return {**call, "type": "tool_search_call", "execution": "client", "arguments": arguments}
        text = str(arguments.get(CUSTOM_PARAMETER, ""))
        return {**call, "type": "custom_tool_call", "name": self._tool.name, "input": text}

    def extend(self, text: str, logprobs: list[ScoredToken]) -> list[StreamEvent]:
        self._pieces.append(text)
        is_sent = self._tool.kind == "function"
        return [("function_call_arguments.delta", {**self._place, "delta": text})] if is_sent else []

    def closing(self, status: Status) -> list[StreamEvent]:
        events: list[StreamEvent] = []
        if self._tool.kind == "function":
            events = [
                ("function_call_arguments.done", {**self._place, "name": self._tool.name, "arguments": self._text})
            ]
        elif self._tool.kind == "custom":
            text = self.document()["input"]
            events = [
                ("custom_tool_call_input.delta", {**self._place, "delta": text}),
                ("custom_tool_call_input.done", {**self._place, "input": text}),
            ]
        return events + super().closing(status)


class TextItem(OutputItem):
    """Holds the assistant's message, or its reasoning."""

    def __init__(self, index: int, kind: str) -> None:
        self._is_message = kind == "content"
        super().__init__("msg" if self._is_message else "rs", index, kind)
        self._place["content_index"] = 0
        self._part_type = "output_text" if self._is_message else "reasoning_text"
        self._logprobs: list[ScoredToken] = []

    def document(self) -> TextOutput:
        status = self._status
        content = [] if status == "in_progress" else [self._part()]
        if self._is_message:
            return {"id": self._id, "status": status, "type": "message", "role": "assistant", "content": content}
        return {"id": self._id, "status": status, "type": "reasoning", "summary": [], "content": content}

    def opening(self) -> list[StreamEvent]:
        return [*super().opening(), ("content_part.added", {**self._place, "part": self._part()})]

    def extend(self, text: str, logprobs: list[ScoredToken]) -> list[StreamEvent]:
        self._pieces.append(text)
        self._logprobs += logprobs
        return [(f"{self._part_type}.delta", {**self._place, "delta": text, **self._scored(logprobs)})]

    def closing(self, status: Status) -> list[StreamEvent]:
        return [
            (f"{self._part_type}.done", {**self._place, "text": self._text, **self._scored(self._logprobs)}),
            ("content_part.done", {**self._place, "part": self._part()}),
            *super().closing(status),
        ]

    def _part(self) -> OutputText:
        if self._is_message:
            return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": list(self._logprobs)}
        return {"type": "reasoning_text", "text": self._text}

    def _scored(self, logprobs: list[ScoredToken]) -> dict[str, Any]:
        return {"logprobs": list(logprobs)} if self._is_message else {}
