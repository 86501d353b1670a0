"""Merges the candidates of the keyword search and the vector search into one ranking."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.rag.search.encoders import Reranker, cosines
from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.search.query import Mode, Query
from tokenmill.rag.store.records import CheckWanted, Chunk, ChunkIds
from tokenmill.rag.store.tables import Tables
from tokenmill.types.caller import ANYONE, Caller

# Each search gives this many candidates beyond the hits wanted, since the other search may lift them.
_SPARE_CANDIDATES = 32
_LEAST_RERANKED = 8
_KEYWORD_SHARE = 0.6
# A reranker errs in other places than the search before it, so both are heard: the search's score, times this, is added
# to the logit.
_SEARCH_LOGITS = 5


class Scored(NamedTuple):
    chunk: Chunk
    score: float
    matched: float  # This is the keyword score, in every mode.
    similar: float | None  # This is the cosine, unless the query was not embedded.
    exact_share: float  # The chunk has this fraction of the identifiers in the query.


def rank(
    query: Query, vector: bytes | None, keywords: KeywordSearch, tables: Tables, passing: Sequence[Chunk]
) -> list[Scored]:
    """Returns the chunks with the best first, and more of them than the query wants, for a reranker to choose from."""
    chunks = [*tables.chunks(_candidates(query, vector, keywords, tables)), *passing]
    matched = keywords.scores(chunks)
    similar = np.zeros(len(chunks)) if vector is None else cosines([chunk.vector for chunk in chunks], vector)
    is_hit = matched > 0 if query.mode == "keyword" else np.ones(len(chunks), bool)
    if query.min_similarity is not None:
        is_hit &= similar >= query.min_similarity
    hits = np.flatnonzero(is_hit).tolist()
    exact = np.zeros(len(chunks)) if query.mode == "vector" else keywords.exact_shares(chunks) * is_hit
    scores = _exact_first(_fuse(query.mode, matched, similar), exact)
    # Ties go by document and position, so that every store gives the same order.
    order = sorted(hits, key=lambda i: (-scores[i], chunks[i].document_id, chunks[i].position))
    cosine = [None] * len(chunks) if vector is None else similar.tolist()
    return [Scored(chunks[i], max(0.0, float(scores[i])), float(matched[i]), cosine[i], float(exact[i])) for i in order]


def shortlist_length(query: Query, is_reranked: bool) -> int:
    return max(_LEAST_RERANKED, query.num_hits * 3 // 2) if is_reranked else query.num_hits


def rerank(
    query: Query, ranked: Sequence[Scored], reranker: Reranker, check_wanted: CheckWanted, caller: Caller = ANYONE
) -> list[Scored]:
    logits = np.array(reranker.logits(query.text, [each.chunk.text for each in ranked], check_wanted, caller))
    logits += _SEARCH_LOGITS * (np.array([each.score for each in ranked]) - 0.5)
    scores = np.exp(-np.logaddexp(0, -logits))  # This is the sigmoid, in a form that cannot overflow.
    exact = np.array([each.exact_share for each in ranked])
    scores = _exact_first(scores, exact)
    return [ranked[i]._replace(score=float(scores[i])) for i in np.lexsort((-logits, -exact))]


def _candidates(query: Query, vector: bytes | None, keywords: KeywordSearch, tables: Tables) -> list[int]:
    count = query.num_hits + _SPARE_CANDIDATES
    scope: ChunkIds | None = None
    if query.document_ids is not None or query.where:
        scope = tables.scope(query.document_ids, query.where)
        if len(scope) <= count:
            return list(scope.tolist())
    if vector is None or query.mode == "keyword" or not tables.totals().chunks:
        return [] if query.mode == "vector" else sorted(keywords.candidates(scope, count))
    if query.mode == "vector":
        return sorted(tables.nearest(vector, scope, count))
    # The two searches overlap, since both release the GIL for most of their time.
    with ThreadPoolExecutor(1) as beside:
        nearest = beside.submit(tables.nearest, vector, scope, count)
        return sorted({*keywords.candidates(scope, count), *nearest.result()})


def _fuse(mode: Mode, matched: NDArray[np.float64], similar: NDArray[np.float64]) -> NDArray[np.float64]:
    """Mixes the two scores, after dividing the keyword scores by the square root of the best of them.

    That scales them halfway. Without scaling, a long question would drown the one name that matters. With full scaling,
    a chance match of one word would outrank a paraphrase.
    """
    if mode != "hybrid":
        return matched if mode == "keyword" else similar
    scaled = matched / (np.sqrt(matched.max(initial=0)) or 1)
    fused: NDArray[np.float64] = _KEYWORD_SHARE * scaled + (1 - _KEYWORD_SHARE) * similar
    return fused


def _exact_first(scores: NDArray[np.float64], exact_shares: NDArray[np.float64]) -> NDArray[np.float64]:
    """Gives the chunks with more of the query's identifiers a higher band of the scores from 0 to 1.

    To an embedder or a reranker, 10.0.2.1 and 10.0.1.2 mean much the same, so no mixture of scores could ensure this.
    """
    shares, bands = np.unique(exact_shares, return_inverse=True)
    return (bands + scores.clip(0, 1)) / len(shares) if len(shares) > 1 else scores
