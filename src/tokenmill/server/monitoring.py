"""`/metrics`, `/stats` and what lies under it."""

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from typing import TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as RawRequest
from starlette.responses import Response

from tokenmill.errors import ERROR_CLASSES, InvalidRequestError
from tokenmill.server.access import viewer_of
from tokenmill.server.failures import HttpError
from tokenmill.server.operation import STRING, Operation, Schema
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.lookup import ORDERS, SHORT_ID_CHARS
from tokenmill.telemetry.reports import DEFAULT_WINDOW_S, Reports, Scope
from tokenmill.types.usage import COLUMNS, UsageQuery

MAX_WINDOW_S = 3650 * 86_400
MAX_LIMIT = 1000
DEFAULT_LIMIT = 50

OUTCOMES = ("ok", "client_left", *ERROR_CLASSES)

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # Every version of Prometheus reads it, colons included.
_SCOPE: dict[str, Schema] = {
    "model_name": STRING,
    "replica": STRING,
    "window": {"type": "number", "exclusiveMinimum": 0, "maximum": MAX_WINDOW_S},
    "until": {"anyOf": [{"type": "number"}, {"type": "string", "format": "date-time"}]},
}
_SELECTION: dict[str, Schema] = {
    "order": {"enum": list(ORDERS)},
    "outcome": {"enum": list(OUTCOMES)},
    "limit": {"type": "integer", "minimum": 1, "maximum": MAX_LIMIT},
}
_DAY: Schema = {"type": "string", "format": "date"}
_USAGE: dict[str, Schema] = {"key_name": STRING, "model_name": STRING, "since": _DAY, "until": _DAY, "by": STRING}
_Choice = TypeVar("_Choice", bound=str)

# There is one thread, so that no number of open dashboards can take more than one core, or a request's thread.
_reporter = ThreadPoolExecutor(1, "tokenmill-stats")


def is_monitoring(path: str) -> bool:
    """Tells whether the path belongs to these routes, which in a cluster no replica answers."""
    return path.removeprefix("/").partition("/")[0] in ("metrics", "stats", "dashboard", "admin")


async def metrics(raw: RawRequest) -> Response:
    replica = raw.query_params.get("replica") or None
    text = await run_in_threadpool(raw.app.state.telemetry.metrics, replica, viewer_of(raw))
    return Response(text, media_type=_METRICS_TYPE)


async def stats(raw: RawRequest) -> Response:
    scope = _scope(raw)
    return await _answer(raw, lambda reports: reports.stats(scope))


async def series(raw: RawRequest) -> Response:
    scope = _scope(raw)
    return await _answer(raw, lambda reports: reports.series(scope))


async def usage(raw: RawRequest) -> Response:
    _refuse_unknown(raw, tuple(_USAGE))
    given, own_name = raw.query_params, viewer_of(raw).key_name
    key_name = given.get("key_name") or own_name
    if own_name not in (None, key_name):
        raise HttpError(403, "admin_key_required", "A key reads only its own usage. The admin key reads everyone's.")
    by = (given.get("by") or ",".join(COLUMNS)).split(",")
    if not COLUMNS.keys() >= set(by):
        raise InvalidRequestError(f"by must be one or more of {', '.join(COLUMNS)}, joined by commas.", param="by")
    since, until = _day(raw, "since") or date.min, _day(raw, "until") or date.max
    query = UsageQuery(key_name, given.get("model_name") or None, since, until, by)
    return await _answer(raw, lambda _: raw.app.state.telemetry.ledger.report(query))


async def list_requests(raw: RawRequest) -> Response:
    scope = _scope(raw, *_SELECTION)
    order = _choice(raw, "order", ORDERS) or "recent"
    outcome = _choice(raw, "outcome", OUTCOMES)
    limit = _limit(raw)
    return await _answer(raw, lambda reports: reports.requests(scope, order, outcome, limit))


async def one_request(raw: RawRequest) -> Response:
    def find(reports: Reports) -> Document:
        if found := reports.request(raw.path_params["request_id"]):
            return found
        message = (
            f"No request has this id. Give all of it, or its last {SHORT_ID_CHARS} characters or more. "
            "The request may also still be running, or be older than the history."
        )
        raise HttpError(404, "request_not_found", message)

    return await _answer(raw, find)


async def _answer(raw: RawRequest, ask: Callable[[Reports], Document]) -> Response:
    reports = raw.app.state.telemetry.reports
    body = await asyncio.wrap_future(_reporter.submit(lambda: json.dumps(ask(reports), separators=(",", ":"))))
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})


def _scope(raw: RawRequest, *also_accepted: str) -> Scope:
    _refuse_unknown(raw, (*_SCOPE, *also_accepted))
    query = raw.query_params
    window_s = _number(query.get("window") or DEFAULT_WINDOW_S)
    if not 0 < window_s <= MAX_WINDOW_S:
        raise InvalidRequestError(f"window must be a number of seconds above 0, up to {MAX_WINDOW_S}.", param="window")
    until = _instant(query["until"]) if query.get("until") else None
    return Scope(query.get("model_name") or None, window_s, until, query.get("replica") or None, viewer_of(raw))


def _refuse_unknown(raw: RawRequest, accepted: Sequence[str]) -> None:
    if unknown := [name for name in raw.query_params if name not in accepted]:
        raise InvalidRequestError(f"Unknown parameter {unknown[0]!r}. This route takes {', '.join(accepted)}.")


def _day(raw: RawRequest, name: str) -> date | None:
    try:
        return date.fromisoformat(text) if (text := raw.query_params.get(name)) else None
    except ValueError:
        raise InvalidRequestError(f"{name} must be a day such as 2030-01-31.", param=name) from None


def _instant(text: str) -> float:
    if math.isfinite(seconds := _number(text)):
        return seconds
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        message = "until must be seconds since the Unix epoch, or a time such as 2030-01-31T14:30:00Z."
        raise InvalidRequestError(message, param="until") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _limit(raw: RawRequest) -> int:
    limit = _number(raw.query_params.get("limit") or DEFAULT_LIMIT)
    if not (1 <= limit <= MAX_LIMIT and limit.is_integer()):
        raise InvalidRequestError(f"limit must be a whole number from 1 to {MAX_LIMIT}.", param="limit")
    return int(limit)


def _choice(raw: RawRequest, name: str, accepted: tuple[_Choice, ...]) -> _Choice | None:
    if not (value := raw.query_params.get(name)):
        return None
    if value not in accepted:
        raise InvalidRequestError(f"{name} must be one of {', '.join(accepted)}.", param=name)
    return accepted[accepted.index(value)]


def _number(value: str | float) -> float:
    """Gives NaN for a text that is no number, which then fails every range check."""
    try:
        return float(value)
    except ValueError:
        return math.nan


OPERATIONS = [
    Operation(
        "GET", "/metrics", "Get Prometheus metrics", metrics, query={"replica": STRING}, media_types=("text/plain",)
    ),
    Operation("GET", "/stats", "Get the figures of a time window", stats, query=_SCOPE),
    Operation("GET", "/stats/series", "Get the figures over time", series, query=_SCOPE),
    Operation("GET", "/stats/usage", "Get the usage by day, key and model", usage, query=_USAGE),
    Operation("GET", "/stats/requests", "List single requests", list_requests, "admin", query=_SCOPE | _SELECTION),
    Operation("GET", "/stats/requests/{request_id:path}", "Get one request's record", one_request, "admin"),
]
