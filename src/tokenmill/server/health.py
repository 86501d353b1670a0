"""/health: 200 while the server can take work, even if it is full or idle."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from tokenmill.server.failures import HttpError, shutting_down

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    if request.app.state.traffic.draining:
        raise shutting_down()
    if reason := request.app.state.host.health():
        raise HttpError(503, "unhealthy", reason, "internal")
    return JSONResponse({"status": "ok"})
