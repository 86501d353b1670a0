"""Puts the routes together."""

from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.config.settings import Settings
from tokenmill.errors import InvalidRequestError, RequestError
from tokenmill.server import encoders, health, inferflow, monitoring, openai
from tokenmill.server.failures import HttpError, as_http_error, error_response
from tokenmill.server.metrics import attach_exporters
from tokenmill.server.traffic import Traffic
from tokenmill.telemetry import Telemetry
from tokenmill.types.timeline import Timeline

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost


def create_app(host: "ModelHost", settings: Settings) -> FastAPI:
    """Starts the app's telemetry, which the caller closes."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(_Arrival)
    for kind in (HttpError, RequestError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)

    app.include_router(openai.router)
    app.include_router(encoders.router)
    app.include_router(inferflow.router)
    app.include_router(health.router)
    app.include_router(monitoring.router)
    models = list(host.models.values())
    sinks = attach_exporters(app, models, settings.server)

    app.state.host = host
    app.state.settings = settings
    app.state.traffic = Traffic(settings.server.worker_threads)
    app.state.telemetry = Telemetry(models, settings.server, sinks)
    return app


class _Arrival:
    """Starts a request's clock before routing, and accepts `post` for POST, as Inferflow's clients expect."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope = {**scope, "method": scope["method"].upper()}
            scope.setdefault("state", {})["timeline"] = Timeline()
        await self._app(scope, receive, send)


async def _answer_error(request: Request, error: Exception) -> Response:
    """Every error gets OpenAI's shape, the framework's own included."""
    if isinstance(error, HTTPException):
        code = {404: "route_not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_request")
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        response = error_response(HttpError(error.status_code, code, message))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        error = InvalidRequestError(f"{problem['loc'][-1]}: {problem['msg']}.", param=str(problem["loc"][-1]))
    return error_response(as_http_error(error))
