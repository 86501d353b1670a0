"""Writes Ollama's answers: one JSON object, or a stream with one on each line."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, NotRequired, cast

from starlette.responses import Response
from typing_extensions import TypedDict

from tokenmill.llm.base_request import BaseRequest
from tokenmill.llm.events import Event, joined
from tokenmill.llm.request import Request
from tokenmill.server.dialect import ReplyWriter
from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.protocols.ollama.schema import AnswerBody, OllamaGenerateBody
from tokenmill.server.replies import STREAM_HEADERS, to_json
from tokenmill.server.schema import JsonObject
from tokenmill.server.wire.logprobs import ScoredToken, chat_logprobs
from tokenmill.server.wire.usage import Timings, timings
from tokenmill.text.structure.reader import Part, calls_in, parsed_arguments, text_of

JSON_LINES = "application/x-ndjson"


class Line(TypedDict):
    """Only the last line has the fields from `done_reason` on. Durations are in nanoseconds."""

    model: str
    created_at: str
    done: bool
    logprobs: NotRequired[list[ScoredToken]]
    done_reason: NotRequired[Literal["stop", "length", "load"]]
    total_duration: NotRequired[int]
    load_duration: NotRequired[int]
    prompt_eval_count: NotRequired[int]
    prompt_eval_duration: NotRequired[int]
    eval_count: NotRequired[int]
    eval_duration: NotRequired[int]
    timings: NotRequired[Timings]


class WrittenFunction(TypedDict):
    index: int
    name: str
    arguments: JsonObject


class WrittenCall(TypedDict):
    id: str
    function: WrittenFunction


class WrittenMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[WrittenCall]]


class ChatLine(Line):
    message: WrittenMessage


class GenerateLine(Line):
    response: str
    thinking: NotRequired[str]
    context: NotRequired[list[int]]


def refuse(error: HttpError, stream: bool) -> Response:
    return error_response(error, {"error": error.short_message})


def nanoseconds(seconds: float) -> int:
    """Gives at least 1, because clients divide by a duration."""
    return max(1, round(seconds * 1e9))


class _LineWriter(ReplyWriter):
    """A subclass's `whole` makes one line of any run of events. The run that ends the answer gives the last line."""

    def __init__(self, http: HttpRequest, request: BaseRequest, body: AnswerBody) -> None:
        super().__init__(http)
        if http.stream:
            self.headers = {**STREAM_HEADERS, "content-type": JSON_LINES}
        self._request, self._body = request, body

    def chunk(self, events: Sequence[Event]) -> bytes:
        line = self.last_chunk(events)
        has_text = any(kind in ("content", "reasoning") for event in events for kind, _ in event.parts)
        return line if has_text or self._body.logprobs else b""

    def last_chunk(self, events: Sequence[Event]) -> bytes:
        return f"{to_json(self.whole(events))}\n".encode()

    def fail(self, error: HttpError) -> bytes:
        return f"{to_json({'error': error.short_message})}\n".encode()

    def _line(self, answer: Event) -> Line:
        request = self._request
        line: Line = {
            "model": self._body.model or request.model.info.name,
            "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z"),
            "done": bool(answer.finish_reason) or not request.choices,
        }
        if self._body.logprobs:
            line["logprobs"] = chat_logprobs(request.model.tokenizer, answer)
        if not request.choices:
            line["done_reason"] = "load"
        elif answer.finish_reason:
            stages = request.timeline.stages()
            line["done_reason"] = "length" if answer.finish_reason == "length" else "stop"
            line["total_duration"] = nanoseconds(request.timeline.end_to_end_s)
            line["load_duration"] = nanoseconds(stages["load"])
            line["prompt_eval_count"] = request.last_choice.prompt_tokens
            line["prompt_eval_duration"] = nanoseconds(stages["image_encoding"] + stages["prefill"])
            line["eval_count"] = len(request.timeline.tokens)
            line["eval_duration"] = nanoseconds(stages["decode"])
            line["timings"] = timings(request)
        return line


class ChatWriter(_LineWriter):
    """Ollama has no form for a part of a call, so the calls wait for the last line."""

    def __init__(self, http: HttpRequest, request: BaseRequest, body: AnswerBody) -> None:
        super().__init__(http, request, body)
        self._call_parts: list[Part] = []

    def whole(self, events: Sequence[Event]) -> ChatLine:
        answer = joined(events)
        message: WrittenMessage = {"role": "assistant", "content": answer.text}
        if thinking := text_of(answer.parts, "reasoning"):
            message["thinking"] = thinking
        self._call_parts += [part for part in answer.parts if part.kind in ("call", "arguments")]
        if answer.finish_reason and (calls := self._finished_calls()):
            message["tool_calls"] = calls
        return {**self._line(answer), "message": message}

    def _finished_calls(self) -> list[WrittenCall]:
        calls: list[WrittenCall] = []
        for index, call in enumerate(calls_in(self._call_parts)):
            if (arguments := parsed_arguments(call.arguments)) is not None:
                calls.append({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}})
        return calls


class GenerateWriter(_LineWriter):
    def __init__(self, http: HttpRequest, request: BaseRequest, body: OllamaGenerateBody) -> None:
        super().__init__(http, request, body)
        self._returns_context = not (body.raw or body.images)  # Token ids cannot bring an image back.
        self._token_ids: list[int] = []

    def whole(self, events: Sequence[Event]) -> GenerateLine:
        answer = joined(events)
        self._token_ids += answer.token_ids
        line = cast(GenerateLine, {**self._line(answer), "response": answer.text})
        if thinking := text_of(answer.parts, "reasoning"):
            line["thinking"] = thinking
        if answer.finish_reason and self._returns_context and isinstance(self._request, Request):
            line["context"] = self._request.prompts[0].ids + self._token_ids
        return line
