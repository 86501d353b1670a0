"""Fetches a Tokenmill server's own account of a level from `/stats`. Without access to that, the report has none."""

from typing import Any

from tokenmill.bench.client.discovery import pick
from tokenmill.bench.client.session import Session
from tokenmill.bench.results import Finding, ServerView

_NUMBER = (int, float)


async def server_clock(session: Session) -> float | None:
    """Returns the time by the server's clock, which cuts a level's window and need not agree with ours."""
    _, stats = await session.get(f"{session.target.root}/stats", {"window": "0.001"})
    now: float | None = pick(stats, _NUMBER, "window", "end_unix")
    return now


async def view_since(session: Session, model: str, start_unix: float) -> ServerView | None:
    if (end_unix := await server_clock(session)) is None:
        return None
    scope = {"model_name": model, "until": repr(end_unix), "window": repr(end_unix - start_unix)}
    _, stats = await session.get(f"{session.target.root}/stats", scope)
    if (requests := pick(stats, int, "requests", "total")) is None:
        return None
    _, series = await session.get(f"{session.target.root}/stats/series", scope)
    points = pick(series, dict, "series", 0, "points")
    clean = session.target.clean
    stages_ms = {name: pick(stage, _NUMBER, "mean") for name, stage in (pick(stats, dict, "stages_ms") or {}).items()}
    kv_percent = _peak(points, "gpu_kv_cache_percent")
    return ServerView(
        requests=requests,
        stages_s={clean(name): mean / 1000 for name, mean in stages_ms.items() if mean is not None},
        kv_usage_peak=None if kv_percent is None else kv_percent / 100,
        running_peak=_peak(points, "running"),
        waiting_peak=_peak(points, "pending"),
        diagnosis=[
            Finding(**{part: clean(pick(finding, str, part) or "") for part in ("title", "evidence", "advice")})
            for finding in pick(stats, list, "diagnosis") or []
        ],
    )


def _peak(points: Any, name: str) -> Any:
    """Returns the highest of a series, or None if the level was shorter than the server's sampling interval."""
    return max((value for value in pick(points, list, name) or [] if isinstance(value, _NUMBER)), default=None)
