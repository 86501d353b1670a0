"""Makes a model close its reasoning once that has used up its budget of tokens.

A grammar cannot do this: llguidance can count tokens, but then it cannot take back a rejected draft.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.text.controls import any_of
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.types.request import Constraint

_SPECIAL = b"\xff"  # No text holds this byte, so with it in front a special token differs from its spelling.


class _Progress(NamedTuple):
    phase: Literal["before", "inside", "after"]
    tail: bytes = b""  # This is as much of the latest text as a marker could span.
    num_tokens: int = 0  # These are tokens of reasoning, without the opening.
    num_forced: int = 0


class ReasoningBudget:
    """Holds what the sequences of one request share. `around` gives each its own constraint."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        reasoning, self._tokenizer = answer_format.reasoning, answer_format.tokenizer
        assert reasoning is not None
        assert answer_format.reasoning_budget is not None
        self._max_tokens = answer_format.reasoning_budget
        self._special = {token: _SPECIAL + name.encode() for name, token in answer_format.special_markers.items()}
        markers = any_of(answer_format.special_markers)

        def as_bytes(text: str) -> bytes:
            return b"".join(_SPECIAL * (index % 2) + part.encode() for index, part in enumerate(markers.split(text)))

        self._openings = tuple(map(as_bytes, reasoning.openings))
        self._endings = [as_bytes(text) for text in (reasoning.closing, answer_format.call_in_reasoning) if text]
        self._closing_ids = self._tokenizer.encode(reasoning.before_closing + reasoning.closing, add_special=False)
        self._start = _Progress("inside" if reasoning.state == "open" else "before")

    def around(self, grammar: Constraint) -> Constraint:
        return _BudgetedConstraint(self, grammar, self._start)

    def due_token(self, progress: _Progress) -> int | None:
        """Gives the token of the closing that has to come next, if the budget is spent."""
        is_spent = progress.phase == "inside" and progress.num_tokens >= self._max_tokens
        is_due = is_spent and progress.num_forced < len(self._closing_ids)
        return self._closing_ids[progress.num_forced] if is_due else None

    def after(self, progress: _Progress, token: int) -> _Progress:
        if progress.phase == "after":
            return progress
        text = progress.tail + (self._special.get(token) or self._tokenizer.pieces[token])
        if any(ending in text for ending in self._endings):
            return _Progress("after")
        if progress.phase == "inside":
            num_forced = progress.num_forced + (token == self.due_token(progress))
            return _Progress("inside", text[-max(map(len, self._endings)) :], progress.num_tokens + 1, num_forced)
        if text.startswith(self._openings):
            return _Progress("inside", text)
        return _Progress("before" if any(opening.startswith(text) for opening in self._openings) else "after", text)


class _BudgetedConstraint:
    def __init__(self, budget: ReasoningBudget, grammar: Constraint, start: _Progress) -> None:
        self._budget, self._grammar = budget, grammar
        self._history = [start]

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        self._grammar.fill_mask(mask)
        token = self._budget.due_token(self._history[-1])
        # The grammar bars the closing in the middle of a character, which the model then finishes first.
        if token is not None and mask.item(token // 32) >> token % 32 & 1:
            mask.fill(0)
            mask[token // 32] = 1 << token % 32

    def advance(self, token: int) -> None:
        self._grammar.advance(token)
        self._history.append(self._budget.after(self._history[-1], token))

    def rollback(self, count: int) -> None:
        self._grammar.rollback(count)
        del self._history[len(self._history) - count :]
