"""What a request, or many together, used of a model, and how to ask for that."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

# Usage can be told apart by these, and each has this name in a row.
COLUMNS = {"day": "day", "key": "key_name", "model": "model_name"}


class Usage(NamedTuple):
    """Tokens are counted as in a reply's `usage`: a prompt once, however many choices it has."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # These are among the prompt tokens.
    output_tokens: int = 0
    engine_s: float = 0.0  # Each step's time is shared among its requests by their tokens in it.

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(mine + theirs for mine, theirs in zip(self, other, strict=True))


@dataclass(frozen=True)
class UsageQuery:
    key_name: str | None = None  # None means all, here and for the model.
    model_name: str | None = None
    since: date = date.min  # Both days are included.
    until: date = date.max
    by: Sequence[str] = tuple(COLUMNS)  # Rows that differ in nothing of these are added up.

    @property
    def columns(self) -> list[str]:
        return [column for name, column in COLUMNS.items() if name in self.by]
