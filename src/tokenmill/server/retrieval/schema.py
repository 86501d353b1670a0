"""The bodies of the requests about documents."""

from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from tokenmill.rag.answering.question import DEFAULT_HITS
from tokenmill.rag.search.query import Mode
from tokenmill.server.schema import Body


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
    """These are the fields that a chat request to NAME+documents may add to OpenAI's."""

    retrieval: SearchOptions = SearchOptions()
    num_hits: int | None = None
    chunk_size: int | None = None

    def options(self) -> SearchOptions:
        """A flat option wins over a nested one, as on /generate."""
        return self.retrieval.model_copy(update=self.model_dump(exclude={"retrieval"}, exclude_none=True))
