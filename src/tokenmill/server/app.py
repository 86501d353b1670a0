"""Puts the routes together."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.config.settings import Settings
from tokenmill.errors import RequestError
from tokenmill.server import encoders, health, inferflow, monitoring, openai, openapi, retrieval
from tokenmill.server.body import BodyBudget
from tokenmill.server.exchange import CLIENT_LEFT_STATUS
from tokenmill.server.failures import HttpError, as_http_error, error_response
from tokenmill.server.traffic import Traffic
from tokenmill.telemetry import Telemetry
from tokenmill.telemetry.uplink import Uplink
from tokenmill.types.timeline import Timeline

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost


def create_app(host: "ModelHost", settings: Settings, uplink: Uplink | None = None) -> Starlette:
    """Starts the app's telemetry, which `close_app` ends. A replica reports through its `uplink` instead."""
    parts = (openai, encoders, retrieval, inferflow, health, openapi, *([] if uplink else [monitoring]))
    app = _new_app([route for part in parts for route in part.ROUTES], settings)
    app.state.host = host
    app.state.retrieval = retrieval.Retrieval(host, settings)  # first: it may refuse, and nothing needs closing yet
    app.state.traffic = Traffic(settings.server.worker_threads)
    app.state.telemetry = uplink or Telemetry(list(host.models.values()), settings.server)
    return app


def create_monitor(settings: Settings) -> Starlette:
    """A cluster's monitoring routes. The caller feeds `state.telemetry` with the replicas' dispatches, and ends it."""
    app = _new_app(monitoring.ROUTES, settings)
    app.state.telemetry = Telemetry([], settings.server)
    return app


def close_app(app: Starlette) -> None:
    app.state.traffic.close()
    app.state.retrieval.close()
    app.state.telemetry.close()


def _new_app(routes: Sequence[BaseRoute], settings: Settings) -> Starlette:
    app = Starlette(routes=routes)
    app.router.redirect_slashes = False
    app.add_middleware(BodyBudget)
    app.add_middleware(_Arrival)
    for kind in (HttpError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.state.settings = settings
    return app


class _Arrival:
    """Starts a request's clock before routing, and accepts `post` for POST, as Inferflow's clients expect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "method": scope["method"].upper()}
            scope.setdefault("state", {}).setdefault("timeline", Timeline())  # a gateway may have started it
        await self._app(scope, receive, send)


async def _answer_error(request: Request, error: Exception) -> Response:
    """Every error gets OpenAI's shape, the framework's own included."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT_STATUS)
    if isinstance(error, HTTPException):
        code = {404: "route_not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = error_response(HttpError(error.status_code, code, message))
        response.headers.update(error.headers or {})
        return response
    return error_response(as_http_error(error))
