"""Judges whether a hit bears on the query at all. The best hit of a search may still be about something else.

The constants were chosen on every other question of XQuAD: see benchmarks/search_recall.py.
"""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np

from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.search.query import Hit
from tokenmill.rag.search.ranking import Scored
from tokenmill.rag.search.terms import identifiers, missing_identifiers, terms_of

RELEVANT = 0.24  # Below this, a hit is no source.
CONVINCING = 0.32  # If even the best hit is below this, the answer comes with a warning.

_SHARE_OF_BEST = 0.6
_COMMON_SHAPES = {"0", "0.0", "0-0", "a.a", "a_a"}  # Two identifiers of such a shape need not be of one kind.
# A paraphrase or a translation shares no word with its answer, so the cosine must be able to suffice. It counts for
# less among many chunks, where one comes close by chance.
_CHUNKS, _MEANING_ALONE = np.log([16, 256]), (1.0, 0.7)
# In a script without spaces the terms are characters, of which a long passage has many by chance.
_CHANCE_OF_CHARACTERS = 0.05


def relevance(scored: Scored, unrelated_cosine: float, keywords: KeywordSearch) -> float:
    assert scored.similar is not None
    meaning = max(0.0, scored.similar - unrelated_cosine) / max(1 - unrelated_cosine, 1e-6)
    alone = meaning * float(np.interp(np.log(keywords.num_chunks), _CHUNKS, _MEANING_ALONE))
    by_both = max((meaning + scored.matched) / 2, alone)
    if keywords.matches_characters:
        by_both = max(0.0, by_both - _CHANCE_OF_CHARACTERS)
    return max(by_both, (by_both + scored.exact_share) / 2)


def relevant(hits: Sequence[Hit], query: str) -> list[Hit]:
    """Returns the hits of one search that are relevant, and not far less so than the best.

    The first hit stays if any does, since ranking knows more, such as a reranker's opinion.
    """
    best = max((hit.relevance or 0 for hit in hits), default=0)
    least = max(RELEVANT, _SHARE_OF_BEST * best)
    kept = [hit.relevance is None or hit.relevance >= least for hit in hits]
    return _without_look_alikes([hits[0], *compress(hits[1:], kept[1:])], query) if any(kept) else []


def _without_look_alikes(hits: list[Hit], query: str) -> list[Hit]:
    """Once the passage on XK-4471-B is found, one on XK-4471-C can only mislead. One that names no such code stays."""
    asked = identifiers(query)
    shapes = {_shape(spelling) for spelling in asked.values()} - _COMMON_SHAPES
    if not shapes or missing_identifiers(query, [hits[0].text]):
        return hits
    return [
        hit
        for hit in hits
        if not asked.keys().isdisjoint(terms_of(hit.text))
        or shapes.isdisjoint(map(_shape, identifiers(hit.text).values()))
    ]


def _shape(identifier: str) -> str:
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", identifier))
