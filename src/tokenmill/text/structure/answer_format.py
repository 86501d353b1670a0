"""What one answer may hold: reasoning, then free text, constrained output or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenmill.text.structure.call_formats import GENERIC, CallFormat
from tokenmill.text.structure.output_constraints import OutputConstraint
from tokenmill.text.structure.tools import Toolset
from tokenmill.text.tokenizer import Tokenizer

_THOUGHT_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_PROMPT_TAIL_TOKENS = 16  # enough for a tag that is spelt letter by letter


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str
    is_open: bool  # the prompt ends with the opening; otherwise the model may write it


@dataclass(frozen=True)
class AnswerFormat:
    tokenizer: Tokenizer
    output_constraint: OutputConstraint | None = None
    tools: Toolset | None = None
    style: CallFormat = GENERIC
    thought: Thought | None = None
    opens_with_word_mark: bool = False  # the first token has a space that is no part of the text

    @property
    def is_constrained(self) -> bool:
        return bool(self.output_constraint or self.tools)

    @property
    def sole_pattern(self) -> str | None:
        """The regular expression that is the whole grammar, if there is one."""
        has_more = self.tools or self.thought or self.opens_with_word_mark
        return self.output_constraint.pattern if self.output_constraint and not has_more else None

    @property
    def call_openings(self) -> list[str]:
        """Beside an output constraint, not those that an answer in JSON could begin with too."""
        return [opening for opening in self.style.openings if not (self.output_constraint and opening.startswith("{"))]

    @cached_property
    def special_markers(self) -> dict[str, int]:
        """The markers that are special tokens in this vocabulary. They add nothing to the text."""
        markers = [*self.style.markers] if self.tools else []
        if self.thought:
            markers += [self.thought.opening, self.thought.closing]
        return {each: self.tokenizer.special_tokens[each] for each in markers if each in self.tokenizer.special_tokens}


def thought_after(prompt_ids: Sequence[int], tokenizer: Tokenizer, template: str) -> Thought | None:
    """None if the template knows no reasoning, or has just closed it, as it does when that is turned off."""
    for opening, closing in _THOUGHT_TAGS:
        if closing in template:
            tail = tokenizer.decode(prompt_ids[-_PROMPT_TAIL_TOKENS:], keep_special=True).rstrip()
            return None if tail.endswith(closing) else Thought(opening, closing, is_open=tail.endswith(opening))
    return None


def thought_within(begun: str, template: str) -> Thought | None:
    """For an answer that goes on from the text `begun`: it is reasoning only if that text has left some open."""
    for opening, closing in _THOUGHT_TAGS:
        if closing in template and begun.rfind(opening) > begun.rfind(closing):
            return Thought(opening, closing, is_open=True)
    return None
