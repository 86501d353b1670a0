"""/v1/documents, /v1/search and /generate."""

import asyncio
import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.library import MAX_PAGE
from tokenmill.rag.readers import MAX_FILE_BYTES
from tokenmill.rag.store.records import CheckWanted
from tokenmill.server.access import require_admin, require_reader
from tokenmill.server.body import read_body
from tokenmill.server.exchange import Exchange
from tokenmill.server.failures import shutting_down
from tokenmill.server.openai.replies import to_json
from tokenmill.server.retrieval import documents
from tokenmill.server.retrieval.generate import GenerateDialect
from tokenmill.server.retrieval.workers import Workers
from tokenmill.server.traffic import Traffic

if TYPE_CHECKING:
    from tokenmill.server.retrieval.service import Retrieval

MAX_UPLOAD_BYTES = MAX_FILE_BYTES + 2**20  # the largest file, and its form
DEFAULT_PAGE = 100

_Work = Callable[[CheckWanted], Coroutine[Any, Any, str]]  # gives the reply's body


async def collection(request: Request) -> Response:
    if request.method == "POST":
        return await _write(request, None)
    require_reader(request)
    retrieval = _retrieval(request)
    page = _page(request)
    return await _read(request, retrieval.readers, lambda _: documents.list_page(retrieval.library, *page))


async def document(request: Request) -> Response:
    retrieval, document_id = _retrieval(request), request.path_params["id"]
    if request.method == "PUT":
        return await _write(request, document_id)
    if request.method == "DELETE":
        await require_admin(request)
        return await _change(request, partial(retrieval.changes.delete, document_id))
    require_reader(request)
    return await _read(request, retrieval.readers, lambda _: documents.get(retrieval.library, document_id))


async def search(request: Request) -> Response:
    require_reader(request)
    retrieval = _retrieval(request)
    body = await read_body(request)
    return await _read(request, retrieval.searchers, partial(documents.search, retrieval.library, body))


async def generate(request: Request) -> Response:
    retrieval = _retrieval(request)
    return Exchange(GenerateDialect(request, retrieval.library, retrieval.answerers), request)


async def _write(request: Request, document_id: str | None) -> Response:
    await require_admin(request)
    retrieval = _retrieval(request)
    body = await read_body(request, MAX_UPLOAD_BYTES)
    content_type = request.headers.get("content-type", "")
    return await _change(request, partial(retrieval.changes.upload, content_type, body, document_id))


async def _read(request: Request, workers: Workers, job: Callable[[CheckWanted], documents.Reply]) -> Response:
    async def work(check_wanted: CheckWanted) -> str:
        return await asyncio.wrap_future(workers.submit(lambda: to_json(job(check_wanted))))

    return await _answer(request, work)


async def _change(request: Request, change: Callable[[CheckWanted], Awaitable[documents.Reply]]) -> Response:
    async def work(check_wanted: CheckWanted) -> str:
        reply = await change(check_wanted)
        # The reply to a form repeats the metadata for each of its files, which is too much to write on the loop.
        return await asyncio.to_thread(to_json, reply) if "data" in reply else to_json(reply)

    return await _answer(request, work)


async def _answer(request: Request, work: _Work) -> Response:
    """The work stops if the client leaves. A shutdown waits for it as it does for an answer, and then stops it."""
    traffic: Traffic = request.app.state.traffic
    if traffic.draining:
        raise shutting_down()
    abandoned = threading.Event()

    def check_wanted() -> None:
        if abandoned.is_set():
            raise shutting_down()  # the only cause that a client can still hear of

    working, leaving = asyncio.create_task(work(check_wanted)), asyncio.create_task(_departure(request))

    def stop() -> None:
        abandoned.set()  # for what runs on a thread
        working.cancel()  # for what waits on the loop

    traffic.in_flight[key := secrets.token_hex(12)] = stop
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        del traffic.in_flight[key]
        leaving.cancel()
        stop()
    if not working.done():
        raise leaving.exception() or ClientDisconnect()  # an unread body can still exceed the budget for bodies
    if working.cancelled():
        raise shutting_down()
    return Response(working.result(), media_type="application/json", headers={"Cache-Control": "no-store"})


async def _departure(request: Request) -> None:
    """Returns when the client has left. That shows only behind the body, so one that is still unread is dropped."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _page(request: Request) -> tuple[str, int]:
    query = request.query_params
    if unknown := query.keys() - {"after", "limit"}:
        raise InvalidRequestError(f"Unknown parameter {min(unknown)!r}. This route takes after and limit.")
    limit = query.get("limit") or str(DEFAULT_PAGE)
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= MAX_PAGE):
        raise InvalidRequestError(f"limit must be a whole number from 1 to {MAX_PAGE}.", param="limit")
    return query.get("after", ""), int(limit)


def _retrieval(request: Request) -> "Retrieval":
    retrieval: Retrieval = request.app.state.retrieval
    return retrieval


ROUTES = [
    Route("/v1/documents", collection, methods=["GET", "POST"]),
    Route("/v1/documents/{id:path}", document, methods=["GET", "PUT", "DELETE"]),
    Route("/v1/search", search, methods=["POST"]),
    Route("/generate", generate, methods=["POST"]),
    Route("/layar/gpt/generate", generate, methods=["POST"]),
]
