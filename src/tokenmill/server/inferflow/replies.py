"""Inferflow's native reply: one JSON object, or one for each HTTP chunk."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from starlette.responses import Response

from tokenmill.server.dialect import Call
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.openai.replies import encode_logits
from tokenmill.server.timings import timings, usage
from tokenmill.types.request import AnyRequest, EncoderRequest, Output
from tokenmill.types.timeline import now

ANY_ORIGIN = {"access-control-allow-origin": "*"}
BUSY = "error.busy"

_HEADERS = {"content-type": "application/json", "x-accel-buffering": "no", **ANY_ORIGIN}
_RET_CODE_BY_CODE = {
    "empty_request": "error.empty_request",
    "body_too_large": "error.too_long_request",
    "context_length_exceeded": "error.too_long_request",
}
_RET_CODE_BY_CLASS = {"validation": "error.invalid_request_format", "overload": BUSY}
_to_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class NativeWriter:
    headers: Mapping[str, str] = _HEADERS

    def __init__(self, call: Call, warning: str | None) -> None:
        self._stream = call.stream
        self._previous = call.timeline.started
        self._extras: dict[str, Any] = {"warning": warning} if warning else {}

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        if not any(output.text or output.logits is not None for output in outputs):
            return b""
        return _serialise(self._news(outputs), stream=True)

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        status = {"is_end": 1} if self._stream else {"ret_code": "succ"}
        extras = {"finish_reason": outputs[-1].finish_reason, "usage": usage(request), "timings": timings(request)}
        return _serialise(self._news(outputs) | status | extras | self._extras, stream=self._stream)

    def fail(self, error: HttpError) -> bytes:
        return _failure(error, stream=True)

    def _news(self, outputs: Sequence[Output]) -> dict[str, Any]:
        since, self._previous = self._previous, now()
        text = "".join(output.text for output in outputs)
        return {"text": text, "time_cost": round(self._previous - since, 3), **encode_logits(outputs)}


class MaskWriter(NativeWriter):
    """As in Inferflow, the answer is about the first mask: its likeliest token is the text."""

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        assert isinstance(request, EncoderRequest)
        candidates = request.results[0][0]
        self._extras["candidates"] = list(map(asdict, candidates))
        return super().finish([replace(outputs[-1], text=candidates[0].text)], request)


def native_refusal(error: HttpError, *, stream: bool) -> Response:
    """Inferflow's clients expect errors with status 200. A missing key, which it never asks for, keeps its 401."""
    if error.status == 401:
        return error_response(error)
    response = Response(_failure(error, stream=stream), headers=_HEADERS)
    if stream:
        del response.headers["content-length"]  # which makes it the one chunk that a streaming client waits for
    return response


def _failure(error: HttpError, *, stream: bool) -> bytes:
    ret_code = _RET_CODE_BY_CODE.get(error.code) or _RET_CODE_BY_CLASS.get(error.error_class, "error.processing")
    document = {"text": "", "ret_code": ret_code, "time_cost": 0, "error_text": error.message}
    return _serialise(document | {"is_end": 1} if stream else document, stream=stream)


def _serialise(document: dict[str, Any], *, stream: bool) -> bytes:
    return (_to_json(document) + ("\n\n" if stream else "")).encode(errors="replace")
