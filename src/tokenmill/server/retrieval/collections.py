"""Which collection a request is about, and whether its key may use it.

Every way from a request to the documents leads through here. A refusal never depends on whether the collection exists.
"""

from typing import Literal

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.config.collections import DEFAULT_COLLECTION, check_collection
from tokenmill.config.keys import ANONYMOUS, API_KEY
from tokenmill.errors import InvalidRequestError
from tokenmill.rag.library import Library
from tokenmill.rag.store.records import Totals
from tokenmill.server.access import require_admin, require_key, require_reader
from tokenmill.server.failures import HttpError
from tokenmill.server.keys import Key
from tokenmill.server.models import DOCUMENTS_SUFFIX


class ListedCollection(TypedDict):
    id: str
    object: Literal["collection"]
    documents: int
    chunks: int


class CollectionList(TypedDict):
    object: Literal["list"]
    data: list[ListedCollection]


def named(raw: RawRequest, *in_body: str | None) -> str:
    """Gives the collection that the URL's query or the body names."""
    names = {name for name in (*raw.query_params.getlist("collection"), *in_body) if name is not None}
    if len(names) > 1:
        raise InvalidRequestError("The request names more than one collection. Name one.", param="collection")
    return check_collection(names.pop()) if names else DEFAULT_COLLECTION


def to_read(raw: RawRequest, *in_body: str | None) -> Library:
    require_reader(raw)
    key, name = require_key(raw), named(raw, *in_body)
    if not key.may_read(name):
        raise _not_allowed(key, "read", name, (*key.read_collections, *key.write_collections))
    return _library(raw, name)


def to_read_if_allowed(raw: RawRequest, *in_body: str | None) -> Library:
    """Serves a question that brings all of its own texts. A collection's words would still weigh in their scores."""
    try:
        return to_read(raw, *in_body)
    except HttpError:
        return _library(raw, None)


def to_write(raw: RawRequest, *in_body: str | None) -> Library:
    require_writer(raw)
    key, name = require_key(raw), named(raw, *in_body)
    if key.write_collections and not key.may_write(name):
        raise _not_allowed(key, "write", name, key.write_collections)
    return _library(raw, name)


def require_writer(raw: RawRequest) -> None:
    """Refuses whoever may write no collection at all, which is known before the body is read."""
    try:
        require_admin(raw)
    except HttpError as refusal:
        if refusal.status == 401 or (key := require_key(raw)).name in (ANONYMOUS, API_KEY):
            raise
        if not key.write_collections:
            raise _not_allowed(key, "write", named(raw), ()) from None


def readable(raw: RawRequest) -> dict[str, Totals]:
    """Gives the collections that have documents and that this request may read. It blocks."""
    require_reader(raw)
    key = require_key(raw)
    return {name: totals for name, totals in _library(raw, None).collections().items() if key.may_read(name)}


def model_suffix(name: str) -> str:
    """After a model's name, this chooses the collection in front ends that can send nothing but the name."""
    return DOCUMENTS_SUFFIX if name in (DEFAULT_COLLECTION, "") else f"{DOCUMENTS_SUFFIX}:{name}"


def listing(raw: RawRequest) -> CollectionList:
    return {
        "object": "list",
        "data": [
            {"id": name, "object": "collection", "documents": totals.documents, "chunks": totals.chunks}
            for name, totals in readable(raw).items()
        ],
    }


def _library(raw: RawRequest, name: str | None) -> Library:
    library: Library = raw.app.state.retrieval.library
    return library.within(name, require_key(raw).caller)


def _not_allowed(key: Key, verb: str, name: str, allowed: tuple[str, ...]) -> HttpError:
    others = f"It may {verb}: {', '.join(dict.fromkeys(allowed))}." if allowed else f"It has no {verb}_collections."
    message = f"The key {key.name!r} may not {verb} the collection {name!r}. {others}"
    return HttpError(403, "collection_not_allowed", message, param="collection")
