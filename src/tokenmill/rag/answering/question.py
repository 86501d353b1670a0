"""What is asked of the documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.search.query import MAX_QUERY_CHARS, Mode, Query
from tokenmill.rag.store.documents import Document

DEFAULT_HITS = 5
DEFAULT_CHUNK_SIZE = 256
DEFAULT_ANSWER_TOKENS = 512
MAX_RAW_TEXTS = 1000

Message = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Question:
    messages: Sequence[Message]  # The user's last message in this conversation is the question.
    task: Literal["generate", "summarize"] = "generate"
    document_ids: Sequence[str] | None = None  # None means the whole store, and an empty list none of it.
    where: Mapping[str, Any] = field(default_factory=dict)
    raw_texts: Sequence[str] = ()  # These sources never enter the store.
    num_hits: int = DEFAULT_HITS
    # Each hit has this many tokens, and so has each part of a text that is summarised in parts.
    chunk_size: int | None = None
    mode: Mode = "hybrid"
    rerank: bool | None = None
    min_similarity: float | None = None  # If it is given, it alone decides which hits are relevant.
    search_text: str | None = None  # If it is given, the search looks for this instead of the question.
    skip_search: bool = False  # This puts the documents into the prompt whole, if they fit.
    instructions: str | None = None  # These replace our own instructions to the model.

    def __post_init__(self) -> None:
        if not self.asked or not self.asked[-1].strip():
            raise InvalidRequestError("There is no question. Send one that is not blank.", param="content")
        if len(self.raw_texts) > MAX_RAW_TEXTS:
            raise InvalidRequestError(f"A request may bring at most {MAX_RAW_TEXTS} texts.", param="sources")
        if not all(isinstance(text, str) and text.strip() for text in self.raw_texts):
            raise InvalidRequestError("A source's text is blank. Leave that source out.", param="sources")
        self.query(self.asked[-1])  # This checks the search options, whether or not there will be a search.

    @property
    def asked(self) -> list[str]:
        """Gives the user's messages so far."""
        return [message.get("content") or "" for message in self.messages if message["role"] == "user"]

    def query(self, text: str, passing: Sequence[Document] = ()) -> Query:
        return Query(
            text=text.strip()[-MAX_QUERY_CHARS:],
            num_hits=self.num_hits,
            mode=self.mode,
            document_ids=self.document_ids,
            where=self.where,
            passing=passing,
            rerank=self.rerank,
            min_similarity=self.min_similarity,
            hit_tokens=self.chunk_size,
        )
