"""Judges whether a hit bears on the query at all. The best hit of a search may still be about something else.

The constants were chosen on every other question of XQuAD in English: see benchmarks/search_recall.py.
"""

from collections.abc import Sequence

from tokenmill.rag.search.query import Hit
from tokenmill.rag.search.ranking import Scored

RELEVANT = 0.25  # Below this, a hit is no source.
CONVINCING = 0.32  # If even the best hit is below this, the answer comes with a warning.

_SHARE_OF_BEST = 0.6
_MEANING_ALONE = 0.65  # A paraphrase or a translation shares no word with its answer, so the cosine must suffice.


def relevance(scored: Scored, unrelated_cosine: float) -> float:
    assert scored.similar is not None
    meaning = max(0.0, scored.similar - unrelated_cosine) / max(1 - unrelated_cosine, 1e-6)
    by_both = max((meaning + scored.matched) / 2, _MEANING_ALONE * meaning)
    return max(by_both, (by_both + scored.exact_share) / 2)


def relevant(hits: Sequence[Hit]) -> list[Hit]:
    """Returns the hits of one search that are relevant, and not far less so than the best."""
    least = max(RELEVANT, _SHARE_OF_BEST * max((hit.relevance or 0 for hit in hits), default=0))
    return [hit for hit in hits if hit.relevance is None or hit.relevance >= least]
