"""The path chooses the form of the reply. The body, independently, chooses the form of the request."""

import asyncio
from typing import Literal

from starlette.requests import ClientDisconnect
from starlette.requests import Request as RawRequest
from starlette.responses import RedirectResponse, Response
from typing_extensions import TypedDict

from tokenmill.errors import InvalidRequestError
from tokenmill.server.access import require_key
from tokenmill.server.body import BODY_TIMEOUT_S, parse_object
from tokenmill.server.http_request import HttpRequest
from tokenmill.server.operation import Operation, model_operation
from tokenmill.server.protocols.inferflow.dialects import NATIVE, OPENAI_STYLE
from tokenmill.server.protocols.inferflow.replies import ANY_ORIGIN
from tokenmill.server.protocols.inferflow.requests import InferflowQuery, function_name
from tokenmill.server.replies import JsonReply
from tokenmill.types.observation import EngineSnapshot

_METHODS = "GET POST PUT"
_MAX_STAT_BODY_BYTES = 4096


class InferflowStat(TypedDict):
    ret_code: Literal["succ"]
    models: dict[str, EngineSnapshot]


async def process_query(raw: RawRequest) -> Response:
    length = int(raw.headers.get("content-length", 0))
    is_chunked = "transfer-encoding" in raw.headers  # Then the stated length bounds nothing.
    if raw.method == "GET" and not length and not is_chunked:
        return RedirectResponse("dashboard")  # This is a browser, which has come to look rather than to ask.
    if 0 < length <= _MAX_STAT_BODY_BYTES and not is_chunked and await _asks_for_stat(raw):
        require_key(raw)
        return await get_stat(raw)
    return HttpRequest(NATIVE, raw)


async def get_stat(raw: RawRequest) -> JsonReply[InferflowStat]:
    key = require_key(raw)
    models = {name: model.snapshot() for name, model in raw.app.state.host.models.items() if key.may_use(name)}
    return JsonReply({"ret_code": "succ", "models": models}, ANY_ORIGIN)


async def _asks_for_stat(raw: RawRequest) -> bool:
    """Starlette keeps the body for the HttpRequest, which also meets and records any failure to read it."""
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            body = await raw.body()
        return b"get_stat" in body and function_name(parse_object(body)) == "get_stat"
    except (TimeoutError, ClientDisconnect, InvalidRequestError):
        return False


OPERATIONS = [
    # OpenAPI cannot describe this reply. By default it is a series of JSON objects, under the content type of one.
    Operation(
        _METHODS,
        "/ /process_query",
        "Answer a query",
        process_query,
        checks_access_itself=True,
        refuse=NATIVE.refuse,
        body=InferflowQuery,
    ),
    model_operation(
        "/chat/completions", "Answer a query, in OpenAI's style", OPENAI_STYLE, InferflowQuery, methods=_METHODS
    ),
    Operation(_METHODS, "/get_stat", "Get each model's counters", get_stat),
]
