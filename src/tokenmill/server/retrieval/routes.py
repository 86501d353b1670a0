"""`/v1/documents`, `/v1/collections` and `/v1/search`."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Coroutine
from difflib import get_close_matches
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as RawRequest

from tokenmill.errors import InvalidRequestError, quoted
from tokenmill.rag.library import MAX_PAGE
from tokenmill.rag.readers import MAX_FILE_BYTES
from tokenmill.rag.store.records import CheckWanted
from tokenmill.server.body import read_body
from tokenmill.server.failures import shutting_down
from tokenmill.server.operation import STRING, Operation, Schema
from tokenmill.server.replies import JsonReply
from tokenmill.server.retrieval import collections, documents
from tokenmill.server.retrieval.changes import DeletedDocument, StoredDocument, StoredFiles
from tokenmill.server.retrieval.schema import DocumentBody, SearchBody
from tokenmill.server.retrieval.service import Retrieval
from tokenmill.server.retrieval.workers import Workers
from tokenmill.server.traffic import Traffic

T = TypeVar("T")

MAX_UPLOAD_BYTES = MAX_FILE_BYTES + 2**20  # This leaves room for the largest file and the form around it.
DEFAULT_PAGE = 100

_NO_STORE = {"Cache-Control": "no-store"}
_COLLECTION: dict[str, Schema] = {"collection": STRING}
_PAGE: dict[str, Schema] = {
    "after": STRING,
    "limit": {"type": "integer", "minimum": 1, "maximum": MAX_PAGE},
    "folder": STRING,
    **_COLLECTION,
}
_UPLOAD: Schema = {
    "type": "object",
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "id": STRING,
        "metadata": STRING,
        "encoding": STRING,
        **_COLLECTION,
    },
    "required": ["file"],
}


async def list_collections(raw: RawRequest) -> JsonReply[collections.CollectionList]:
    return await _read(raw, _retrieval(raw).readers, lambda _: collections.listing(raw))


async def list_documents(raw: RawRequest) -> JsonReply[documents.DocumentPage]:
    library, (after, limit), folder = collections.to_read(raw), _page(raw), raw.query_params.get("folder")
    return await _read(raw, _retrieval(raw).readers, lambda _: documents.list_page(library, after, limit, folder))


async def get_document(raw: RawRequest) -> JsonReply[documents.WholeDocument]:
    library, document_id = collections.to_read(raw), raw.path_params["id"]
    _refuse_misspelt_collection(raw)
    return await _read(raw, _retrieval(raw).readers, lambda _: documents.get(library, document_id))


async def search(raw: RawRequest) -> JsonReply[documents.SearchReply]:
    _refuse_misspelt_collection(raw)
    body, choose = await read_body(raw), partial(collections.to_read, raw)
    return await _read(raw, _retrieval(raw).searchers, partial(documents.search, choose, body))


async def store_document(raw: RawRequest) -> JsonReply[StoredDocument | StoredFiles]:
    collections.require_writer(raw)
    _refuse_misspelt_collection(raw)
    body, choose = await read_body(raw, MAX_UPLOAD_BYTES), partial(collections.to_write, raw)
    content_type, document_id = raw.headers.get("content-type", ""), raw.path_params.get("id")

    async def work(check_wanted: CheckWanted) -> JsonReply[StoredDocument | StoredFiles]:
        stored = await _retrieval(raw).changes.upload(choose, content_type, body, document_id, check_wanted)
        if stored["object"] == "document":
            return JsonReply(stored, _NO_STORE)
        # The reply to a form repeats the metadata for each of its files, which is too much to write on the loop.
        return await asyncio.to_thread(JsonReply, stored, _NO_STORE)

    return await _while_wanted(raw, work)


async def delete_document(raw: RawRequest) -> JsonReply[DeletedDocument]:
    library, document_id = collections.to_write(raw), raw.path_params["id"]
    _refuse_misspelt_collection(raw)

    async def work(check_wanted: CheckWanted) -> JsonReply[DeletedDocument]:
        return JsonReply(await _retrieval(raw).changes.delete(library, document_id, check_wanted), _NO_STORE)

    return await _while_wanted(raw, work)


async def _read(raw: RawRequest, workers: Workers, read: Callable[[CheckWanted], T]) -> JsonReply[T]:
    async def work(check_wanted: CheckWanted) -> JsonReply[T]:
        return await asyncio.wrap_future(workers.submit(lambda: JsonReply(read(check_wanted), _NO_STORE)))

    return await _while_wanted(raw, work)


async def _while_wanted(raw: RawRequest, work: Callable[[CheckWanted], Coroutine[Any, Any, T]]) -> T:
    """The work stops if the client leaves. A shutdown waits for it as it does for an answer, and then stops it."""
    traffic: Traffic = raw.app.state.traffic
    if traffic.draining:
        raise shutting_down()
    abandoned = threading.Event()

    def check_wanted() -> None:
        if abandoned.is_set():
            raise shutting_down()  # This is the only cause that a client can still hear of.

    working, leaving = asyncio.create_task(work(check_wanted)), asyncio.create_task(_departure(raw))

    def stop() -> None:
        abandoned.set()  # This stops what runs on a thread.
        working.cancel()  # This stops what waits on the loop.

    traffic.in_flight[key := secrets.token_hex(12)] = stop
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        del traffic.in_flight[key]
        leaving.cancel()
        stop()
    if not working.done():
        raise leaving.exception() or ClientDisconnect()  # An unread body can still exceed the budget for bodies.
    if working.cancelled():
        raise shutting_down()
    return working.result()


async def _departure(raw: RawRequest) -> None:
    """Returns when the client has left. That shows only behind the body, so one that is still unread is dropped."""
    while (await raw.receive())["type"] != "http.disconnect":
        pass


def _page(raw: RawRequest) -> tuple[str, int]:
    query = raw.query_params
    if unknown := query.keys() - _PAGE.keys():
        raise InvalidRequestError(f"Unknown parameter {min(unknown)!r}. This route takes {', '.join(_PAGE)}.")
    limit = query.get("limit") or str(DEFAULT_PAGE)
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= MAX_PAGE):
        raise InvalidRequestError(f"limit must be a whole number from 1 to {MAX_PAGE}.", param="limit")
    return query.get("after", ""), int(limit)


def _refuse_misspelt_collection(raw: RawRequest) -> None:
    """A typo would put a team's document into `default`. Other parameters are ignored, as proxies add their own."""
    for name in raw.query_params.keys() - _COLLECTION.keys():
        if get_close_matches(name.lower()[:32], _COLLECTION, cutoff=0.8):
            raise InvalidRequestError(f"Unknown parameter {quoted(name)}. Did you mean collection?")


def _retrieval(raw: RawRequest) -> Retrieval:
    retrieval: Retrieval = raw.app.state.retrieval
    return retrieval


_ONE = "/v1/documents/{id:path}"
# A named key that may write a collection does in place of the admin key, which the handlers see to.
_change = partial(Operation, access="admin", checks_access_itself=True, query=_COLLECTION)
OPERATIONS = [
    Operation("GET", "/v1/collections", "List the collections", list_collections, "reader"),
    Operation("GET", "/v1/documents", "List documents", list_documents, "reader", query=_PAGE),
    _change("POST", "/v1/documents", "Store a document", store_document, body=DocumentBody, form=_UPLOAD),
    Operation("GET", _ONE, "Get a document", get_document, "reader", query=_COLLECTION),
    _change("PUT", _ONE, "Store or replace a document", store_document, body=DocumentBody, form=_UPLOAD),
    _change("DELETE", _ONE, "Delete a document", delete_document),
    Operation("POST", "/v1/search", "Search the documents", search, "reader", body=SearchBody, query=_COLLECTION),
]
