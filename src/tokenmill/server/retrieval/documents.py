"""What the routes that read and search documents do, on a worker thread."""

from dataclasses import asdict
from typing import Any

from tokenmill.rag.library import Library
from tokenmill.rag.search.query import Query
from tokenmill.rag.store.documents import DocumentInfo
from tokenmill.rag.store.records import CheckWanted
from tokenmill.server.body import parse_object
from tokenmill.server.retrieval.schema import SearchBody

Reply = dict[str, Any]


def get(library: Library, document_id: str) -> Reply:
    info, text = library.read(document_id)
    return described(info) | {"text": text}


def list_page(library: Library, after: str, limit: int) -> Reply:
    page, totals = library.list(after, limit), library.totals()
    return {
        "object": "list",
        "data": [described(info) for info in page],
        "has_more": bool(page and library.list(page[-1].id, 1)),
        "total": totals.documents,
        "total_chunks": totals.chunks,
    }


def search(library: Library, body: bytes, check_wanted: CheckWanted) -> Reply:
    given = SearchBody.parse(parse_object(body))
    options = given.model_dump(exclude={"query", "chunk_size"})
    found = library.search(Query(text=given.query, hit_tokens=given.chunk_size, **options), check_wanted)
    return {"hits": [asdict(hit) for hit in found.hits], "seconds": found.seconds}


def described(info: DocumentInfo) -> Reply:
    return {"id": info.id, "object": "document", **asdict(info)}
