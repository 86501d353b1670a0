"""OpenAI's replies, whole or as server-sent events.

JSON stays ASCII: some clients split a stream at every Unicode line separator.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tokenmill.server.dialect import Call
from tokenmill.server.failures import HttpError, error_json
from tokenmill.server.openai.choices import Choice
from tokenmill.server.timings import timings, usage
from tokenmill.types.request import AnyRequest, Output

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the tokens back
}
DONE = b"data: [DONE]\n\n"
to_json = json.JSONEncoder(separators=(",", ":")).encode


def reply_headers(call: Call) -> Mapping[str, str]:
    return STREAM_HEADERS if call.stream else {"content-type": "application/json"}


class _Writer:
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, choices: Sequence[Choice], *, copies: int = 1, include_usage: bool = False) -> None:
        """Each `copies` choices in a row have the same prompt."""
        self.headers = reply_headers(call)
        self._call, self._choices, self._copies = call, choices, copies
        self._include_usage = include_usage
        self._no_usage_yet = {"usage": None} if include_usage else {}
        self._frame: tuple[str, str] | None = None  # what surrounds the choice in a token's event

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        if not self._frame:
            before, _, after = self._event(["?"], **self._no_usage_yet).rpartition('"?"')
            self._frame = before, after
        before, after = self._frame
        choices = [self._choice([output]) for output in outputs]
        return "".join([before + to_json(choice) + after for choice in choices if choice]).encode()

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        counts, report = usage(*self._call.requests, copies=self._copies), self._report(request)
        if not self._call.stream:
            by_choice: list[list[Output]] = [[] for _ in self._choices]
            for output in outputs:
                by_choice[output.index].append(output)
            return to_json(self._reply(list(map(self._choice, by_choice)), usage=counts, **report)).encode()
        earlier, last = self.chunk(outputs[:-1]), [self._choice(outputs[-1:])]
        if self._include_usage:
            events = self._event(last, usage=None) + self._event([], usage=counts, **report)
        else:
            events = self._event(last, **report)
        return earlier + events.encode() + DONE

    def fail(self, error: HttpError) -> bytes:
        return b"data: " + error_json(error) + b"\n\n" + DONE

    def _choice(self, outputs: Sequence[Output]) -> dict[str, Any] | None:
        index = outputs[0].index
        fields = self._choices[index].render(outputs)
        return fields and {"index": index, **fields, **encode_logits(outputs)}

    def _report(self, request: AnyRequest) -> dict[str, Any]:
        added = self._call.addendum.fields(request) if self._call.addendum else {}
        return {**added, "timings": timings(request) | added.get("timings", {})}

    def _event(self, choices: Sequence[object], **rest: Any) -> str:
        return f"data: {to_json(self._reply(choices, **rest))}\n\n"

    def _reply(self, choices: Sequence[object], **rest: Any) -> dict[str, Any]:
        call = self._call
        assert call.model is not None
        return {
            "id": call.id,
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(call.timeline.started_unix),
            "model": call.addendum.model_name if call.addendum else call.model.info.name,
            "choices": choices,
            **rest,
        }


class CompletionWriter(_Writer):
    whole_object = chunk_object = "text_completion"


class ChatWriter(_Writer):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"


def encode_logits(outputs: Sequence[Output]) -> dict[str, Any]:
    """As base64: printing millions of numbers would hold the GIL for seconds."""
    rows = [output.logits for output in outputs if output.logits is not None]
    if not rows:
        return {}
    logits = np.concatenate(rows, dtype="<f4")
    return {
        "token_ids": [token_id for output in outputs for token_id in output.token_ids],
        "logits": {"shape": logits.shape, "dtype": "float32", "base64": base64.b64encode(logits.data).decode()},
    }
