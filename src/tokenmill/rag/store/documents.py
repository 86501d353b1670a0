"""Defines documents as they enter and leave the library, and checks the limits on them."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenmill.errors import InvalidRequestError
from tokenmill.text.unicode import require_unicode

MAX_ID_CHARS = 512
MAX_TEXT_CHARS = 20_000_000
MAX_METADATA_BYTES = 65_536
MAX_METADATA_DEPTH = 16

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


@dataclass(frozen=True)
class Document:
    id: str
    text: str
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_id(self.id)
        _check_text(self.text)
        check_metadata(self.metadata, "metadata")


@dataclass(frozen=True, kw_only=True)
class DocumentInfo:
    """Holds what is known of a stored document without reading its text."""

    id: str
    metadata: Mapping[str, Any]
    characters: int
    chunks: int
    sha256: str  # This is the hash of the text in UTF-8.
    updated_unix: float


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


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def check_id(document_id: str, param: str = "id") -> None:
    if not isinstance(document_id, str) or not 1 <= len(document_id) <= MAX_ID_CHARS or _CONTROL.search(document_id):
        message = f"A document's id must be a string of 1 to {MAX_ID_CHARS} characters, without control characters."
        raise InvalidRequestError(message, param=param)
    require_unicode(document_id, param)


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
