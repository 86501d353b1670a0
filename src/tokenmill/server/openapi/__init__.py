"""GET /openapi.json. The document is built at the first request, to keep it out of the start-up time. Internal."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.server.access import require_key


async def openapi(request: Request) -> Response:
    await require_key(request)
    return Response(await run_in_threadpool(_render), media_type="application/json")


def _render() -> str:
    from tokenmill.server.openapi.document import document_json

    return document_json()


ROUTES = [
    Route("/openapi.json", openapi),
]
