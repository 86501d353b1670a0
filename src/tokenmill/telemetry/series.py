"""Merges the samples of a window into few enough points to draw."""

import math

from tokenmill.telemetry.documents import MEMORY_USES, Document
from tokenmill.telemetry.sampler import SAMPLE_INTERVAL_S
from tokenmill.telemetry.selection import Selection

MAX_POINTS = 120

# A level shows its peak, so that a short spike survives a long window. A rate shows its mean.
_LEVELS = (
    "running", "pending", "swapped", "gpu_kv_cache_percent", "cpu_kv_cache_percent",
    "gpu_memory_used_bytes", "gpu_memory_total_bytes",
)  # fmt: skip
_RATES = ("prompt_tokens_per_s", "generation_tokens_per_s", "gpu_utilization_percent")
_MEMORY = {use: f"memory_{use}_bytes" for use in MEMORY_USES}
_POINT_COLUMNS = ", ".join(
    [
        "round(min(start_unix), 3) AS start_unix, round(max(end_unix), 3) AS end_unix, count(*) AS samples",
        *(f"round(max({name}), 2) AS {name}" for name in _LEVELS),
        *(f"round(sum({name} * (end_unix - start_unix)) / sum(end_unix - start_unix), 2) AS {name}" for name in _RATES),
    ]
)
# Over replicas, percentages are averaged and the rest is added. A replica with two samples in a second counts once.
_REPLICAS = "* max(1, count(DISTINCT replica))"
_CLUSTER_COLUMNS = ", ".join(
    f"avg({name}) {'' if name.endswith('_percent') else _REPLICAS} AS {name}"
    for name in (*_LEVELS, *_RATES, *_MEMORY.values())
)


def series(selection: Selection) -> Document:
    """Returns one model's points, as a list of values for each key, and its memory use in the last sample."""
    samples = _cluster_samples(selection) if len(selection.replicas()) > 1 else selection.samples
    # The intervals are counted from the epoch, so that a point keeps its value while the window slides.
    grouped = f"{samples} GROUP BY CAST(end_unix / :step_s AS INTEGER) ORDER BY 2"
    points = selection.columns(f"SELECT {_POINT_COLUMNS} FROM {grouped}", step_s=point_seconds(selection))
    uses = ", ".join(f"CAST({column} AS INTEGER) AS {use}" for use, column in _MEMORY.items())
    last = selection.rows(f"SELECT {uses} FROM {samples} ORDER BY end_unix DESC LIMIT 1")
    return {"model_name": selection.model_name, "points": points, "memory_bytes": last[0] if last else None}


def _cluster_samples(selection: Selection) -> str:
    """Returns a subquery that merges the replicas' samples of each second into one.

    A peak is then the whole cluster's at one moment, and not a sum of peaks from different moments.
    """
    span = "min(start_unix) AS start_unix, max(end_unix) AS end_unix"
    # The last second is left out, because some replicas have yet to report it.
    whole_seconds = f"{selection.samples} AND end_unix < CAST(:end AS INTEGER)"
    return f"(SELECT {span}, {_CLUSTER_COLUMNS} FROM {whole_seconds} GROUP BY CAST(end_unix AS INTEGER))"


def point_seconds(selection: Selection) -> float:
    """Returns how many seconds each point covers, so that the window has about `MAX_POINTS` at most."""
    intervals = round(selection.end_unix - selection.start_unix) / SAMPLE_INTERVAL_S
    return SAMPLE_INTERVAL_S * max(1, math.ceil(intervals / MAX_POINTS))
