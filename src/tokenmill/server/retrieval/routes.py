"""/v1/documents, /v1/search and /generate."""

import asyncio
import secrets
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.errors import InvalidRequestError
from tokenmill.rag.library import MAX_PAGE
from tokenmill.rag.readers import MAX_FILE_BYTES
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


async def collection(request: Request) -> Response:
    if request.method == "POST":
        return await _write(request, None)
    require_reader(request)
    retrieval = _retrieval(request)
    return await _answer(request, retrieval.readers, partial(documents.list_page, retrieval.library, *_page(request)))


async def document(request: Request) -> Response:
    retrieval, document_id = _retrieval(request), request.path_params["id"]
    if request.method == "PUT":
        return await _write(request, document_id)
    if request.method == "DELETE":
        await require_admin(request)
        return await _answer(request, retrieval.writers, partial(documents.delete, retrieval.library, document_id))
    require_reader(request)
    return await _answer(request, retrieval.readers, partial(documents.get, retrieval.library, document_id))


async def search(request: Request) -> Response:
    require_reader(request)
    retrieval = _retrieval(request)
    body = await read_body(request)
    return await _answer(request, retrieval.searchers, partial(documents.search, retrieval.library, body))


async def generate(request: Request) -> Response:
    retrieval = _retrieval(request)
    return Exchange(GenerateDialect(request, retrieval.library, retrieval.answerers), request)


async def _write(request: Request, document_id: str | None) -> Response:
    await require_admin(request)
    retrieval = _retrieval(request)
    body = await read_body(request, MAX_UPLOAD_BYTES)
    write = documents.Write(retrieval.library, document_id, threading.Event())
    job = partial(write.run, request.headers.get("content-type", ""), body)
    return await _answer(request, retrieval.writers, job, write.cancelled.set)


async def _answer(
    request: Request, workers: Workers, job: Callable[[], documents.Reply], cancel: Callable[[], None] = lambda: None
) -> Response:
    """A shutdown waits for the job as it does for an answer."""
    traffic: Traffic = request.app.state.traffic
    if traffic.draining:
        raise shutting_down()
    traffic.in_flight[key := secrets.token_hex(12)] = cancel
    try:
        body = await asyncio.wrap_future(workers.submit(lambda: to_json(job())))
    finally:
        del traffic.in_flight[key]
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})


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
