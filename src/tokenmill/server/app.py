"""Puts the routes together."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as RawRequest
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.config.settings import Settings
from tokenmill.server.body import BodyBudget
from tokenmill.server.failures import CLIENT_LEFT_STATUS, HttpError, as_http_error, error_response
from tokenmill.server.keys import KeyTable
from tokenmill.server.operation import Operation, routes_of
from tokenmill.server.reload import Reloader, Reread
from tokenmill.server.retrieval.service import Retrieval
from tokenmill.server.routes import MONITOR_OPERATIONS, OPERATIONS
from tokenmill.server.traffic import Traffic
from tokenmill.telemetry import Telemetry
from tokenmill.telemetry.uplink import Uplink
from tokenmill.types.timeline import Timeline

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost


def create_app(
    host: "ModelHost", settings: Settings, uplink: Uplink | None = None, reread: Reread | None = None
) -> Starlette:
    """Starts the app's telemetry, which `close_app` ends. A replica reports through its `uplink` instead."""
    operations = [operation for group in OPERATIONS.values() for operation in group]
    if uplink:
        operations = [operation for operation in operations if operation not in MONITOR_OPERATIONS]
    app = _new_app(operations, settings, Reloader(settings, reread, lambda models: host.change(models)))
    app.state.host = host
    app.state.operations = OPERATIONS
    app.state.retrieval = Retrieval(host, settings)  # This may refuse, so it comes while nothing needs closing yet.
    app.state.traffic = Traffic(settings.server.worker_threads)
    app.state.telemetry = uplink or Telemetry(host.models.values(), settings.server)
    return app


def create_monitor(settings: Settings, reread: Reread | None = None) -> Starlette:
    """Serves a cluster's monitoring routes. The caller feeds `state.telemetry` with dispatches, and closes it."""
    app = _new_app(MONITOR_OPERATIONS, settings, Reloader(settings, reread))
    app.state.telemetry = Telemetry([], settings.server)
    return app


def close_app(app: Starlette) -> None:
    app.state.traffic.close()
    app.state.retrieval.close()
    app.state.telemetry.close()


def _new_app(operations: Iterable[Operation], settings: Settings, reloader: Reloader) -> Starlette:
    app = Starlette(routes=routes_of(operations))
    app.router.redirect_slashes = False
    app.add_middleware(BodyBudget)
    app.add_middleware(_Arrival)
    for kind in (HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.state.settings = settings
    app.state.keys = keys = KeyTable(settings.server)
    app.state.reloader = reloader
    reloader.followers.append(lambda server, _tls: keys.replace(server.keys))
    return app


class _Arrival:
    """Starts a request's clock before routing, and accepts `post` for POST, as Inferflow's clients expect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "method": scope["method"].upper()}
            scope.setdefault("state", {}).setdefault("timeline", Timeline())  # A gateway may have started it.
        await self._app(scope, receive, send)


async def _answer_error(raw: RawRequest, error: Exception) -> Response:
    """Gives OpenAI's shape to the errors that no operation has answered: the framework's, and our own faults."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT_STATUS)
    if isinstance(error, HTTPException):
        code = {404: "route_not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
        message = f"{error.detail}: {raw.method} {raw.scope['path']}"
        response = error_response(HttpError(error.status_code, code, message))
        response.headers.update(error.headers or {})
        return response
    return error_response(as_http_error(error))
