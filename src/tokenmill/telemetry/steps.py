"""Reports where the time of an engine step goes, op by op."""

import json
from collections import Counter

from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.sampler import STEP_KINDS
from tokenmill.telemetry.selection import Selection

# Only this many of the newest samples are read. More would cost the server time and hardly change the result.
MAX_SAMPLES = 1800
OUTSIDE_OPS = "outside_ops"

_COLUMNS = ", ".join(f"{kind}_steps, {kind}_seconds" for kind in STEP_KINDS)


def steps(selection: Selection) -> list[Document]:
    """Returns a profile for each kind of step that the selected model ran while its ops were being timed."""
    newest = f"{selection.samples} AND op_seconds IS NOT NULL ORDER BY end_unix DESC LIMIT {MAX_SAMPLES}"
    rows = selection.rows(f"SELECT {_COLUMNS}, op_seconds FROM {newest}")
    timed = [(row, json.loads(row["op_seconds"])) for row in rows]
    by_kind = {kind: [(row, ops[kind]) for row, ops in timed if kind in ops] for kind in STEP_KINDS}
    return [
        {"model_name": selection.model_name, "kind": kind, **_profile(kind, samples)}
        for kind, samples in by_kind.items()
        if samples
    ]


def _profile(kind: str, samples: list[tuple[Document, dict[str, float]]]) -> Document:
    by_op: Counter[str] = Counter()
    for _, ops in samples:
        by_op.update(ops)
    count = sum(row[f"{kind}_steps"] for row, _ in samples)
    # The ops of workers that run side by side can add up to more than the step.
    seconds = max(by_op.total(), sum(row[f"{kind}_seconds"] for row, _ in samples))
    parts = [*by_op.most_common(), (OUTSIDE_OPS, seconds - by_op.total())]

    def per_step_ms(part_s: float) -> float | None:
        return round(1000 * part_s / count, 4) if count else None

    return {
        "count": count,
        "seconds": round(seconds, 6),
        "mean_ms": per_step_ms(seconds),
        "ops": [{"op": op, "mean_ms": per_step_ms(part), "share": part / seconds} for op, part in parts if part > 0],
    }
