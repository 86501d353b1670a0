"""Narrows a text to the part that speaks of the query."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from tokenmill.rag.chunking import CountTokens, Span, best_window, paragraphs
from tokenmill.rag.search.terms import query_terms, terms_of

EXCERPT_CHARS = 240
_HEADING_CHARS = 24
_CHARS_PER_TOKEN = 8  # A text with more is unlikely to fit, so it is cut without being counted first.
_SEARCHED_CHARS = 1 << 15  # An excerpt of a longer text comes from its start.


def best_part(text: str, weights: Mapping[str, float], count_tokens: CountTokens, max_tokens: int) -> Span:
    """Returns the run of sentences that fits and has the greatest weight of different terms."""

    def rate(pieces: Sequence[str]) -> Callable[[int, int], float]:
        found = [weights.keys() & terms_of(piece) for piece in pieces]
        return lambda first, stop: _weight(weights, set().union(*found[first:stop]))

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
    first, stop = _best_paragraphs(text, weights)
    start, end = best_part(text[first:stop], weights, lambda texts: [len(each) + 3 for each in texts], EXCERPT_CHARS)
    start, end = first + start, first + end
    shown = " · ".join(" ".join(text[start:end][slice(*each)].split()) for each in paragraphs(text[start:end]))
    return "… " * (start > 0) + shown + " …" * (end < len(text))


def _best_paragraphs(text: str, weights: Mapping[str, float]) -> Span:
    """Leaves out the rows around the one that matches. A heading says too little alone, and keeps what follows it."""
    spans = paragraphs(text)
    rates = [_weight(weights, weights.keys() & terms_of(text[start:end])) for start, end in spans]
    best = max(zip(rates, spans, strict=True), key=lambda pair: (pair[0], pair[1].end - pair[1].start))[1]
    if not any(rates):
        return Span(0, len(text))
    return best if best.end - best.start >= _HEADING_CHARS else Span(best.start, len(text))


def _weight(weights: Mapping[str, float], terms: Iterable[str]) -> float:
    return math.fsum(weights[term] for term in terms)
