"""What the routes under /v1/documents and /v1/search do, on a worker thread."""

import logging
import threading
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.library import Library
from tokenmill.rag.search.query import Query
from tokenmill.rag.store.documents import Document, DocumentInfo, sha256
from tokenmill.server.body import parse_object
from tokenmill.server.failures import shutting_down
from tokenmill.server.retrieval.schema import DocumentBody, SearchBody
from tokenmill.server.retrieval.uploads import Upload, parse_form

Reply = dict[str, Any]

# What a GET adds to a document, so that its reply can be changed and sent back.
_READ_ONLY = {"object", "characters", "chunks", "sha256", "updated_unix"}

NOT_DURABLE = "The server keeps documents in memory only, and loses them when it stops. Start it with --data-dir."


@dataclass(frozen=True)
class Write:
    """One request that stores documents."""

    library: Library
    document_id: str | None  # from the path
    cancelled: threading.Event

    def run(self, content_type: str, body: bytes) -> Reply:
        if not content_type.lower().startswith("multipart/form-data"):
            return self._put(self._parse(body))
        uploads = parse_form(content_type, body, self.document_id)
        return self._put(*uploads[0].read()) if len(uploads) == 1 else self._put_each(uploads)

    def _parse(self, body: bytes) -> Document:
        try:
            fields = parse_object(body)
        except InvalidRequestError as error:
            remedy = 'Send {"id": ..., "text": ...}, or a file in a form, as in curl -F file=@notes.pdf.'
            raise InvalidRequestError(f"{error} {remedy}", code=error.code) from None
        given = DocumentBody.parse({name: value for name, value in fields.items() if name not in _READ_ONLY})
        if self.document_id is not None and given.id not in (None, self.document_id):
            raise InvalidRequestError("The id in the body differs from the one in the path.", param="id")
        # Named after its text, a document that is sent twice is stored once.
        default_id = self.document_id or f"doc-{sha256(given.text)[:24]}"
        return Document(default_id if given.id is None else given.id, given.text, given.metadata)

    def _put_each(self, uploads: list[Upload]) -> Reply:
        stored: dict[str, Reply] = {}
        skipped = []
        for upload in uploads:
            try:
                if upload.id in stored:
                    raise InvalidRequestError(f"{upload.filename} has the name of an earlier file. Rename it.")
                stored[upload.id] = self._put(*upload.read())
            except InvalidRequestError as error:
                skipped.append({"id": upload.id, "message": str(error)})
        return {"object": "list", "data": list(stored.values()), "skipped": skipped}

    def _put(self, document: Document, warning: str | None = None) -> Reply:
        (receipt,) = self.library.put([document], self._check_wanted)
        warnings = [warning] if warning else []
        if not self.library.is_durable:
            _log_not_durable()
            warnings.append(NOT_DURABLE)
        return _described(receipt.info) | {
            "status": receipt.status,
            "embedded_chunks": receipt.embedded_chunks,
            "durable": self.library.is_durable,
            "warnings": warnings,
        }

    def _check_wanted(self, _done: int, _total: int) -> None:
        if self.cancelled.is_set():
            raise shutting_down()


def get(library: Library, document_id: str) -> Reply:
    info, text = library.read(document_id)
    return _described(info) | {"text": text}


def list_page(library: Library, after: str, limit: int) -> Reply:
    page, totals = library.list(after, limit), library.totals()
    return {
        "object": "list",
        "data": [_described(info) for info in page],
        "has_more": bool(page and library.list(page[-1].id, 1)),
        "total": totals.documents,
        "total_chunks": totals.chunks,
    }


def delete(library: Library, document_id: str) -> Reply:
    library.delete(document_id)
    return {"id": document_id, "object": "document", "deleted": True}


def search(library: Library, body: bytes) -> Reply:
    given = SearchBody.parse(parse_object(body))
    options = given.model_dump(exclude={"query", "chunk_size"})
    found = library.search(Query(text=given.query, hit_tokens=given.chunk_size, **options))
    return {"hits": [asdict(hit) for hit in found.hits], "seconds": found.seconds}


def _described(info: DocumentInfo) -> Reply:
    return {"id": info.id, "object": "document", **asdict(info)}


@cache
def _log_not_durable() -> None:
    logging.getLogger("tokenmill.server").warning(NOT_DURABLE)
