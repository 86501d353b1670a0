"""`/health` answers 200 while the server can take work, even if it is full or idle."""

from typing import Literal

from starlette.requests import Request as RawRequest
from typing_extensions import TypedDict

from tokenmill.server.failures import HttpError, shutting_down
from tokenmill.server.operation import Operation
from tokenmill.server.replies import JsonReply


class Health(TypedDict):
    status: Literal["ok"]


async def health(raw: RawRequest) -> JsonReply[Health]:
    if reason := raw.app.state.host.health():
        raise HttpError(503, "unhealthy", reason, "internal")
    if raw.app.state.traffic.draining:
        raise shutting_down()
    return JsonReply({"status": "ok"})


OPERATIONS = [Operation("GET", "/health", "Check that the server can take work", health, "open")]
