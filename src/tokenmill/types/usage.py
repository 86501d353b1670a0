"""What a request, or many together, used of a model."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Tokens are counted as in a reply's `usage`: a prompt once, however many choices it has."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # These are among the prompt tokens.
    output_tokens: int = 0
    engine_s: float = 0.0  # Each step's time is shared among its requests by their tokens in it.

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(mine + theirs for mine, theirs in zip(self, other, strict=True))
