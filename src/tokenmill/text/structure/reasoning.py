"""How a model marks its reasoning, and whether an answer begins inside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tokenmill.text.structure import harmony
from tokenmill.text.tokenizer import Tokenizer

_TAGS = (("<|channel>thought", "<channel|>"), ("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_PROMPT_TAIL_TOKENS = 24  # This is enough for a tag that is spelt letter by letter.


@dataclass(frozen=True)
class Reasoning:
    """The `state` says whether the prompt ends before the reasoning, inside it, or just after its closing."""

    opening: str
    closing: str
    state: Literal["possible", "open", "closed"] = "possible"
    before_opening: str = ""  # The model may write this first, as GLM-4.5 does with a line break.
    before_closing: str = ""  # The template writes this between the reasoning and its closing.

    @property
    def openings(self) -> tuple[str, ...]:
        return (self.opening, self.before_opening + self.opening) if self.before_opening else (self.opening,)


HARMONY_REASONING = Reasoning(harmony.ANALYSIS, harmony.END)


def knows_reasoning(template: str) -> bool:
    return harmony.ANALYSIS in template or any(closing in template for _, closing in _TAGS)


def reasoning_after(prompt_ids: Sequence[int], tokenizer: Tokenizer, template: str) -> Reasoning | None:
    """Gives None if the answer begins at once: the template knows no reasoning, or has closed it and begun a line."""
    for opening, closing in _TAGS:
        if closing in template:
            tail = tokenizer.decode(prompt_ids[-_PROMPT_TAIL_TOKENS:], keep_special=True)
            if tail.rstrip().endswith(closing):
                return Reasoning(opening, closing, "closed") if tail.endswith(closing) else None
            return Reasoning(
                opening,
                closing,
                "open" if tail.rstrip().endswith(opening) else "possible",
                before_opening="\n" if _follows_line_break(opening, template) and not tail.endswith("\n") else "",
                before_closing="\n" if _follows_line_break(closing, template) else "",
            )
    return None


def reasoning_within(begun: str, template: str) -> Reasoning | None:
    """An answer that goes on from the text `begun` is reasoning only if that text has left some open."""
    for opening, closing in _TAGS:
        if closing in template and begun.rfind(opening) > begun.rfind(closing):
            return Reasoning(opening, closing, "open")
    return None


def _follows_line_break(tag: str, template: str) -> bool:
    return f"\n{tag}" in template or f"\\n{tag}" in template
