"""The path chooses the form of the reply. The body, independently, chooses the form of the request."""

import asyncio
from dataclasses import asdict

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from tokenmill.errors import InvalidRequestError
from tokenmill.server.access import require_key
from tokenmill.server.body import BODY_TIMEOUT_S, parse_object
from tokenmill.server.exchange import Exchange
from tokenmill.server.inferflow.dialects import NativeDialect, OpenAIStyleDialect
from tokenmill.server.inferflow.replies import ANY_ORIGIN
from tokenmill.server.inferflow.requests import function_name

_METHODS = ["GET", "POST", "PUT"]
_MAX_STAT_BODY_BYTES = 4096


async def process_query(request: Request) -> Response:
    length = int(request.headers.get("content-length", 0))
    is_chunked = "transfer-encoding" in request.headers  # then the stated length bounds nothing
    if request.method == "GET" and not length and not is_chunked:
        return RedirectResponse("dashboard")  # a browser, which has come to look rather than to ask
    if 0 < length <= _MAX_STAT_BODY_BYTES and not is_chunked and await _asks_for_stat(request):
        return await get_stat(request)
    return Exchange(NativeDialect(), request)


async def chat_completions(request: Request) -> Response:
    # Inferflow streams unless told not to, but OpenAI's own clients cannot read a stream that they did not ask for.
    return Exchange(OpenAIStyleDialect(stream="OpenAI/" not in request.headers.get("user-agent", "")), request)


async def get_stat(request: Request) -> Response:
    await require_key(request)
    models = {name: asdict(model.snapshot()) for name, model in request.app.state.host.models.items()}
    return JSONResponse({"ret_code": "succ", "models": models}, headers=ANY_ORIGIN)


async def _asks_for_stat(request: Request) -> bool:
    """Starlette keeps the body for the exchange, which also meets and records any failure to read it."""
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            body = await request.body()
        return b"get_stat" in body and function_name(parse_object(body)) == "get_stat"
    except (TimeoutError, ClientDisconnect, InvalidRequestError):
        return False


ROUTES = [
    Route("/", process_query, methods=_METHODS),
    Route("/process_query", process_query, methods=_METHODS),
    Route("/chat/completions", chat_completions, methods=_METHODS),
    Route("/get_stat", get_stat, methods=_METHODS),
]
