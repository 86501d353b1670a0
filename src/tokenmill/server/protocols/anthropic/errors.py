"""Anthropic's shape for an error."""

from starlette.responses import Response

from tokenmill.server.failures import HttpError, error_response
from tokenmill.server.schema import JsonObject

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def refuse(error: HttpError, stream: bool) -> Response:
    return error_response(error, error_document(error))


def error_document(error: HttpError) -> JsonObject:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _message(error)}}


def _message(error: HttpError) -> str:
    """Claude Code compacts its history when it reads exactly these words."""
    if error.overflow:
        return "prompt is too long: {} tokens > {} maximum".format(*error.overflow)
    return f"prompt is too long: {error.message}" if error.code == "context_length_exceeded" else error.short_message
