"""The body of a request to `/generate`, apart from its sampling fields."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from tokenmill.rag.answering.question import MAX_RAW_TEXTS
from tokenmill.rag.search.query import MAX_DOCUMENT_IDS, Mode
from tokenmill.server.schema import MAX_MESSAGES, Body, ModelName


class _Lenient(Body):
    """Layar has more fields than mean something here. They are kept, to be named in the reply's warnings."""

    model_config = ConfigDict(extra="allow")


class Source(_Lenient):
    document_id: str | None = Field(None, alias="documentId")
    raw_text: str | None = Field(None, alias="rawText")
    saved_list_id: str | None = Field(None, alias="savedListId")
    provider: str | None = None


class Turn(Body):
    type: Literal["user", "system", "assistant"]  # Layar's "system" is the model's earlier answer.
    content: str


class DocumentRetriever(_Lenient):
    num_hits: int | None = None
    reranker: bool | None = None
    relevance_threshold: float | None = None
    lookup_filter: dict[str, Any] | None = None


class Retriever(_Lenient):
    document: DocumentRetriever | None = None


class Chunking(_Lenient):
    chunk_size: int | None = None


class Prompts(_Lenient):
    system: str | None = None
    summarization: str | None = None


def _listed(sources: object) -> object:
    """Older versions of Layar take a single source."""
    return [sources] if isinstance(sources, dict) else sources


class GenerateBody(_Lenient):
    content: str = ""  # A request for a summary may leave it out.
    task: Literal["generate", "summarize"] = "generate"
    model: ModelName = None
    stream: bool = False
    collection: str | None = None
    sources: Annotated[
        list[Source], Field(max_length=MAX_DOCUMENT_IDS + MAX_RAW_TEXTS, fail_fast=True), BeforeValidator(_listed)
    ] = Field(default_factory=list)
    document_ids: Annotated[list[str], Field(fail_fast=True)] | None = None  # It names sources as /v1/search does.
    history: list[Turn] = Field(default_factory=list, alias="messageHistory", max_length=MAX_MESSAGES, fail_fast=True)
    num_hits: int | None = None
    chunk_size: int | None = None
    mode: Mode = "hybrid"
    filter: dict[str, Any] | None = None
    rerank: bool | None = Field(None, validation_alias=AliasChoices("rerank", "reranker"))
    min_similarity: float | None = Field(None, validation_alias=AliasChoices("min_similarity", "relevance_threshold"))
    rag_query: str | None = None
    rag_skip_enabled: bool = False
    retriever: Retriever = Retriever()
    conversation: Chunking = Chunking()
    summarize: Chunking = Chunking()
    prompts: Prompts = Prompts()
