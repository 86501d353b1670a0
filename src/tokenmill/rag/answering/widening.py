"""Adds the sentences around a hit, for a `chunk_size` above that of the stored chunks."""

from collections.abc import Sequence
from dataclasses import replace

from tokenmill.rag.chunking import CountTokens, split
from tokenmill.rag.results import Passage

_STEP_TOKENS = 48  # A hit grows by a sentence or two at a time.
_CHARS_PER_TOKEN = 6  # This is more than prose has, so enough text is looked at.


def widen(hits: Sequence[Passage], text: str, max_tokens: int, count_tokens: CountTokens) -> list[Passage]:
    """Widens the hits in one document. The better ones grow first, and none grows into another."""
    grown = list(hits)
    for index, hit in enumerate(hits):
        if text[hit.start : hit.end] != hit.text:  # The document was replaced since the search.
            continue
        spare = max_tokens - count_tokens([hit.text])[0]
        reach = max(spare, 0) * _CHARS_PER_TOKEN
        others = grown[:index] + grown[index + 1 :]
        low = max(0, hit.start - reach, *(other.end for other in others if other.start < hit.start))
        high = min(len(text), hit.end + reach, *(other.start for other in others if other.start >= hit.start))
        start, end = hit.start, hit.end
        for span in reversed(split(text[low:start], count_tokens, _STEP_TOKENS)):
            if count_tokens([text[low + span.start : hit.start]])[0] > spare // 2:
                break
            start = low + span.start
        for span in split(text[end:high], count_tokens, _STEP_TOKENS):
            if count_tokens([text[start : hit.end + span.end]])[0] > max_tokens:
                break
            end = hit.end + span.end
        grown[index] = replace(hit, text=text[start:end], start=start, end=end)
    return grown
