"""Turns replies into bytes: as JSON, or as server-sent events.

A reply is a TypedDict. Mypy holds the code that writes it to that type, and `/openapi.json` is generated from the same
type. The TypedDict must be that of `typing_extensions`, because pydantic cannot read Python 3.11's own.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Generic, TypeVar

from starlette.responses import Response

T = TypeVar("T")

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
JSON_HEADERS = {"content-type": JSON}
STREAM_HEADERS = {
    "content-type": f"{EVENT_STREAM}; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Without this, nginx holds the tokens back.
}
DONE = b"data: [DONE]\n\n"

# The JSON stays ASCII, because some clients split a stream at every Unicode line separator.
to_json = json.JSONEncoder(separators=(",", ":"), default=asdict).encode


class JsonReply(Response, Generic[T]):
    """A route that is annotated to return `JsonReply[T]` has T as its reply in the OpenAPI document."""

    media_type = JSON

    def __init__(self, content: T, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(to_json(content), headers=headers)


def named_event(document: Mapping[str, object]) -> str:
    """Writes a server-sent event that is named after the document's type."""
    return f"event: {document['type']}\ndata: {to_json(document)}\n\n"


def data_event(document: object) -> bytes:
    return f"data: {to_json(document)}\n\n".encode()
