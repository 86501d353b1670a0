"""Reads a request's body within limits."""

import asyncio
import codecs
import re
from typing import Any

from pydantic_core import from_json, to_json
from starlette.requests import Request as RawRequest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.errors import InvalidRequestError
from tokenmill.server.failures import HttpError

MAX_BODY_BYTES = 8 * 2**20  # This is enough for a million token ids.
MAX_IMAGE_BODY_BYTES = 128 * 2**20  # A route that takes images allows this, if all the rest is within the limit above.
BODY_TIMEOUT_S = 60  # This is how long a body may stall.
MIN_BYTES_PER_S = 8 * 2**10  # After the first BODY_TIMEOUT_S, a body must arrive this fast on average.
MAX_HELD_BYTES = 512 * 2**20  # This bounds the bodies of all unfinished requests together.
SMALL_BODY_BYTES = 64 * 2**10  # These are always accepted, so that large requests cannot lock out ordinary ones.

_BASE64_STRING = re.compile(rb'"(?:data:[^",]{0,200},)?[A-Za-z0-9+/\\]{256}')
_FIELDS_WITH_IMAGES = ("messages", "input", "images")


async def read_body(raw: RawRequest, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Raises HttpError, or Starlette's ClientDisconnect."""
    _check_size(int(raw.headers.get("content-length", 0)), max_bytes)
    body = bytearray()
    clock = asyncio.get_running_loop().time
    started = clock()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S) as limit:
            async for piece in raw.stream():
                body += piece
                _check_size(len(body), max_bytes)
                limit.reschedule(min(clock(), started + len(body) / MIN_BYTES_PER_S) + BODY_TIMEOUT_S)
    except TimeoutError:
        message = f"The body stalled for {BODY_TIMEOUT_S} s, or came at under {MIN_BYTES_PER_S} bytes a second."
        raise HttpError(408, "body_timeout", message, "timeout") from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """Gives the body's JSON object without its nulls, which mean the same as leaving a field out.

    The parser refuses NaN, lone surrogates and nesting deeper than 200.
    """
    if is_large := len(body) > MAX_BODY_BYTES:
        _check_size_without_images(_bytes_outside_base64(body))
    try:
        document = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(document, dict):
        raise InvalidRequestError("The body must be a JSON object.", code="invalid_json")
    if is_large:
        others = {name: value for name, value in document.items() if name not in _FIELDS_WITH_IMAGES}
        _check_size_without_images(len(to_json(others)))
    return {name: value for name, value in document.items() if value is not None}


class BodyBudget:
    """This middleware bounds the memory of many large bodies, each of which is within its own limit."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            size = len(message.get("body", b""))
            if size and received + size > SMALL_BODY_BYTES and self._held + size > MAX_HELD_BYTES:
                reason = "The server holds too many large requests. Try again when some have finished."
                raise HttpError(429, "too_many_large_requests", reason, "overload")
            received += size
            self._held += size
            return message

        try:
            await self._app(scope, counting_receive, send)
        finally:
            self._held -= received


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise HttpError(413, "body_too_large", f"The body is larger than the limit of {max_bytes} bytes.")


def _bytes_outside_base64(body: bytes) -> int:
    """Small values take many times their size once they are parsed, so they are counted first, up to the limit."""
    counted = at = 0
    while found := _BASE64_STRING.search(body, at, at + MAX_BODY_BYTES - counted):
        if (end := body.find(b'"', found.end())) < 0:
            break
        counted, at = counted + found.start() - at + 2, end + 1
    return counted + len(body) - at


def _check_size_without_images(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        message = f"Apart from any images, the body is larger than the limit of {MAX_BODY_BYTES} bytes."
        raise HttpError(413, "body_too_large", message)
