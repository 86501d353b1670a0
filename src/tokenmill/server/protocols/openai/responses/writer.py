"""Writes a response, whole or as a stream of named events."""

import time
from collections.abc import Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from tokenmill.llm.events import Event
from tokenmill.llm.request import Request
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.failures import HttpError, error_reply
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.openai.responses.items import (
    CallItem,
    CallOutput,
    OutputItem,
    Status,
    StreamEvent,
    TextItem,
    TextOutput,
)
from tokenmill.server.protocols.openai.responses.schema import ResponsesBody
from tokenmill.server.protocols.openai.responses.tools import Functions
from tokenmill.server.replies import named_event
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.logprobs import ScoredToken, chat_logprobs
from tokenmill.server.wire.usage import Timings, timings


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponsesReply(TypedDict):
    """Only the events that open a stream lack `usage`, `completed_at` and `timings`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: None
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[TextOutput | CallOutput]
    usage: ResponseUsage | None
    store: Literal[False]
    previous_response_id: None
    text: JsonObject
    temperature: float
    top_p: float
    instructions: str | None
    max_output_tokens: int | None
    metadata: JsonObject
    parallel_tool_calls: bool
    tool_choice: str | JsonObject
    tools: list[JsonObject]
    top_logprobs: int
    completed_at: NotRequired[int | None]
    timings: NotRequired[Timings]


class ResponseWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, request: Request, body: ResponsesBody, functions: Functions) -> None:
        super().__init__(http)
        self._request, self._body, self._functions = request, body, functions
        self._wants_logprobs = body.wants_logprobs
        self._items: list[OutputItem] = []
        self._unsent_logprobs: list[ScoredToken] = []  # The text of these tokens is still held back.
        self._sequence_number = 0

    def whole(self, events: Sequence[Event]) -> ResponsesReply:
        _, response = self._end(events)
        return response

    def chunk(self, events: Sequence[Event]) -> bytes:
        return self._serialise(self._take(events))

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        stream_events, response = self._end(events)
        return self._serialise([*stream_events, (response["status"], {"response": response})])

    def ping(self) -> bytes:
        """Codex times out on a stream without events, so a comment would not do."""
        return self._serialise(self._progress())

    def fail(self, error: HttpError) -> bytes:
        """The API describes the event as flat, but its clients raise only on a field named `error`. So it has both."""
        details = error_reply(error)["error"]
        document = {**details, "type": "error", "error": details, "sequence_number": self._sequence_number}
        return named_event(document).encode()

    def _end(self, events: Sequence[Event]) -> tuple[list[StreamEvent], ResponsesReply]:
        """Takes the last events, and closes the last item. Gives what a stream says of that, and the whole response."""
        stream_events = self._take(events)
        if not self._items:
            stream_events += self._begin(TextItem(0, "content"))
        is_cut_short = events[-1].finish_reason == "length"
        status: Status = "incomplete" if is_cut_short else "completed"
        stream_events += self._items[-1].closing(status)
        response = self._response(status)
        response["completed_at"] = None if is_cut_short else int(time.time())
        response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut_short else None
        response["output"] = [item.document() for item in self._items]
        response["usage"] = self._usage()
        response["timings"] = timings(self._request)
        return stream_events, response

    def _take(self, events: Sequence[Event]) -> list[StreamEvent]:
        """Adds the events to the output items, and gives what a stream says of them."""
        items, stream_events = self._items, []
        for event in events:
            if self._wants_logprobs:
                self._unsent_logprobs += chat_logprobs(self._request.model.tokenizer, event)
            for kind, text in event.parts:
                logprobs, self._unsent_logprobs = self._unsent_logprobs, []
                if kind == "call":
                    stream_events += self._begin(CallItem(len(items), self._functions.origin(text)))
                    continue
                if not items or items[-1].kind != kind:
                    stream_events += self._begin(TextItem(len(items), kind))
                stream_events += items[-1].extend(text, logprobs)
        return stream_events

    def _begin(self, item: OutputItem) -> list[StreamEvent]:
        # The opening waits for the first token or ping. Sent at once, it would pass for that token in load testers.
        before = self._items[-1].closing("completed") if self._items else self._progress()
        self._items.append(item)
        return before + item.opening()

    def _progress(self) -> list[StreamEvent]:
        names = ("in_progress",) if self._sequence_number else ("created", "in_progress")
        return [(name, {"response": self._response("in_progress")}) for name in names]

    def _serialise(self, stream_events: Sequence[StreamEvent]) -> bytes:
        first = self._sequence_number
        self._sequence_number += len(stream_events)
        return "".join(
            named_event({"type": f"response.{name}", "sequence_number": number, **fields})
            for number, (name, fields) in enumerate(stream_events, first)
        ).encode()

    def _response(self, status: Status) -> ResponsesReply:
        body, params = self._body, self._request.params
        text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
        return {
            "id": self.http.id,
            "object": "response",
            "created_at": int(self.http.timeline.started_unix),
            "model": self._request.model.info.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "text": {"format": {"type": "text"}, **text},
            "temperature": float(params.temperature),
            "top_p": float(params.top_p),
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_logprobs": body.top_logprobs,
        }

    def _usage(self) -> ResponseUsage:
        choice = self._request.last_choice
        output_tokens = len(choice.timeline.tokens)
        return {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._request.reasoning_tokens},
            "total_tokens": choice.prompt_tokens + output_tokens,
        }
