"""/health: 200 while the server can take work, even if it is full or idle."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tokenmill.server.failures import HttpError, shutting_down


async def health(request: Request) -> Response:
    if reason := request.app.state.host.health():
        raise HttpError(503, "unhealthy", reason, "internal")
    if request.app.state.traffic.draining:
        raise shutting_down()
    return JSONResponse({"status": "ok"})


ROUTES = [
    Route("/health", health),
]
