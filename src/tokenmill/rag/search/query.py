"""Defines what a search asks for and what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.results import Located
from tokenmill.rag.store.documents import Document, check_id, check_metadata
from tokenmill.text.unicode import require_unicode

Mode = Literal["hybrid", "keyword", "vector"]
MODES: tuple[Mode, ...] = get_args(Mode)

MAX_HITS = 1000
MAX_QUERY_CHARS = 100_000
MAX_DOCUMENT_IDS = 10_000
MAX_FILTER_KEYS = 32


@dataclass(frozen=True, kw_only=True)
class Query:
    text: str
    num_hits: int = 5  # This counts hits over all documents.
    mode: Mode = "hybrid"
    document_ids: Sequence[str] | None = None  # None searches the whole store, and an empty list none of it.
    # This maps a metadata key to its value, or to a list of accepted values.
    where: Mapping[str, Any] = field(default_factory=dict)
    passing: Sequence[Document] = ()  # These are searched along with the store's documents, and never stored.
    rerank: bool | None = None  # None reranks if there is a reranker.
    min_similarity: float | None = None  # This bounds the cosine of query and chunk, in every mode.
    hit_tokens: int | None = None  # A longer hit is narrowed to its best sentences.

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip() or len(self.text) > MAX_QUERY_CHARS:
            message = f"The query must be a string of 1 to {MAX_QUERY_CHARS:,} characters, and not blank."
            raise InvalidRequestError(message, param="query")
        require_unicode(self.text, "query")
        if not (isinstance(self.num_hits, int) and 1 <= self.num_hits <= MAX_HITS):
            raise _refusal("num_hits", f"a whole number from 1 to {MAX_HITS}", self.num_hits)
        if self.mode not in MODES:
            raise _refusal("mode", f"one of {', '.join(MODES)}", self.mode)
        if self.min_similarity is not None and not -1 <= self.min_similarity <= 1:
            raise _refusal("min_similarity", "a number from -1 to 1", self.min_similarity)
        if self.hit_tokens is not None and not (isinstance(self.hit_tokens, int) and self.hit_tokens >= 1):
            raise _refusal("chunk_size", "a whole number of at least 1", self.hit_tokens)
        _check_ids(self.document_ids or ())
        _check_filter(self.where)


@dataclass(frozen=True, kw_only=True)
class Hit(Located):
    document_id: str
    text: str  # This is the document's text[start:end].
    score: float  # The score lies between 0 and 1.
    chunk_index: int  # This counts from 0 within the document.
    start: int
    end: int
    metadata: Mapping[str, Any]
    # This lies between 0 and 1 and, unlike the score, compares across searches. Keywords alone do not give one.
    relevance: float | None = None


@dataclass(frozen=True)
class Found:
    hits: list[Hit]  # The best hit comes first.
    seconds: Mapping[str, float]  # This has the time of each stage. The stages do not overlap.


def _check_ids(document_ids: Sequence[str]) -> None:
    if isinstance(document_ids, str) or len(document_ids) > MAX_DOCUMENT_IDS:
        message = f"document_ids must be a list of at most {MAX_DOCUMENT_IDS:,} ids. For more, filter by metadata."
        raise InvalidRequestError(message, param="document_ids")
    for document_id in document_ids:
        check_id(document_id, "document_ids")


def _check_filter(where: Mapping[str, Any]) -> None:
    check_metadata(where, "filter")
    if len(where) > MAX_FILTER_KEYS:
        raise InvalidRequestError(f"A filter may have at most {MAX_FILTER_KEYS} keys.", param="filter")
    for key, accepted in where.items():
        values = accepted if isinstance(accepted, list | tuple) else [accepted]
        if any(isinstance(value, Mapping | list | tuple) for value in values):
            message = f"The filter on {key!r} must be a string, number, boolean or null, or a list of those."
            raise InvalidRequestError(message, param="filter")


def _refusal(param: str, expected: str, given: object) -> InvalidRequestError:
    return InvalidRequestError(f"{param} must be {expected}, not {given!r}.", param=param)
