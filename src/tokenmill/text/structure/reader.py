"""Takes an answer apart as it is generated: reasoning, content and tool calls.

The grammar has made sure that calls are well formed, so this only has to find where each part begins and ends.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

from tokenmill.text.controls import any_of
from tokenmill.text.structure import harmony
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.argument_readers import ArgumentReader, argument_reader, length_before
from tokenmill.text.structure.call_formats import MISTRAL_ID
from tokenmill.text.structure.tools import NAME, NAME_CHARACTER
from tokenmill.types.completion import AnswerEnd, ToolCall
from tokenmill.types.request import Output

_FIRST_STAND_IN = 0xD800  # A special token is read as a surrogate, so that no text can pass for it.
_STAND_INS = re.compile("[\ud800-\udfff]")
_TextKind = Literal["reasoning", "content"]


class Part(NamedTuple):
    """A "call" has the function's name as its text, and the "arguments" that follow belong to it. They are JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class AnswerReader:
    """This is a state machine. A state consumes what it can of `_held`, and gives the next state or None to wait."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.finish_reason: AnswerEnd | None = None
        self.num_calls = 0
        self.reasoning_tokens = 0
        self._format = answer_format
        self._stand_ins = {
            token: chr(_FIRST_STAND_IN + i) for i, token in enumerate(answer_format.special_markers.values())
        }
        self._markers = any_of(answer_format.special_markers)
        reasoning = answer_format.reasoning
        endings = (reasoning.closing, answer_format.call_in_reasoning) if reasoning else ()
        self._reasoning_openings = [self._as_read(opening) for opening in reasoning.openings] if reasoning else []
        self._reasoning_endings = [self._as_read(ending) for ending in endings if ending]
        self._call_opening = self._as_read(answer_format.call_format.openings[0])
        self._held = ""
        self._parts: list[Part] = []
        self._is_last = False
        self._argument_reader: ArgumentReader | None = None
        self._message_kinds: list[_TextKind] = []  # Harmony's messages so far were of these kinds.
        self._state: _State = self._before_answer
        if answer_format.has_channels:
            self._state = self._first_header
        elif reasoning:
            states = {"possible": self._at_start, "open": self._before_reasoning, "closed": self._after_reasoning}
            self._state = states[reasoning.state]

    def read(self, output: Output) -> list[Part]:
        # A special token has no text, so any text that comes with it was held back from the tokens before it.
        self._held += output.text + "".join(self._stand_ins.get(token, "") for token in output.token_ids)
        self._is_last = output.finish_reason is not None
        was_reasoning = self._is_reasoning
        while state := self._state():
            self._state = state
        self.reasoning_tokens += len(output.token_ids) * (was_reasoning or self._is_reasoning)
        if self._is_last:
            self.finish_reason = self._end(output)
        parts, self._parts = self._parts, []
        return parts

    @property
    def _is_reasoning(self) -> bool:
        if self._state == self._message_body:
            return self._message_kinds[-1] == "reasoning"
        return self._state in (self._before_reasoning, self._reasoning)

    def _end(self, last: Output) -> AnswerEnd:
        """Only an end token is subject to the grammar. A stop string may have cut the structure short."""
        if last.finish_reason != "stop":
            return "length"
        in_call = self._state in (self._head, self._arguments)
        is_structured = self._format.output_constraint or in_call or self._must_call
        if is_structured and last.token_ids[-1] not in self._format.tokenizer.end_ids:
            return "length"
        return "tool_calls" if self.num_calls else "stop"

    @property
    def _must_call(self) -> bool:
        return bool(self._format.tools and self._format.tools.required)

    def _at_start(self) -> "_State | None":
        for opening in self._reasoning_openings:
            if self._held.startswith(opening):
                self._held = self._held.removeprefix(opening)
                return self._before_reasoning
        return None if self._could_become(self._reasoning_openings) else self._before_answer

    def _before_reasoning(self) -> "_State | None":
        self._held = self._held.lstrip()
        return self._reasoning if self._held else None

    def _reasoning(self) -> "_State | None":
        if not self._pass_until(self._reasoning_endings, "reasoning"):
            return None
        if not self._held.startswith(closing := self._reasoning_endings[0]):
            return self._head
        self._held = self._held.removeprefix(closing)
        return self._after_reasoning

    def _after_reasoning(self) -> "_State | None":
        self._held = self._held.lstrip("\n")
        return self._before_answer if self._held else None

    def _before_answer(self) -> "_State | None":
        if not self._format.tools:
            return self._content
        if self._must_call:
            return self._head
        if self._format.call_format.follows_text and not self._format.output_constraint:
            return self._content_or_call
        openings = tuple(map(self._as_read, self._format.call_openings))
        if self._held.startswith(openings):
            return self._head
        return None if self._could_become(openings) else self._content

    def _content(self) -> None:
        self._pass("content", len(self._held))

    def _content_or_call(self) -> "_State | None":
        return self._head if self._pass_until([self._call_opening], "content") else None

    def _head(self) -> "_State | None":
        """Passes over everything up to the arguments of the next call."""
        if not (head := self._head_pattern.search(self._held)):
            return None
        self._held = self._held[head.end() :]
        return self._begin_call(head[1])

    @cached_property
    def _head_pattern(self) -> re.Pattern[str]:
        def exactly(text: str) -> str:
            return re.escape(self._as_read(text))

        call_format = self._format.call_format
        before_names = [*(opening + call_format.lead for opening in call_format.openings), call_format.between]
        call_id = f"(?:{exactly(call_format.id_marker)}{MISTRAL_ID})?" if call_format.id_marker else ""
        after_name = exactly(call_format.after_name) or f"(?=.)(?!{NAME_CHARACTER})"
        before_name = "|".join(map(exactly, filter(None, before_names)))
        return re.compile(f"(?:{before_name})({NAME.pattern}){call_id}{after_name}", re.DOTALL)

    def _begin_call(self, name: str) -> "_State":
        tool = self._format.tools.callable.get(name) if self._format.tools else None
        parameters = tool.parameters if tool else {}
        self._argument_reader = argument_reader(self._format.call_format.arguments, parameters, self._as_read)
        self._parts.append(Part("call", name))
        self.num_calls += 1
        return self._arguments

    def _arguments(self) -> "_State | None":
        assert self._argument_reader is not None
        text, self._held = self._argument_reader.read(self._held)
        self._emit("arguments", text)
        return self._head if self._argument_reader.is_complete else None

    def _first_header(self) -> "_State | None":
        """Without a grammar, a model may ignore Harmony altogether. Its text is then the content."""
        starts = (self._as_read(harmony.CHANNEL), " to=")
        if self._held.startswith(starts):
            return self._header
        return None if self._could_become(starts) else self._content

    def _header(self) -> "_State | None":
        header, found, body = self._held.partition(self._as_read(harmony.BODY))
        if not found:
            return None
        self._held = body
        if self._format.tools and (function := harmony.CALLED_FUNCTION.search(header)):
            return self._begin_call(function[1])
        # A message to a tool that nobody offered, such as the Python interpreter of its training, is no answer.
        kind: _TextKind = "reasoning" if "analysis" in header or " to=" in header else "content"
        if kind in self._message_kinds:
            self._emit(kind, "\n\n")
        self._message_kinds.append(kind)
        return self._message_body

    def _message_body(self) -> "_State | None":
        end = self._reasoning_endings[0]
        text, found, _ = self._held.partition(end)
        self._pass(self._message_kinds[-1], len(text) if found or self._is_last else length_before(text, end))
        return self._header if found else None

    def _pass_until(self, markers: Sequence[str], kind: _TextKind) -> bool:
        """Passes on what precedes the first marker, but for the blanks next to it. True once `_held` starts with it."""
        starts = [start for marker in markers if (start := self._held.find(marker)) >= 0]
        if starts:
            self._emit(kind, self._held[: min(starts)].rstrip())
            self._held = self._held[min(starts) :]
        elif self._is_last:
            self._pass(kind, len(self._held))
        else:
            self._pass(kind, len(self._held[: length_before(self._held, *markers)].rstrip()))
        return bool(starts)

    def _could_become(self, texts: Sequence[str]) -> bool:
        return not self._is_last and any(text.startswith(self._held) for text in texts)

    def _pass(self, kind: _TextKind, length: int) -> None:
        self._emit(kind, self._held[:length])
        self._held = self._held[length:]

    def _emit(self, kind: Literal["reasoning", "content", "arguments"], text: str) -> None:
        if text := _STAND_INS.sub("", text):
            self._parts.append(Part(kind, text))

    def _as_read(self, text: str) -> str:
        return self._markers.sub(lambda marker: self._stand_ins[self._format.special_markers[marker[0]]], text)


_State = Callable[[], "_State | None"]


def text_of(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def calls_in(parts: Iterable[Part]) -> list[ToolCall]:
    """Gives the calls that begin among the parts, each with a new id."""
    calls: list[list[str]] = []
    for kind, text in parts:
        if kind == "call":
            calls.append([text])
        elif kind == "arguments" and calls:
            calls[-1].append(text)
    return [ToolCall(id=new_call_id(), name=name, arguments="".join(pieces)) for name, *pieces in calls]


def parsed_arguments(text: str) -> dict[str, Any] | None:
    """Gives a call's arguments as an object, or None if the call was cut short. No client should run half of one."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
