"""Takes an answer apart as it is generated: reasoning, content and tool calls.

The grammar has made sure that calls are well formed, so this only has to find where each part begins and ends.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from tokenmill.text.controls import any_of
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.tools import NAME
from tokenmill.types.completion import AnswerEnd, ToolCall
from tokenmill.types.request import Output

_FIRST_STAND_IN = 0xD800  # a special token is read as a surrogate, so that no text can pass for it
_STAND_INS = re.compile("[\ud800-\udfff]")
_NAME_AT_END = re.compile(f"{NAME.pattern}$")
_JSON_SIGNS = re.compile(r'\\.?|["{}]', re.DOTALL)


class Part(NamedTuple):
    """A "call" has the function's name as its text, and the "arguments" that follow belong to it."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class AnswerReader:
    def __init__(self, answer_format: AnswerFormat) -> None:
        self.finish_reason: AnswerEnd | None = None
        self.num_calls = 0
        self.reasoning_tokens = 0
        self._format = answer_format
        self._stand_ins = {
            token: chr(_FIRST_STAND_IN + i) for i, token in enumerate(answer_format.special_markers.values())
        }
        self._markers = any_of(answer_format.special_markers)
        self._thought_opening = self._as_read(answer_format.thought.opening if answer_format.thought else "")
        self._thought_closing = self._as_read(answer_format.thought.closing if answer_format.thought else "")
        self._call_opening = self._as_read(answer_format.style.openings[0])
        self._after_name = self._as_read(answer_format.style.after_name)
        self._id_marker = self._as_read(answer_format.style.id_marker)
        self._held = ""
        self._parts: list[Part] = []
        self._depth, self._in_string = 0, False
        self._is_last = False
        # A state consumes what it can of `_held`, and gives the next state, or None to wait for more text.
        self._state: _State = self._before_answer
        if answer_format.thought:
            self._state = self._before_reasoning if answer_format.thought.is_open else self._before_thought

    def read(self, output: Output) -> list[Part]:
        self._held += "".join(self._stand_ins.get(token, "") for token in output.token_ids) + output.text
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

    def _before_thought(self) -> "_State | None":
        if self._held.startswith(self._thought_opening):
            self._held = self._held.removeprefix(self._thought_opening)
            return self._before_reasoning
        return None if self._could_become([self._thought_opening]) else self._before_answer

    def _before_reasoning(self) -> "_State | None":
        self._held = self._held.lstrip()
        return self._reasoning if self._held else None

    def _reasoning(self) -> "_State | None":
        return self._after_reasoning if self._pass_until(self._thought_closing, "reasoning") else None

    def _after_reasoning(self) -> "_State | None":
        self._held = self._held.lstrip("\n")
        return self._before_answer if self._held else None

    def _before_answer(self) -> "_State | None":
        tools, style = self._format.tools, self._format.style
        if not tools:
            return self._content
        if tools.required:
            return self._head
        if style.follows_text and not self._format.output_constraint:
            return self._content_or_call
        openings = tuple(map(self._as_read, self._format.call_openings))
        if self._held.startswith(openings):
            return self._head
        return None if self._could_become(openings) else self._content

    def _content(self) -> None:
        self._emit("content", len(self._held))

    def _content_or_call(self) -> "_State | None":
        return self._head if self._pass_until(self._call_opening, "content") else None

    def _head(self) -> "_State | None":
        """Everything from the end of one call's arguments to the start of the next one's."""
        before, found, after = self._held.partition(self._after_name)
        if self._id_marker:
            before = before.partition(self._id_marker)[0]
        if not (found and (name := _NAME_AT_END.search(before))):
            return None
        self._parts.append(Part("call", name[0]))
        self.num_calls += 1
        self._held = after
        return self._arguments

    def _arguments(self) -> "_State | None":
        if not self._depth:
            self._held = self._held.lstrip()
        for sign in _JSON_SIGNS.finditer(self._held):
            if sign[0] == "\\":  # what it escapes is yet to come
                self._emit("arguments", sign.start())
                return None
            if sign[0] == '"':
                self._in_string = not self._in_string
            elif sign[0] in "{}" and not self._in_string:
                self._depth += 1 if sign[0] == "{" else -1
                if not self._depth:
                    self._emit("arguments", sign.end())
                    return self._head
        self._emit("arguments", len(self._held))
        return None

    def _pass_until(self, marker: str, kind: Literal["reasoning", "content"]) -> bool:
        """Passes on what precedes the marker, but for the blanks next to it. True once the marker has been consumed."""
        before, found, after = self._held.partition(marker)
        if found:
            self._emit(kind, len(before.rstrip()))
            self._held = after
        elif self._is_last:
            self._emit(kind, len(before))
        else:
            begun = next((size for size in range(len(marker) - 1, 0, -1) if before.endswith(marker[:size])), 0)
            self._emit(kind, len(before[: len(before) - begun].rstrip()))
        return bool(found)

    def _could_become(self, texts: Sequence[str]) -> bool:
        return not self._is_last and any(text.startswith(self._held) for text in texts)

    def _emit(self, kind: Literal["reasoning", "content", "arguments"], length: int) -> None:
        text, self._held = _STAND_INS.sub("", self._held[:length]), self._held[length:]
        if text:
            self._parts.append(Part(kind, text))

    def _as_read(self, text: str) -> str:
        return self._markers.sub(lambda marker: self._stand_ins[self._format.special_markers[marker[0]]], text)


_State = Callable[[], "_State | None"]


def text_of(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)


def calls_in(parts: Iterable[Part]) -> list[ToolCall]:
    """Those that begin among the parts, each with a new id."""
    calls: list[list[str]] = []
    for kind, text in parts:
        if kind == "call":
            calls.append([text])
        elif kind == "arguments" and calls:
            calls[-1].append(text)
    return [ToolCall(id=new_call_id(), name=name, arguments="".join(pieces)) for name, *pieces in calls]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
