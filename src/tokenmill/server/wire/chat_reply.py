"""OpenAI's chat reply, whole or as a stream of deltas."""

from collections.abc import Sequence
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from tokenmill.llm.events import Event, whole_answers
from tokenmill.llm.request import Request
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.retrieval.step import UsedChunk
from tokenmill.server.wire.choices import ChoicesWriter, LogitsFields, ReplyHead, logits_fields, must_be_sent
from tokenmill.server.wire.logprobs import ScoredToken, chat_logprobs
from tokenmill.server.wire.usage import Usage, timings, usage
from tokenmill.text.structure.reader import calls_in, new_call_id, text_of
from tokenmill.types.completion import AnswerEnd, AssistantMessage, assistant_message
from tokenmill.types.observation import Timing


class ChatLogprobs(TypedDict):
    content: list[ScoredToken]
    refusal: None


class ChatChoice(LogitsFields):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: AnswerEnd


class ChatReport(TypedDict):
    timings: dict[str, float | Timing | None]
    chunksUsed: NotRequired[list[UsedChunk]]
    citations: NotRequired[list[str]]
    warnings: NotRequired[list[str]]


class ChatReply(ReplyHead, ChatReport):
    """The fields that may be absent, and the timings that are objects, belong to answers from documents."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class Delta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    tool_calls: list[ToolCallDelta]


class StreamedChatChoice(LogitsFields):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: AnswerEnd | None


class ChatWriter(ChoicesWriter):
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, http: HttpRequest, request: Request, *, logprobs: bool = False, include_usage: bool = False
    ) -> None:
        super().__init__(http, request, include_usage=include_usage)
        self._wants_logprobs = logprobs
        self._calls_begun: dict[int, int] = {}  # A choice has an entry from its first delta on.

    def whole(self, events: Sequence[Event]) -> ChatReply:
        choices = [self._whole_choice(answer) for answer in whole_answers(events)]
        return {
            **self.head,
            "object": "chat.completion",
            "choices": choices,
            "usage": usage(self.request),
            **self.report(),
        }

    def streamed_choice(self, event: Event) -> StreamedChatChoice | None:
        if not (event.parts or self._wants_logprobs or must_be_sent(event)):
            return None
        return {
            "index": event.choice,
            "delta": self._delta(event),
            "logprobs": self._logprobs(event),
            "finish_reason": event.finish_reason,
            **logits_fields(event),
        }

    def report(self) -> ChatReport:
        if not (documents := self.http.documents):
            return {"timings": {**timings(self.request)}}
        return {
            "chunksUsed": documents.chunks_used,
            "warnings": documents.grounding.warnings,
            "citations": documents.citations,
            "timings": {**timings(self.request), **documents.timings},
        }

    def _whole_choice(self, answer: Event) -> ChatChoice:
        assert answer.finish_reason
        return {
            "index": answer.choice,
            "message": assistant_message(answer.text, text_of(answer.parts, "reasoning"), calls_in(answer.parts)),
            "logprobs": self._logprobs(answer),
            "finish_reason": answer.finish_reason,
            **logits_fields(answer),
        }

    def _logprobs(self, event: Event) -> ChatLogprobs | None:
        if not self._wants_logprobs:
            return None
        return {"content": chat_logprobs(self.request.model.tokenizer, event), "refusal": None}

    def _delta(self, event: Event) -> Delta:
        # The role travels with the first token. Sent sooner, it would pass for that token in load testers.
        delta: Delta = {} if event.choice in self._calls_begun else {"role": "assistant"}
        num_calls = self._calls_begun.get(event.choice, 0)
        calls: list[ToolCallDelta] = []
        for kind, text in event.parts:
            if kind == "content":
                delta["content"] = delta.get("content", "") + text
            elif kind == "reasoning":
                delta["reasoning_content"] = delta.get("reasoning_content", "") + text
            elif kind == "call":
                function: FunctionDelta = {"name": text, "arguments": ""}
                calls.append({"index": num_calls, "id": new_call_id(), "type": "function", "function": function})
                num_calls += 1
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:  # These arguments go on from an earlier delta.
                calls.append({"index": num_calls - 1, "function": {"arguments": text}})
        self._calls_begun[event.choice] = num_calls
        if calls:
            delta["tool_calls"] = calls
        elif not event.parts and not num_calls:
            delta["content"] = ""
        return delta
