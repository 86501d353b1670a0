"""What one answer may hold: reasoning, then free text, constrained output or tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tokenmill.text.structure import harmony
from tokenmill.text.structure.call_formats import GENERIC, HARMONY, CallFormat, call_format_of
from tokenmill.text.structure.output_constraints import OutputConstraint
from tokenmill.text.structure.reasoning import HARMONY_REASONING, Reasoning, reasoning_after, reasoning_within
from tokenmill.text.structure.tools import Toolset
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class AnswerFormat:
    tokenizer: Tokenizer
    output_constraint: OutputConstraint | None = None
    tools: Toolset | None = None
    call_format: CallFormat = GENERIC
    reasoning: Reasoning | None = None
    reasoning_budget: int | None = None  # After this many tokens of reasoning, the model is made to close it.
    opens_with_word_mark: bool = False  # If so, the first token has a space that is no part of the text.

    @classmethod
    def plain(cls, tokenizer: Tokenizer, template: str) -> "AnswerFormat":
        """Leaves any reasoning in the text, except in Harmony, where nothing would show where the answer begins."""
        return cls(tokenizer, reasoning=HARMONY_REASONING if call_format_of(template) is HARMONY else None)

    @classmethod
    def after_prompt(
        cls,
        prompt_ids: Sequence[int],
        tokenizer: Tokenizer,
        template: str,
        *,
        output_constraint: OutputConstraint | None,
        tools: Toolset | None,
        reasoning_budget: int | None,
        begun: str | None,
    ) -> "AnswerFormat":
        """Gives the format of a chat's next answer. `begun` is the text that the answer goes on from, if any."""
        call_format = call_format_of(template)
        if call_format is not HARMONY:
            reasoning = reasoning_within(begun, template) if begun else reasoning_after(prompt_ids, tokenizer, template)
        elif begun is None:
            reasoning = HARMONY_REASONING
        else:  # The prompt ends inside the final message, which no call can follow.
            reasoning, tools = None, None
        return cls(tokenizer, output_constraint, tools, call_format, reasoning, reasoning_budget)

    @property
    def is_constrained(self) -> bool:
        return bool(self.output_constraint or self.tools or self.limits_reasoning)

    @property
    def limits_reasoning(self) -> bool:
        return self.reasoning_budget is not None and self.reasoning is not None and self.reasoning.state != "closed"

    @property
    def has_channels(self) -> bool:
        """Tells whether the answer is a series of Harmony messages."""
        return self.reasoning == HARMONY_REASONING

    @property
    def sole_pattern(self) -> str | None:
        """Gives the regular expression that is the whole grammar, if there is one."""
        has_more = self.tools or self.reasoning or self.opens_with_word_mark
        return self.output_constraint.pattern if self.output_constraint and not has_more else None

    @property
    def call_openings(self) -> list[str]:
        """Lists the texts that begin a call. Beside an output constraint, it omits those that could begin JSON too."""
        openings = self.call_format.openings
        return [opening for opening in openings if not (self.output_constraint and opening.startswith("{"))]

    @property
    def call_in_reasoning(self) -> str | None:
        """Gives the text that begins a call and ends the reasoning at once, in a format that allows it."""
        return self.call_format.openings[0] if self.tools and self.call_format.ends_reasoning else None

    def example_calls(self) -> list[list[int]]:
        """Gives the tokens of a call to each tool, with empty arguments, for drafts to be looked up in."""
        examples = []
        for name, tool in self.tools.callable.items() if self.tools else ():
            properties = tool.parameters.get("properties")
            arguments = dict.fromkeys(properties if isinstance(properties, dict) else (), "")
            examples.append(self.tokenizer.encode(self.call_format.write([(name, arguments)]), add_special=False))
        return examples

    @cached_property
    def special_markers(self) -> dict[str, int]:
        """Finds the parts of the format that are special tokens in this vocabulary. They add nothing to the text."""
        texts = self.call_format.texts if self.tools and self.call_format is not GENERIC else []
        if self.reasoning:
            texts += harmony.TEXTS if self.has_channels else (self.reasoning.opening, self.reasoning.closing)
        markers = (marker for text in texts for marker in self.tokenizer.special_pattern.findall(text))
        return {marker: self.tokenizer.special_tokens[marker] for marker in markers}
