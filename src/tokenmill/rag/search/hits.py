"""Turns ranked chunks into the hits that a caller sees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenmill.rag.chunking import Span
from tokenmill.rag.names import names_of
from tokenmill.rag.places import PlaceMark, place_of
from tokenmill.rag.results import place_fields
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.excerpts import best_part
from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.search.query import Hit, Query
from tokenmill.rag.search.ranking import Scored
from tokenmill.rag.search.relevance import relevance
from tokenmill.rag.store.records import CheckWanted


def hits_of(
    ranked: Sequence[Scored],
    query: Query,
    keywords: KeywordSearch,
    embedder: Callable[[], Embedder],
    metadata: Mapping[str, Mapping[str, Any]],
    places: Mapping[str, Sequence[PlaceMark]],
    check_wanted: CheckWanted,
) -> list[Hit]:
    """`metadata` and `places` are keyed by the document's id. The `embedder` is loaded only if it is needed."""
    names = names_of(each.chunk.document_id for each in ranked)
    hits = []
    for each in ranked:
        check_wanted()
        chunk, kept = each.chunk, Span(0, len(each.chunk.text))
        if query.hit_tokens is not None:
            kept = best_part(chunk.text, keywords.weights, embedder().count_tokens, query.hit_tokens)
        start, end = chunk.start + kept.start, chunk.start + kept.end
        hit = Hit(
            document_id=chunk.document_id,
            name=names[chunk.document_id],
            text=chunk.text[kept.start : kept.end],
            score=each.score,
            chunk_index=chunk.position,
            start=start,
            end=end,
            metadata=metadata[chunk.document_id],
            relevance=None if each.similar is None else relevance(each, embedder().unrelated_cosine, keywords),
            **place_fields(place_of(places.get(chunk.document_id, ()), start, end)),
        )
        hits.append(hit)
    return hits
