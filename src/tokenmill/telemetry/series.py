"""Samples over time, merged into few enough points to draw."""

import math

from tokenmill.telemetry.documents import MEMORY_USES, Document
from tokenmill.telemetry.sampler import SAMPLE_INTERVAL_S
from tokenmill.telemetry.selection import Selection

MAX_POINTS = 120

# A level shows its peak, so that a short spike survives a long window. A rate shows its mean.
_LEVELS = ("running", "pending", "swapped", "gpu_kv_cache_percent", "cpu_kv_cache_percent")
_RATES = ("prompt_tokens_per_s", "generation_tokens_per_s")
_COLUMNS = ", ".join(
    [
        "round(min(start_unix), 3) AS start_unix, round(max(end_unix), 3) AS end_unix, count(*) AS samples",
        *(f"round(max({name}), 2) AS {name}" for name in _LEVELS),
        *(f"round(sum({name} * (end_unix - start_unix)) / sum(end_unix - start_unix), 2) AS {name}" for name in _RATES),
    ]
)


def series(selection: Selection) -> Document:
    """One model's points, as a list per key, and its memory in the last sample."""
    step_s = point_seconds(selection)
    # Steps are counted from the epoch, so that a point keeps its value while the window slides.
    step = "CAST(end_unix / :step_s AS INTEGER)"
    points = selection.columns(f"SELECT {_COLUMNS} FROM {selection.samples} GROUP BY {step} ORDER BY 2", step_s=step_s)
    uses = ", ".join(f"memory_{use}_bytes AS {use}" for use in MEMORY_USES)
    last = selection.rows(f"SELECT {uses} FROM {selection.samples} ORDER BY end_unix DESC LIMIT 1")
    return {"model_name": selection.model_name, "points": points, "memory_bytes": last[0] if last else None}


def point_seconds(selection: Selection) -> float:
    intervals = round(selection.end_unix - selection.start_unix) / SAMPLE_INTERVAL_S
    return SAMPLE_INTERVAL_S * max(1, math.ceil(intervals / MAX_POINTS))
