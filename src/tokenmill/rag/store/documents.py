"""Defines documents as they enter and leave the library, and checks the limits on them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.places import PlaceMark
from tokenmill.text.unicode import require_unicode

MAX_ID_CHARS = 512
MAX_TEXT_CHARS = 20_000_000
MAX_METADATA_BYTES = 65_536
MAX_METADATA_DEPTH = 16
MAX_PATH_CHARS = 4096

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class Source:
    """Names the file that `ingest` read a document from."""

    path: str  # This is absolute, on the machine that ran `ingest`.
    # This is the part of the document's metadata that the file gave, which tells it from what people have set since.
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_path(self.path, "source")
        check_metadata(self.metadata, "source")


@dataclass(frozen=True)
class Document:
    id: str
    text: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # These two come from a file's reader. Documents are equal without them.
    places: tuple[PlaceMark, ...] = field(default=(), kw_only=True, compare=False, repr=False)
    source: Source | None = field(default=None, kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_id(self.id)
        _check_text(self.text)
        check_metadata(self.metadata, "metadata")
        if any(
            before > after for before, after in pairwise([0, *(mark.start for mark in self.places), len(self.text)])
        ):
            raise InvalidRequestError("The places must start within the text, and be in its order.", param="places")


@dataclass(frozen=True, kw_only=True)
class DocumentInfo:
    """Holds what is known of a stored document without reading its text."""

    id: str
    metadata: Mapping[str, Any]
    characters: int
    chunks: int
    sha256: str  # This is the hash of the text in UTF-8.
    updated_unix: float
    source: Source | None = None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """Confirms that a document is stored and searchable."""

    info: DocumentInfo
    status: Literal["created", "replaced", "unchanged"]
    embedded_chunks: int  # The other chunks had a vector already.


class DocumentNotFoundError(InvalidRequestError):
    def __init__(self, document_id: str) -> None:
        message = f"There is no document with the id {document_id!r}. List the documents to see their ids."
        super().__init__(message, param="id", code="document_not_found")


def merged(new: Document, stored: DocumentInfo, stored_places: Sequence[PlaceMark]) -> Document:
    """Returns what a new version makes of a stored document.

    One that was read from a file changes only the metadata that it says something new about. Any other replaces all of
    the metadata, and keeps the places and the source for as long as the text is the same.
    """
    if new.source is None:
        if sha256(new.text) != stored.sha256:
            return new
        return replace(new, places=new.places or tuple(stored_places), source=stored.source)
    before, now = stored.source.metadata if stored.source else {}, new.source.metadata
    withdrawn = {key for key in before.keys() - now.keys() if _agree(key, before, stored.metadata)}
    kept = {key: value for key, value in stored.metadata.items() if key not in withdrawn}
    news = {
        key: value
        for key, value in new.metadata.items()
        if key not in kept or not (_agree(key, before, now) and _agree(key, now, new.metadata))
    }
    return replace(new, metadata=kept | news)


def as_json(metadata: Mapping[str, Any]) -> str:
    """Metadata is compared in this form too, because Python would take true for 1."""
    return json.dumps(dict(metadata))


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def check_id(document_id: str, param: str = "id") -> None:
    if not isinstance(document_id, str) or not 1 <= len(document_id) <= MAX_ID_CHARS or _CONTROL.search(document_id):
        message = f"A document's id must be a string of 1 to {MAX_ID_CHARS} characters, without control characters."
        raise InvalidRequestError(message, param=param)
    require_unicode(document_id, param)


def check_path(path: str, param: str) -> None:
    if not path.startswith("/") or len(path) > MAX_PATH_CHARS or "\0" in path:
        message = f"{param} must be an absolute path of at most {MAX_PATH_CHARS:,} characters."
        raise InvalidRequestError(message, param=param)
    require_unicode(path, param)


def check_metadata(metadata: Mapping[str, Any], param: str) -> None:
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise InvalidRequestError(f"{param} must be an object with strings for keys.", param=param)
    if _is_deeper(metadata, MAX_METADATA_DEPTH):
        raise InvalidRequestError(f"{param} is nested more than {MAX_METADATA_DEPTH} deep. Flatten it.", param=param)
    try:
        size = len(json.dumps(dict(metadata), allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{param} must hold only what JSON can: {error}.", param=param) from None
    if size > MAX_METADATA_BYTES:
        message = f"{param} takes {size:,} bytes as JSON, and the limit is {MAX_METADATA_BYTES:,}. Shorten it."
        raise InvalidRequestError(message, param=param)


def _agree(key: str, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return key in one and key in other and json.dumps(one[key]) == json.dumps(other[key])


def _check_text(text: str) -> None:
    if not isinstance(text, str) or not text or text.isspace():
        raise InvalidRequestError("The document has no text. Send a string that is not blank.", param="text")
    if len(text) > MAX_TEXT_CHARS:
        message = f"The text has {len(text):,} characters, and the limit is {MAX_TEXT_CHARS:,}. Split the document."
        raise InvalidRequestError(message, param="text")
    require_unicode(text, "text")


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, Mapping | list | tuple):
        return False
    members = value.values() if isinstance(value, Mapping) else value
    return depth == 0 or any(_is_deeper(member, depth - 1) for member in members)
