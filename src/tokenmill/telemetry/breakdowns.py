"""Breaks down where the requests' time went and why requests failed.

The dashboard and the diagnosis both take these figures from here, so that they always agree.
"""

from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection
from tokenmill.types.timeline import STAGES

# A refusal takes no time, and many of them would hide how long the other requests took.
ACCEPTED = "outcome NOT IN ('validation', 'overload')"

_MEANS = ", ".join(f"round(avg({name}_ms), 3) AS {name}" for name in ("end_to_end", *STAGES))

# `messages[3].content` counts as `messages`. The rest of a path may be a client's own words, which only records show.
_TOP_LEVEL_FIELD = "substr(error_param, 1, min(instr(error_param || '.', '.'), instr(error_param || '[', '[')) - 1)"


def time_spent(selection: Selection) -> Document | None:
    """Returns the mean time in each stage over one model's accepted requests, or None if there were none.

    Requests that timed out or whose client left count too, since they are often those that waited longest.
    """
    (means,) = selection.rows(f"SELECT count(*) AS requests, {_MEANS} FROM {selection.requests} AND {ACCEPTED}")
    requests = means.pop("requests")
    return {"model_name": selection.model_name, "requests": requests, "mean_ms": means} if requests else None


def failure_causes(selection: Selection, *, only_without_model: bool = False) -> list[Document]:
    """Counts the requests that failed with each error code and field, and returns the commonest first."""
    failed = f"{selection.requests} AND outcome NOT IN ('ok', 'client_left')"
    if only_without_model:
        failed += " AND model_name IS NULL"
    return selection.rows(
        f"SELECT outcome, error_code, {_TOP_LEVEL_FIELD} AS error_param, count(*) AS count FROM {failed} "
        "GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2, 3"
    )
