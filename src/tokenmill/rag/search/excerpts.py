"""Narrows a text to the part that speaks of the query."""

import math
from collections.abc import Callable, Mapping, Sequence

from tokenmill.rag.chunking import CountTokens, Span, best_window
from tokenmill.rag.search.terms import query_terms, terms_of

EXCERPT_CHARS = 240
_CHARS_PER_TOKEN = 8  # A text with more is unlikely to fit, so it is cut without being counted first.
_SEARCHED_CHARS = 1 << 15  # An excerpt of a longer text comes from its start.


def best_part(text: str, weights: Mapping[str, float], count_tokens: CountTokens, max_tokens: int) -> Span:
    """Returns the run of sentences that fits and has the greatest weight of different terms."""

    def rate(pieces: Sequence[str]) -> Callable[[int, int], float]:
        found = [weights.keys() & terms_of(piece) for piece in pieces]
        return lambda first, stop: math.fsum(weights[term] for term in set().union(*found[first:stop]))

    if len(text) <= max_tokens * _CHARS_PER_TOKEN and count_tokens([text])[0] <= max_tokens:
        return Span(0, len(text))
    return best_window(text, count_tokens, max_tokens, rate)


def excerpt(text: str, question: str) -> str:
    """Returns a line or two of a passage for a person to read, with an ellipsis where something is left out."""
    text = text.strip()[: _SEARCHED_CHARS if question else 2 * EXCERPT_CHARS].strip()
    if not text:
        return ""
    # Long words tend to be the rare ones, which saves asking the store.
    weights = {term: float(len(term)) for term in query_terms(question[-_SEARCHED_CHARS:])}
    start, end = best_part(text, weights, lambda texts: [len(each) + 1 for each in texts], EXCERPT_CHARS)
    return " ".join(["…"] * (start > 0) + text[start:end].split() + ["…"] * (end < len(text)))
