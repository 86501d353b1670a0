"""The replies about documents, and the blocking work of the routes that read and search them."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from typing_extensions import TypedDict

from tokenmill.rag.library import Library
from tokenmill.rag.search.query import Hit, Query
from tokenmill.rag.store.documents import DocumentInfo
from tokenmill.rag.store.records import CheckWanted
from tokenmill.server.body import parse_object
from tokenmill.server.retrieval.schema import SearchBody

ChooseLibrary = Callable[[str | None], Library]  # It takes the collection that the body names, and checks the key.


class ListedDocument(TypedDict):
    id: str
    object: Literal["document"]
    collection: str
    metadata: Mapping[str, Any]
    characters: int
    chunks: int
    sha256: str
    updated_unix: float
    source_path: str | None  # This is the file that `ingest` read it from.


class WholeDocument(ListedDocument):
    text: str


class DocumentPage(TypedDict):
    object: Literal["list"]
    data: list[ListedDocument]
    has_more: bool
    total: int
    total_chunks: int


class SearchReply(TypedDict):
    hits: list[Hit]
    seconds: Mapping[str, float]


def get(library: Library, document_id: str) -> WholeDocument:
    info, text = library.read(document_id)
    return {**described(info, library), "text": text}


def list_page(library: Library, after: str, limit: int, folder: str | None) -> DocumentPage:
    page, totals = library.list(after, limit, folder), library.totals()
    return {
        "object": "list",
        "data": [described(info, library) for info in page],
        "has_more": bool(page and library.list(page[-1].id, 1, folder)),
        "total": totals.documents,
        "total_chunks": totals.chunks,
    }


def search(choose: ChooseLibrary, body: bytes, check_wanted: CheckWanted) -> SearchReply:
    given = SearchBody.parse(parse_object(body))
    library = choose(given.collection)
    options = given.model_dump(exclude={"collection", "query", "chunk_size"})
    found = library.search(Query(text=given.query, hit_tokens=given.chunk_size, **options), check_wanted)
    return {"hits": found.hits, "seconds": found.seconds}


def described(info: DocumentInfo, library: Library) -> ListedDocument:
    return {
        "id": info.id,
        "object": "document",
        "collection": library.collection,
        "metadata": info.metadata,
        "characters": info.characters,
        "chunks": info.chunks,
        "sha256": info.sha256,
        "updated_unix": info.updated_unix,
        "source_path": info.source.path if info.source else None,
    }
