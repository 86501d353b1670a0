"""Inferflow's native reply: one JSON object, or in a stream one for each HTTP chunk."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Literal, NotRequired

from starlette.responses import Response

from tokenmill.llm.base_request import BaseRequest
from tokenmill.llm.events import Event, joined
from tokenmill.llm.request import EncoderRequest
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.replies import JSON_HEADERS
from tokenmill.server.wire.choices import LogitsFields, logits_fields
from tokenmill.server.wire.usage import Timings, Usage, timings, usage
from tokenmill.types.completion import AnswerEnd
from tokenmill.types.observation import RATE_LIMITED
from tokenmill.types.predictions import MaskCandidate
from tokenmill.types.timeline import now

ANY_ORIGIN = {"access-control-allow-origin": "*"}
BUSY = "error.busy"

_HEADERS = {**JSON_HEADERS, "x-accel-buffering": "no", **ANY_ORIGIN}
_RET_CODE_BY_CODE = {
    "empty_request": "error.empty_request",
    "body_too_large": "error.too_long_request",
    "context_length_exceeded": "error.too_long_request",
}
_RET_CODE_BY_CLASS = {"validation": "error.invalid_request_format", "overload": BUSY}
_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=asdict).encode


class NativeChunk(LogitsFields):
    text: str
    time_cost: float  # This many seconds have passed since the chunk before.


class NativeReply(NativeChunk):
    ret_code: NotRequired[Literal["succ"]]  # An unstreamed reply has this, and the end of a stream has `is_end`.
    is_end: NotRequired[Literal[1]]
    finish_reason: AnswerEnd | None
    usage: Usage
    timings: Timings
    warning: NotRequired[str]
    candidates: NotRequired[list[MaskCandidate]]


class NativeWriter(ReplyWriter):
    def __init__(self, http: HttpRequest, request: BaseRequest, warning: str | None = None) -> None:
        super().__init__(http)
        self.headers = _HEADERS
        self._request = request
        self._warning = warning
        self._last_written = http.timeline.started

    def whole(self, events: Sequence[Event]) -> NativeReply:
        answer, request = joined(events), self._request
        reply: NativeReply = {
            "text": answer.text,
            "time_cost": self._lap(),
            "finish_reason": answer.finish_reason,
            "usage": usage(request),
            "timings": timings(request),
        }
        if logits := logits_fields(answer):
            reply["token_ids"], reply["logits"] = logits["token_ids"], logits["logits"]
        if self.http.stream:
            reply["is_end"] = 1
        else:
            reply["ret_code"] = "succ"
        if self._warning:
            reply["warning"] = self._warning
        return reply

    def encode(self, reply: NativeReply) -> bytes:
        return _serialise(reply, stream=False)

    def chunk(self, events: Sequence[Event]) -> bytes:
        news = joined(events)
        if not news.parts and news.logits is None:
            return b""
        chunk: NativeChunk = {"text": news.text, "time_cost": self._lap(), **logits_fields(news)}
        return _serialise(chunk, stream=True)

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        return _serialise(self.whole(events), stream=True)

    def fail(self, error: HttpError) -> bytes:
        return _failure(error, stream=True)

    def _lap(self) -> float:
        since, self._last_written = self._last_written, now()
        return round(self._last_written - since, 3)


class MaskWriter(NativeWriter):
    """As in Inferflow, the answer is about the first mask, and its likeliest token is the text."""

    _request: EncoderRequest[list[list[MaskCandidate]]]

    def whole(self, events: Sequence[Event]) -> NativeReply:
        (masks,) = self._request.results
        reply = super().whole(events)
        reply["text"], reply["candidates"] = masks[0][0].text, masks[0]
        return reply


def native_refusal(error: HttpError, stream: bool) -> Response:
    """Inferflow's clients expect errors with status 200. It has no keys, so their 401 and 429 stay as they are."""
    if error.status == 401:
        return error_response(error)
    response = Response(_failure(error, stream=stream), 429 if error.code == RATE_LIMITED else 200, _HEADERS)
    if stream:
        del response.headers["content-length"]  # This makes it the one chunk that a streaming client waits for.
    return response


def _failure(error: HttpError, *, stream: bool) -> bytes:
    ret_code = _RET_CODE_BY_CODE.get(error.code) or _RET_CODE_BY_CLASS.get(error.error_class, "error.processing")
    document = {"text": "", "ret_code": ret_code, "time_cost": 0, "error_text": error.message}
    return _serialise(document | {"is_end": 1} if stream else document, stream=stream)


def _serialise(document: Mapping[str, object], *, stream: bool) -> bytes:
    return (_to_json(document) + ("\n\n" if stream else "")).encode(errors="replace")
