"""Writes a message, whole or as a stream of named events."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from typing_extensions import TypedDict

from tokenmill.llm.events import Event
from tokenmill.llm.request import Request
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.failures import HttpError
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.anthropic.errors import error_document
from tokenmill.server.replies import named_event
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.usage import Timings, timings
from tokenmill.text.structure.reader import new_call_id, parsed_arguments

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]

# For each kind of part, these are the type of its delta and the delta's field.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # A client may drop a thinking block that has none, and then the next prompt would differ.


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class MessageUsage(TypedDict):
    """`input_tokens` counts only the prompt tokens that were not cached."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageReply(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage
    timings: Timings | None


@dataclass
class _Block:
    kind: str  # Only parts of this kind extend the block.
    function: str = ""
    call_id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)

    def document(self) -> TextBlock | ThinkingBlock | ToolUseBlock:
        text = "".join(self.pieces)
        if self.kind == "arguments":
            arguments = parsed_arguments(text) or {}
            return {"type": "tool_use", "id": self.call_id, "name": self.function, "input": arguments}
        if self.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
        return {"type": "text", "text": text}


class MessageWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, request: Request, *, shows_thinking: bool) -> None:
        super().__init__(http)
        self._request = request
        self._shows_thinking = shows_thinking  # A client that did not ask for it expects the answer in the first block.
        self._blocks: list[_Block] = []
        self._has_started = False

    def whole(self, events: Sequence[Event]) -> MessageReply:
        self._take(events)
        message = self._message()
        message["content"] = [block.document() for block in self._blocks]
        message["stop_reason"] = self._stop_reason(events[-1])
        message["stop_sequence"] = self._request.last_choice.stop_string
        message["timings"] = timings(self._request)
        return message

    def chunk(self, events: Sequence[Event]) -> bytes:
        return self._serialise(self._take(events))

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        stream_events = self._take(events)
        delta = {"stop_reason": self._stop_reason(events[-1]), "stop_sequence": self._request.last_choice.stop_string}
        ending = {"type": "message_delta", "delta": delta, "usage": self._usage(), "timings": timings(self._request)}
        return self._serialise([*stream_events, *self._closing(), ending, {"type": "message_stop"}])

    def ping(self) -> bytes:
        return self._serialise([{"type": "ping"}])

    def fail(self, error: HttpError) -> bytes:
        return named_event(error_document(error)).encode()

    def _take(self, events: Sequence[Event]) -> list[JsonObject]:
        """Adds the events to the blocks, and gives what a stream says of them."""
        blocks, stream_events = self._blocks, []
        for event in events:
            for kind, text in event.parts:
                if kind == "call":
                    stream_events += self._begin(_Block("arguments", text))
                elif kind != "reasoning" or self._shows_thinking:
                    if not blocks or blocks[-1].kind != kind:
                        stream_events += self._begin(_Block(kind))
                    blocks[-1].pieces.append(text)
                    stream_events.append(self._delta(*_DELTAS[kind], text))
        return stream_events

    def _begin(self, block: _Block) -> list[JsonObject]:
        closing = self._closing()
        opening = {"type": "content_block_start", "index": len(self._blocks), "content_block": block.document()}
        self._blocks.append(block)
        return [*closing, opening]

    def _closing(self) -> list[JsonObject]:
        if not self._blocks:
            return []
        stop = {"type": "content_block_stop", "index": len(self._blocks) - 1}
        is_signed = self._blocks[-1].kind == "reasoning"
        return [self._delta("signature_delta", "signature", _SIGNATURE), stop] if is_signed else [stop]

    def _delta(self, kind: str, name: str, text: str) -> JsonObject:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": {"type": kind, name: text}}

    def _serialise(self, stream_events: list[JsonObject]) -> bytes:
        """The opening event waits for the first token or ping, because by then the cached tokens are known."""
        if not self._has_started:
            self._has_started = True
            stream_events = [{"type": "message_start", "message": self._message()}, *stream_events]
        return "".join(map(named_event, stream_events)).encode()

    def _message(self) -> MessageReply:
        return {
            "id": self.http.id,
            "type": "message",
            "role": "assistant",
            "model": self._request.model.info.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
            "timings": None,
        }

    def _usage(self) -> MessageUsage:
        choice = self._request.last_choice
        cached = choice.cached_tokens
        return {
            "input_tokens": choice.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(choice.timeline.tokens),
        }

    def _stop_reason(self, last: Event) -> StopReason:
        choice = self._request.last_choice
        if choice.stop_string:
            return "stop_sequence"
        if last.finish_reason != "length":
            return "tool_use" if last.finish_reason == "tool_calls" else "end_turn"
        is_full = choice.prompt_tokens + len(choice.timeline.tokens) >= self._request.model.info.usable_context
        return "model_context_window_exceeded" if is_full else "max_tokens"
