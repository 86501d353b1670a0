"""A response, whole or as a stream of typed events."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.server.dialect import Call
from tokenmill.server.failures import HttpError, error_json
from tokenmill.server.openai.logprobs import chat_logprobs
from tokenmill.server.openai.replies import reply_headers, to_json
from tokenmill.server.openai.responses.items import CallItem, Event, TextItem
from tokenmill.server.openai.responses.schema import ResponsesBody
from tokenmill.server.timings import timings
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.reader import AnswerReader, Part
from tokenmill.types.request import AnyRequest, Output
from tokenmill.types.sampling import SamplingParams

_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "tool_choice",
    "tools",
    "top_logprobs",
}


class ResponseWriter:
    def __init__(self, call: Call, body: ResponsesBody, params: SamplingParams, answer_format: AnswerFormat) -> None:
        self.headers = reply_headers(call)
        self._call, self._body, self._tokenizer = call, body, answer_format.tokenizer
        self._params = params
        self._reader = AnswerReader(answer_format)
        self._items: list[CallItem | TextItem] = []
        self._unsent_logprobs: list[dict[str, Any]] = []  # of tokens whose text is still held back
        self._sequence_number = 0

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        return self._serialise(list(self._events(outputs)))

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        events = list(self._events(outputs))
        if not self._items:
            events += self._begin(TextItem(0, "content"))
        status = "incomplete" if self._reader.finish_reason == "length" else "completed"
        events += self._items[-1].closing(status)
        response = self._response(status) | {
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.document() for item in self._items],
            "usage": self._usage(request),
            "timings": timings(request),
        }
        if not self._call.stream:
            return to_json(response).encode()
        return self._serialise([*events, (status, {"response": response})])

    def fail(self, error: HttpError) -> bytes:
        """The API describes the event as flat, but its clients raise only on a field named `error`."""
        details = json.loads(error_json(error))["error"]
        return _event({**details, "type": "error", "error": details, "sequence_number": self._sequence_number}).encode()

    def _events(self, outputs: Sequence[Output]) -> Iterator[Event]:
        for output in outputs:
            if self._body.wants_logprobs:
                self._unsent_logprobs += chat_logprobs(self._tokenizer, [output])
            for part in self._reader.read(output):
                yield from self._events_of(part)

    def _events_of(self, part: Part) -> Iterator[Event]:
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        if part.kind == "call":
            yield from self._begin(CallItem(len(self._items), part.text))
            return
        if not self._items or self._items[-1].kind != part.kind:
            yield from self._begin(TextItem(len(self._items), part.kind))
        yield self._items[-1].extend(part.text, logprobs)

    def _begin(self, item: CallItem | TextItem) -> list[Event]:
        if self._items:
            events = self._items[-1].closing("completed")
        else:  # with the first token, as the chat route's role
            events = [(name, {"response": self._response("in_progress")}) for name in ("created", "in_progress")]
        self._items.append(item)
        return events + item.opening()

    def _serialise(self, events: Sequence[Event]) -> bytes:
        first, self._sequence_number = self._sequence_number, self._sequence_number + len(events)
        return "".join(
            _event({"type": f"response.{name}", "sequence_number": number, **fields})
            for number, (name, fields) in enumerate(events, first)
        ).encode()

    def _response(self, status: str) -> dict[str, Any]:
        call, body = self._call, self._body
        assert call.model is not None
        text = body.text.model_dump(by_alias=True, exclude_none=True) if body.text else {}
        return {
            "id": call.id,
            "object": "response",
            "created_at": int(call.timeline.started_unix),
            "model": call.model.info.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "previous_response_id": None,
            "text": {"format": {"type": "text"}, **text},
            "temperature": float(self._params.temperature),
            "top_p": float(self._params.top_p),
            **body.model_dump(include=_ECHOED_FIELDS),
        }

    def _usage(self, request: AnyRequest) -> dict[str, Any]:
        output_tokens = len(request.timeline.tokens)
        return {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens},
            "total_tokens": request.prompt_tokens + output_tokens,
        }


def _event(document: dict[str, Any]) -> str:
    return f"event: {document['type']}\ndata: {to_json(document)}\n\n"
