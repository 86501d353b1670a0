"""One choice of a reply, from the engine's outputs: all of them at once, or one at a time for a stream."""

from collections.abc import Sequence
from typing import Any, Protocol

from tokenmill.server.dialect import Call
from tokenmill.server.openai.logprobs import CompletionLogprobs, chat_logprobs
from tokenmill.text import Tokenizer
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.reader import AnswerReader, Part, calls_in, new_call_id, text_of
from tokenmill.types.completion import assistant_message
from tokenmill.types.request import Output


class Choice(Protocol):
    def render(self, outputs: Sequence[Output]) -> dict[str, Any] | None:
        """Its fields for the next outputs. None if they hold nothing to tell."""


class CompletionChoice:
    def __init__(
        self, answer_format: AnswerFormat, *, logprobs: bool, echo_ids: Sequence[int] = (), echo_text: str = ""
    ) -> None:
        self._reader = AnswerReader(answer_format)
        self._logprobs = CompletionLogprobs(answer_format.tokenizer) if logprobs else None
        self._echo = echo_ids, echo_text

    def render(self, outputs: Sequence[Output]) -> dict[str, Any] | None:
        (echo_ids, echo_text), self._echo = self._echo, ((), "")
        text = echo_text + "".join([part.text for output in outputs for part in self._reader.read(output)])
        logprobs = self._logprobs and self._logprobs.of(outputs, echo_ids, echo_text)
        if not (text or logprobs or _must_be_sent(outputs[-1])):
            return None
        return {"text": text, "logprobs": logprobs, "finish_reason": self._reader.finish_reason}


class ChatChoice:
    def __init__(self, call: Call, answer_format: AnswerFormat, *, logprobs: bool = False) -> None:
        self._call, self._format = call, answer_format
        self._reader = AnswerReader(answer_format)
        self._tokenizer: Tokenizer | None = answer_format.tokenizer if logprobs else None
        self._content: list[str] = []  # kept only for an addendum
        self._has_begun = False

    def render(self, outputs: Sequence[Output]) -> dict[str, Any] | None:
        earlier_calls = self._reader.num_calls
        parts = [part for output in outputs for part in self._reader.read(output)]
        parts += self._footer(parts)
        logprobs = self._tokenizer and {"content": chat_logprobs(self._tokenizer, outputs), "refusal": None}
        if not (parts or logprobs or _must_be_sent(outputs[-1])):
            return None
        if self._call.stream:
            said = {"delta": self._delta(parts, earlier_calls)}
        else:
            said = {
                "message": assistant_message(text_of(parts, "content"), text_of(parts, "reasoning"), calls_in(parts))
            }
        return {**said, "logprobs": logprobs, "finish_reason": self._reader.finish_reason}

    def _delta(self, parts: Sequence[Part], earlier_calls: int) -> dict[str, Any]:
        # The role travels with the first token: sent sooner, it would pass for that token in load testers.
        delta: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        calls: dict[int, dict[str, Any]] = {}
        index = earlier_calls - 1
        for kind, text in parts:
            if kind == "call":
                index += 1
                function = {"name": text, "arguments": ""}
                calls[index] = {"index": index, "id": new_call_id(), "type": "function", "function": function}
            elif kind == "arguments":
                call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                call["function"]["arguments"] += text
            else:
                key = "content" if kind == "content" else "reasoning_content"
                delta[key] = delta.get(key, "") + text
        if calls:
            delta["tool_calls"] = list(calls.values())
        elif not parts and not self._reader.num_calls:
            delta["content"] = ""
        return delta

    def _footer(self, parts: Sequence[Part]) -> list[Part]:
        if not (addendum := self._call.addendum):
            return []
        self._content.append(text_of(parts, "content"))
        if not self._reader.finish_reason or self._reader.num_calls or self._format.output_constraint:
            return []
        return [Part("content", addendum.footer("".join(self._content)))]


def _must_be_sent(output: Output) -> bool:
    return output.finish_reason is not None or output.logits is not None
