"""`/metrics`, `/stats` and what lies under it, and the dashboard that shows them."""

import asyncio
import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenmill.errors import ERROR_CLASSES, InvalidRequestError
from tokenmill.server import dashboard
from tokenmill.server.access import require_admin, require_key
from tokenmill.server.failures import HttpError
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.lookup import ORDERS, SHORT_ID_CHARS
from tokenmill.telemetry.reports import DEFAULT_WINDOW_S, Reports, Scope

MAX_WINDOW_S = 3650 * 86_400
MAX_LIMIT = 1000
DEFAULT_LIMIT = 50

_SCOPE_PARAMETERS = ("model_name", "replica", "window", "until")
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # every version of Prometheus reads it, colons included
OUTCOMES = ("ok", "client_left", *ERROR_CLASSES)
_Choice = TypeVar("_Choice", bound=str)

# One thread, so that no number of open dashboards can take more than one core, or the threads that requests need.
_reporter = ThreadPoolExecutor(1, "tokenmill-stats")


def is_monitoring(path: str) -> bool:
    """Whether the path belongs to these routes, which in a cluster no replica answers."""
    return path.removeprefix("/").partition("/")[0] in ("metrics", "stats", "dashboard")


async def metrics(request: Request) -> Response:
    await require_key(request)
    text = await run_in_threadpool(request.app.state.telemetry.metrics, request.query_params.get("replica") or None)
    return Response(text, media_type=_METRICS_TYPE)


async def stats(request: Request) -> Response:
    await require_key(request)
    scope = _scope(request)
    return await _answer(request, lambda reports: reports.stats(scope))


async def series(request: Request) -> Response:
    await require_key(request)
    scope = _scope(request)
    return await _answer(request, lambda reports: reports.series(scope))


async def list_requests(request: Request) -> Response:
    await require_admin(request)
    scope = _scope(request, "order", "outcome", "limit")
    order = _choice(request, "order", ORDERS) or "recent"
    outcome = _choice(request, "outcome", OUTCOMES)
    limit = _limit(request)
    return await _answer(request, lambda reports: reports.requests(scope, order, outcome, limit))


async def one_request(request: Request) -> Response:
    await require_admin(request)

    def find(reports: Reports) -> Document:
        if found := reports.request(request.path_params["request_id"]):
            return found
        message = (
            f"No request has this id. Give all of it, or its last {SHORT_ID_CHARS} characters or more. "
            "The request may also still be running, or be older than the history."
        )
        raise HttpError(404, "request_not_found", message)

    return await _answer(request, find)


async def _answer(request: Request, ask: Callable[[Reports], Document]) -> Response:
    reports = request.app.state.telemetry.reports
    body = await asyncio.wrap_future(_reporter.submit(lambda: json.dumps(ask(reports), separators=(",", ":"))))
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})


def _scope(request: Request, *also_accepted: str) -> Scope:
    query, accepted = request.query_params, (*_SCOPE_PARAMETERS, *also_accepted)
    if unknown := [name for name in query if name not in accepted]:
        raise InvalidRequestError(f"Unknown parameter {unknown[0]!r}. This route takes {', '.join(accepted)}.")
    window_s = _number(query.get("window") or DEFAULT_WINDOW_S)
    if not 0 < window_s <= MAX_WINDOW_S:
        raise InvalidRequestError(f"window must be a number of seconds above 0, up to {MAX_WINDOW_S}.", param="window")
    until = query.get("until")
    return Scope(
        query.get("model_name") or None, window_s, _instant(until) if until else None, query.get("replica") or None
    )


def _instant(text: str) -> float:
    if math.isfinite(seconds := _number(text)):
        return seconds
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        message = "until must be seconds since the Unix epoch, or a time such as 2030-01-31T14:30:00Z."
        raise InvalidRequestError(message, param="until") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _limit(request: Request) -> int:
    limit = _number(request.query_params.get("limit") or DEFAULT_LIMIT)
    if not (1 <= limit <= MAX_LIMIT and limit.is_integer()):
        raise InvalidRequestError(f"limit must be a whole number from 1 to {MAX_LIMIT}.", param="limit")
    return int(limit)


def _choice(request: Request, name: str, accepted: tuple[_Choice, ...]) -> _Choice | None:
    if not (value := request.query_params.get(name)):
        return None
    if value not in accepted:
        raise InvalidRequestError(f"{name} must be one of {', '.join(accepted)}.", param=name)
    return accepted[accepted.index(value)]


def _number(value: str | float) -> float:
    """NaN if it is none, which fails every range check."""
    try:
        return float(value)
    except ValueError:
        return math.nan


ROUTES = [
    Route("/metrics", metrics),
    Route("/stats", stats),
    Route("/stats/series", series),
    Route("/stats/requests", list_requests),
    Route("/stats/requests/{request_id:path}", one_request),
    *dashboard.ROUTES,
]
