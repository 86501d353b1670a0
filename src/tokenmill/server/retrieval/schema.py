"""The bodies of the requests about documents."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from tokenmill.rag.answering.question import DEFAULT_HITS, MAX_RAW_TEXTS
from tokenmill.rag.search.query import MAX_DOCUMENT_IDS, Mode
from tokenmill.server.openai.schema import MAX_MESSAGES, Body


class _Exact(Body):
    """A misspelt filter would search more than was meant, and misspelt metadata would be lost."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: object) -> object:
        """A null means a field left out, in a nested object too."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class DocumentBody(_Exact):
    id: str | None = None
    text: str
    metadata: dict[str, Any] = Field(default_factory=dict)


class SearchOptions(_Exact):
    num_hits: int = DEFAULT_HITS
    chunk_size: int | None = None
    mode: Mode = "hybrid"
    document_ids: Annotated[list[str], Field(fail_fast=True)] | None = None
    where: dict[str, Any] = Field(default_factory=dict, validation_alias=AliasChoices("filter", "metadata"))
    rerank: bool | None = None
    min_similarity: float | None = None


class SearchBody(SearchOptions):
    query: str


class ChatExtras(Body):
    """What a chat request to NAME+documents may add to OpenAI's fields."""

    retrieval: SearchOptions = SearchOptions()
    num_hits: int | None = None
    chunk_size: int | None = None

    def options(self) -> SearchOptions:
        """A flat option wins over a nested one, as on /generate."""
        return self.retrieval.model_copy(update=self.model_dump(exclude={"retrieval"}, exclude_none=True))


class _Lenient(Body):
    """Layar has more fields than mean something here. They are kept, to be named in the reply's warnings."""

    model_config = ConfigDict(extra="allow")


class Source(_Lenient):
    document_id: str | None = Field(None, alias="documentId")
    raw_text: str | None = Field(None, alias="rawText")
    saved_list_id: str | None = Field(None, alias="savedListId")
    provider: str | None = None


class Turn(Body):
    type: Literal["user", "system", "assistant"]  # Layar's "system" is the model's earlier answer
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
    content: str = ""  # a summary needs none
    task: Literal["generate", "summarize"] = "generate"
    model: str | None = None
    stream: bool = False
    sources: Annotated[
        list[Source], Field(max_length=MAX_DOCUMENT_IDS + MAX_RAW_TEXTS, fail_fast=True), BeforeValidator(_listed)
    ] = Field(default_factory=list)
    document_ids: Annotated[list[str], Field(fail_fast=True)] | None = None  # as /v1/search names its sources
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
