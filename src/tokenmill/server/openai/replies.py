"""OpenAI's replies, whole or as server-sent events.

JSON stays ASCII: some clients split a stream at every Unicode line separator.
"""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tokenmill.server.dialect import Call
from tokenmill.server.failures import HttpError, error_json
from tokenmill.server.timings import timings, usage
from tokenmill.types.request import AnyRequest, Output

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the tokens back
}
DONE = b"data: [DONE]\n\n"
to_json = json.JSONEncoder(separators=(",", ":")).encode


class _Writer(ABC):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, model_name: str, include_usage: bool) -> None:
        self.headers: Mapping[str, str] = STREAM_HEADERS if call.stream else {"content-type": "application/json"}
        self._stream = call.stream
        self._include_usage = include_usage
        self._head = {
            "id": call.id,
            "object": self.chunk_object if call.stream else self.whole_object,
            "created": int(call.timeline.started_unix),
            "model": model_name,
        }
        self._frame: tuple[bytes, bytes] | None = None  # what surrounds the text in every event after the first

    @abstractmethod
    def _content(self, text: str, *, first: bool) -> dict[str, Any]:
        """The part of a choice that holds text."""

    def chunk(self, outputs: Sequence[Output]) -> bytes:
        return b"".join([self._token_event(output) for output in outputs if output.text or output.logits is not None])

    def finish(self, outputs: Sequence[Output], request: AnyRequest) -> bytes:
        counts, times = usage(request), timings(request)
        if not self._stream:
            return to_json(
                {**self._head, "choices": [self._choice(outputs)], "usage": counts, "timings": times}
            ).encode()
        earlier, choice = self.chunk(outputs[:-1]), self._choice(outputs[-1:])
        if self._include_usage:
            return earlier + self._event([choice]) + self._event([], usage=counts, timings=times) + DONE
        return earlier + self._event([choice], timings=times) + DONE

    def fail(self, error: HttpError) -> bytes:
        return b"data: " + error_json(error) + b"\n\n" + DONE

    def _token_event(self, output: Output) -> bytes:
        if self._frame and output.logits is None:
            return self._frame[0] + to_json(output.text).encode() + self._frame[1]
        event = self._event([self._choice([output])])
        if not self._frame:
            self._frame = b"", b""  # from here on, no choice is the first
            before, _, after = self._event([self._choice([Output(text="?")])]).rpartition(b'"?"')
            self._frame = before, after
        return event

    def _event(self, choices: list[dict[str, Any]], **rest: Any) -> bytes:
        no_usage_yet = {"usage": None} if self._include_usage else {}
        return f"data: {to_json({**self._head, 'choices': choices, **no_usage_yet, **rest})}\n\n".encode()

    def _choice(self, outputs: Sequence[Output]) -> dict[str, Any]:
        content = self._content("".join(output.text for output in outputs), first=self._frame is None)
        return {
            "index": 0,
            **content,
            "logprobs": None,
            "finish_reason": outputs[-1].finish_reason,
            **encode_logits(outputs),
        }


class CompletionWriter(_Writer):
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatWriter(_Writer):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str, *, first: bool) -> dict[str, Any]:
        # The role travels with the first token: sent sooner, it would pass for that token in load testers.
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if self._stream else "message": message}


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
