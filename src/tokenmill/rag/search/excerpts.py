"""Narrows a chunk to the part that speaks of the query."""

from tokenmill.rag.chunking import CountTokens, windows
from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.search.terms import terms_of
from tokenmill.rag.store.records import Chunk


def narrow(chunk: Chunk, keywords: KeywordSearch, count_tokens: CountTokens, max_tokens: int) -> Chunk:
    """Returns the run of sentences that fits and has most of the query's terms. The first wins a tie."""
    if count_tokens([chunk.text])[0] <= max_tokens:
        return chunk
    spans = windows(chunk.text, count_tokens, max_tokens)
    start, end = max(spans, key=lambda span: keywords.coverage(terms_of(chunk.text[span.start : span.end])))
    return chunk._replace(start=chunk.start + start, end=chunk.start + end, text=chunk.text[start:end])
