"""Computes the latency, throughput, errors and workload of one selection.

The heavy parts are SQLite's scans and NumPy's sorts. Both release the GIL, so the engine keeps its pace.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from tokenmill.errors import ERROR_CLASSES
from tokenmill.stats import PERCENTILES, Distribution, nearest_rank, samples_needed, throughput
from tokenmill.telemetry.database import GAP_DTYPE
from tokenmill.telemetry.documents import Document
from tokenmill.telemetry.selection import Selection
from tokenmill.types.timeline import STAGES

MAX_REQUESTS = 20_000
MAX_GAPS = 2_000_000
MAX_SAMPLERS = 8

_SAMPLES_NEEDED = {name: samples_needed(quantile) for name, quantile in PERCENTILES.items()}
_SETUP_KEYS = ("weights", "kv_cache", "device", "hardware", "instruction_set", "threads")
_COLUMNS = ", ".join(
    [
        "started_unix, ended_unix, end_to_end_ms, ttft_ms",
        "prompt_tokens, cached_tokens, output_tokens, concurrency, sampler, drafted_tokens, accepted_tokens",
        *(f"{stage}_ms" for stage in STAGES),
    ]
)


def figures(selection: Selection) -> Document:
    counts = dict(selection.execute(f"SELECT outcome, count(*) FROM {selection.requests} GROUP BY outcome").fetchall())
    newest = f"FROM {selection.requests} AND outcome = 'ok' ORDER BY ended_unix DESC LIMIT {MAX_REQUESTS}"
    covered = _within_gap_bound(selection.columns(f"SELECT {_COLUMNS} {newest}"))
    num_covered = len(covered["ended_unix"])
    gaps_ms = bytearray()
    for (blob,) in selection.execute(f"SELECT gaps_ms {newest}").fetchmany(num_covered or 1):
        gaps_ms += blob
    return {
        **_outcomes(counts),
        "coverage": {
            "requests": num_covered,
            "complete": num_covered == counts.get("ok", 0),
            "start_unix": min(covered["started_unix"], default=None),
            "end_unix": max(covered["ended_unix"], default=None),
        },
        "latency_ms": {
            "ttft": distribution([value for value in covered["ttft_ms"] if value is not None]),
            "inter_token": distribution(np.frombuffer(gaps_ms, GAP_DTYPE)),
            "end_to_end": distribution(covered["end_to_end_ms"]),
        },
        "stages_ms": {stage: distribution(covered[f"{stage}_ms"]) for stage in STAGES},
        "throughput": _throughput(covered),
        "workload": _workload(covered, selection.loads()),
    }


def distribution(samples: ArrayLike, decimals: int = 3) -> Document:
    """Returns the same figures as `stats.summarize`, rounded.

    It sorts with NumPy, because sorting Python objects would hold the GIL and stall the engine.
    """
    ordered = np.sort(samples)
    if not len(ordered):
        return asdict(Distribution())
    ranked = cast(Sequence[float], ordered)
    values = {"mean": ordered.mean(dtype=np.float64), "min": ordered[0], "max": ordered[-1]}
    values |= {name: nearest_rank(ranked, quantile) for name, quantile in PERCENTILES.items()}
    return {
        "count": len(ordered),
        **{name: round(value.item(), decimals) for name, value in values.items()},
        "unreliable": tuple(name for name, needed in _SAMPLES_NEEDED.items() if len(ordered) < needed),
    }


def _within_gap_bound(newest_first: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Drops the oldest requests until at most `MAX_GAPS` gaps between tokens are left.

    Whole requests are dropped, so that every figure describes the same requests. The newest always stays.
    """
    tokens_so_far = np.cumsum(newest_first["output_tokens"])
    count = max(1, int(np.searchsorted(tokens_so_far, MAX_GAPS, side="right")))
    return {name: column[:count] for name, column in newest_first.items()}


def _outcomes(counts: Mapping[str, int]) -> Document:
    total = sum(counts.values())

    def with_rate(count: int) -> Document:
        return {"count": count, "rate": count / total if total else 0.0}

    errors = {name: with_rate(counts.get(name, 0)) for name in ERROR_CLASSES}
    failed = sum(error["count"] for error in errors.values())
    return {
        "requests": {
            "total": total,
            "ok": counts.get("ok", 0),
            "failed": failed,
            "client_left": counts.get("client_left", 0),
        },
        "error_rate": with_rate(failed)["rate"],
        "errors": errors,
    }


def _throughput(covered: Mapping[str, Sequence[Any]]) -> Document:
    start_unix, end_unix = min(covered["started_unix"], default=0.0), max(covered["ended_unix"], default=0.0)
    output_tokens, prompt_tokens = sum(covered["output_tokens"]), sum(covered["prompt_tokens"])
    return {
        "seconds": end_unix - start_unix,
        "output_tokens": output_tokens,
        "output_tokens_per_s": throughput(output_tokens, start_unix, end_unix),
        "prompt_tokens": prompt_tokens,
        "prompt_tokens_per_s": throughput(prompt_tokens, start_unix, end_unix),
    }


def _workload(covered: Mapping[str, Sequence[Any]], loads: Sequence[Document]) -> Document:
    prompt_tokens, cached_tokens = sum(covered["prompt_tokens"]), sum(covered["cached_tokens"])
    drafted_tokens, accepted_tokens = sum(covered["drafted_tokens"]), sum(covered["accepted_tokens"])
    samplers = Counter(covered["sampler"])
    commonest = {name: count for name, count in samplers.most_common(MAX_SAMPLERS) if name}
    if others := samplers.total() - sum(commonest.values()):
        commonest["other"] = others
    setups = dict.fromkeys(
        (info["name"], *(info[key] for key in _SETUP_KEYS), len(set(info.get("gpu_uuids", ())))) for info in loads
    )
    return {
        **{name: distribution(covered[name]) for name in ("prompt_tokens", "output_tokens", "concurrency")},
        "samplers": commonest,
        "cached_tokens": cached_tokens,
        "cache_hit_rate": cached_tokens / prompt_tokens if prompt_tokens else None,
        "drafted_tokens": drafted_tokens,
        "accepted_tokens": accepted_tokens,
        "acceptance_rate": accepted_tokens / drafted_tokens if drafted_tokens else None,
        "setups": [dict(zip(("model_name", *_SETUP_KEYS, "gpus"), setup, strict=True)) for setup in setups],
    }
