"""The items of a response's output, each of which is streamed as: added, deltas, done."""

import secrets
from typing import Any

from tokenmill.text.structure.reader import new_call_id

Event = tuple[str, dict[str, Any]]  # its type without "response.", and its fields


class _Item:
    def __init__(self, id_prefix: str, index: int) -> None:
        self.status = "in_progress"
        self._id = f"{id_prefix}_{secrets.token_hex(12)}"
        self._place = {"item_id": self._id, "output_index": index}
        self._pieces: list[str] = []

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def document(self) -> dict[str, Any]:
        return {"id": self._id, "status": self.status}

    def opening(self) -> list[Event]:
        return [("output_item.added", {"output_index": self._place["output_index"], "item": self.document()})]

    def closing(self, status: str) -> list[Event]:
        self.status = status
        return [("output_item.done", {"output_index": self._place["output_index"], "item": self.document()})]


class CallItem(_Item):
    kind = "arguments"

    def __init__(self, index: int, name: str) -> None:
        super().__init__("fc", index)
        self._name, self._call_id = name, new_call_id()

    def document(self) -> dict[str, Any]:
        call = {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": self._text}
        return super().document() | call

    def extend(self, text: str, logprobs: list[dict[str, Any]]) -> Event:
        self._pieces.append(text)
        return "function_call_arguments.delta", {**self._place, "delta": text}

    def closing(self, status: str) -> list[Event]:
        done = {**self._place, "name": self._name, "arguments": self._text}
        return [("function_call_arguments.done", done), *super().closing(status)]


class TextItem(_Item):
    """The assistant's message, or its reasoning."""

    def __init__(self, index: int, kind: str) -> None:
        self.kind, self._is_message = kind, kind == "content"
        super().__init__("msg" if self._is_message else "rs", index)
        self._place["content_index"] = 0
        self._part_type = "output_text" if self._is_message else "reasoning_text"
        self._logprobs: list[dict[str, Any]] = []

    def document(self) -> dict[str, Any]:
        own = {"type": "message", "role": "assistant"} if self._is_message else {"type": "reasoning", "summary": []}
        return super().document() | own | {"content": [] if self.status == "in_progress" else [self._part()]}

    def opening(self) -> list[Event]:
        return [*super().opening(), ("content_part.added", {**self._place, "part": self._part()})]

    def extend(self, text: str, logprobs: list[dict[str, Any]]) -> Event:
        self._pieces.append(text)
        self._logprobs += logprobs
        return f"{self._part_type}.delta", {**self._place, "delta": text, **self._scored(logprobs)}

    def closing(self, status: str) -> list[Event]:
        return [
            (f"{self._part_type}.done", {**self._place, "text": self._text, **self._scored(self._logprobs)}),
            ("content_part.done", {**self._place, "part": self._part()}),
            *super().closing(status),
        ]

    def _part(self) -> dict[str, Any]:
        annotations: dict[str, Any] = {"annotations": []} if self._is_message else {}
        return {"type": self._part_type, "text": self._text, **annotations, **self._scored(self._logprobs)}

    def _scored(self, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        return {"logprobs": list(logprobs)} if self._is_message else {}
