"""What an exception means over HTTP, and OpenAI's shape for it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.responses import Response
from typing_extensions import TypedDict

from tokenmill.errors import AbortedError, ErrorClass, InvalidRequestError, PromptTooLongError, RequestError
from tokenmill.types.observation import RATE_LIMITED

CLIENT_LEFT_STATUS = 499  # This is nginx's convention. It is recorded, but never sent.

_BY_CLASS: dict[ErrorClass, tuple[int, str]] = {
    "validation": (400, "invalid_request"),
    "overload": (429, "queue_full"),
    "timeout": (504, "timeout"),
    "internal": (500, "internal_error"),
}
_OPENAI_TYPES: dict[ErrorClass, str] = {
    "validation": "invalid_request_error",
    "overload": "overloaded_error",
    "timeout": "timeout_error",
    "internal": "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_HEADERS_BY_CODE = {"insufficient_memory": {"Retry-After": "5"}}
_MAX_MESSAGE_CHARS = 4000  # A message may quote the request, which may be megabytes long.


@dataclass(eq=False)
class HttpError(Exception):
    """This is a failure with its status. Any route may raise it."""

    status: int
    code: str  # This is a short fixed word, so it is safe to log.
    message: str
    error_class: ErrorClass = "validation"
    param: str | None = None
    overflow: tuple[int, int] | None = None  # A prompt had the first number of tokens, and the second would have fit.
    headers: Mapping[str, str] | None = None  # The reply carries these in place of its status's usual ones.

    @property
    def short_message(self) -> str:
        return self.message[:_MAX_MESSAGE_CHARS]


class ErrorDetails(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: ErrorDetails


def shutting_down() -> HttpError:
    return HttpError(503, "shutting_down", "The server is shutting down. Send the request again elsewhere.", "overload")


def rate_limited(message: str, headers: Mapping[str, str]) -> HttpError:
    return HttpError(429, RATE_LIMITED, message, "overload", headers=headers)


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, AbortedError):  # A client that has not left can hear of only this one cause.
        return shutting_down()
    if not isinstance(error, RequestError):
        return HttpError(*_BY_CLASS["internal"], "The server failed on this request; its log says why.", "internal")
    status, code = _BY_CLASS[error.error_class]
    if isinstance(error, InvalidRequestError):
        overflow = (error.num_tokens, error.max_tokens) if isinstance(error, PromptTooLongError) else None
        return HttpError(status, error.code or code, str(error), param=error.param, overflow=overflow)
    return HttpError(status, code, str(error), error.error_class)


def error_reply(error: HttpError) -> ErrorReply:
    details: ErrorDetails = {
        "message": error.short_message,
        "type": "rate_limit_error" if error.code == RATE_LIMITED else _OPENAI_TYPES[error.error_class],
        "param": error.param,
        "code": error.code,
    }
    return {"error": details}


def error_json(error: HttpError) -> bytes:
    return json.dumps(error_reply(error)).encode()


def error_response(error: HttpError, reply: Mapping[str, object] | None = None) -> Response:
    """A protocol whose errors have another shape gives its own `reply`."""
    body = json.dumps(reply or error_reply(error))
    headers = error.headers or _HEADERS_BY_CODE.get(error.code) or _HEADERS.get(error.status)
    return Response(body, error.status, headers, "application/json")
