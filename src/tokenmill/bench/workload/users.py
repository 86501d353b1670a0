"""Decides what a user sends next, and when. A user sends unrelated prompts, or holds conversations."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Protocol

from tokenmill.bench.results import Record
from tokenmill.bench.workload.prompt import Content, Prompt, PromptSource, TokenIds, as_messages, message_text

THINK_TIME_SPREAD = 0.5  # People do not keep step, so a pause differs from --think-time by up to this fraction.
CHARS_PER_TOKEN = 3  # This errs towards too many tokens, for text that only the server can count.
TEMPLATE_TOKENS = 16  # A chat template spends about this many on a turn.
BLANK_ANSWER = "OK."  # Servers refuse an empty message, and an answer that was all reasoning or tool calls leaves one.


class ScriptSource(Protocol):
    def next_script(self) -> Iterator[Prompt]:
        """Gives what a person says in one conversation. Each prompt after the first is only the new message."""


class User(Protocol):
    first_pause_s: float

    def next(self) -> Prompt: ...

    def hear(self, record: Record) -> float:
        """Takes the outcome of the last prompt, and returns the pause before the next."""


class Asker:
    """Sends prompts that have nothing to do with each other, with an exact pause between them."""

    first_pause_s = 0.0

    def __init__(self, prompts: PromptSource, think_time_s: float) -> None:
        self._prompts, self._think_time_s = prompts, think_time_s

    def next(self) -> Prompt:
        return self._prompts.next()

    def hear(self, record: Record) -> float:
        return self._think_time_s


class Talker:
    """Holds one conversation after another. Each turn sends all earlier ones, with the answers that really came.

    A conversation ends early if a request fails, if its script runs out, or if the next turn would pass the context.
    """

    def __init__(
        self, scripts: ScriptSource, turns: int, think_time_s: float, max_context: int | None, random: Random
    ) -> None:
        self._scripts, self._turns, self._max_context = scripts, turns, max_context
        self._think_time_s, self._random = think_time_s, random
        self.first_pause_s = random.uniform(0, think_time_s)
        self._prompt: Prompt | None = self._begin()

    def next(self) -> Prompt:
        self._prompt = self._prompt or self._begin()
        return self._prompt

    def hear(self, record: Record) -> float:
        self._prompt = self._follow(self.next(), record)
        record.answer_text = record.answer_ids = None
        return self._think_time_s * self._random.uniform(1 - THINK_TIME_SPREAD, 1 + THINK_TIME_SPREAD)

    def _begin(self) -> Prompt:
        self._script = self._scripts.next_script()
        return replace(next(self._script), turn=1, keeps_answer=True)

    def _follow(self, last: Prompt, record: Record) -> Prompt | None:
        assert last.turn
        if record.error or last.turn == self._turns or (message := next(self._script, None)) is None:
            return None
        tokens = (record.input_tokens or 0) + (record.output_tokens or 0) + _length(message) + message.output_tokens
        if self._max_context and tokens > self._max_context:
            return None
        content = continued(last.content, answer_of(record), message.content)
        # An answer's text need not encode to the tokens that made it, so the prompt's length is not known.
        return replace(
            last, content=content, output_tokens=message.output_tokens, input_tokens=None, turn=last.turn + 1
        )


def _length(message: Prompt) -> int:
    if isinstance(message.content, TokenIds):
        return len(message.content.ids)
    chars = sum(len(message_text(each)) for each in as_messages(message.content))
    return (message.input_tokens or chars // CHARS_PER_TOKEN) + TEMPLATE_TOKENS


def answer_of(record: Record) -> str | TokenIds:
    """Gives the answer to a prompt that asked for it to be kept. Only a simulated server gives ids."""
    return TokenIds(record.answer_ids) if record.answer_ids else record.answer_text or ""


def continued(earlier: Content, answer: str | TokenIds, message: Content) -> Content:
    if isinstance(earlier, TokenIds) or isinstance(message, TokenIds):
        assert isinstance(earlier, TokenIds)
        assert isinstance(message, TokenIds)
        return TokenIds([*earlier.ids, *(answer.ids if isinstance(answer, TokenIds) else ()), *message.ids])
    assert isinstance(answer, str)
    said = {"role": "assistant", "content": answer if answer.strip() else BLANK_ANSWER}
    return [*as_messages(earlier), said, *as_messages(message)]
