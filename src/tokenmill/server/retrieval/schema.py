"""The bodies of the requests about documents."""

from typing import Annotated, Any

from pydantic import AliasChoices, ConfigDict, Field, model_validator

from tokenmill.rag.answering.question import DEFAULT_HITS
from tokenmill.rag.search.query import Mode
from tokenmill.server.schema import Body

# Each hit repeats its place, so these bound a search's reply.
MAX_PLACE_CHARS = 4096
MAX_PLACE_PAGES = 100

_PlaceName = Annotated[str, Field(max_length=MAX_PLACE_CHARS)]
_Ordinal = Annotated[int, Field(ge=1, lt=2**31)]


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


class PlaceBody(_Exact):
    """Gives the place of the text from the character `start` up to the next place."""

    start: int
    attachment: _PlaceName | None = None
    pages: Annotated[list[_Ordinal], Field(max_length=MAX_PLACE_PAGES, fail_fast=True)] = Field(default_factory=list)
    sheet: _PlaceName | None = None
    slide: _Ordinal | None = None
    heading: _PlaceName | None = None


class SourceBody(_Exact):
    path: str
    metadata: dict[str, Any] = Field(default_factory=dict)


class DocumentBody(_Exact):
    id: str | None = None
    text: str
    metadata: dict[str, Any] = Field(default_factory=dict)
    collection: str | None = None
    places: Annotated[list[PlaceBody], Field(fail_fast=True)] = Field(default_factory=list)
    source: SourceBody | None = None


class SearchOptions(_Exact):
    collection: str | None = None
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
    collection: str | None = None
    num_hits: int | None = None
    chunk_size: int | None = None
    min_similarity: float | None = None

    def options(self) -> SearchOptions:
        """A flat option wins over a nested one, as on /generate."""
        return self.retrieval.model_copy(update=self.model_dump(exclude={"retrieval"}, exclude_none=True))
