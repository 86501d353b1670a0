"""Percentiles and rates. The server and the load tester both use this module, so their figures compare."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}


def nearest_rank(ordered: Sequence[float], quantile: float) -> float:
    """x(⌈q·n⌉) of samples in ascending order: always a real sample, never an interpolation."""
    return ordered[max(1, math.ceil(_exact(quantile) * len(ordered))) - 1]


def samples_needed(quantile: float) -> int:
    """With fewer samples than this, the percentile is simply the largest of them."""
    return math.ceil(1 / (1 - _exact(quantile)))


@cache
def _exact(quantile: float) -> Fraction:
    # In floating point 0.07 * 100 is 7.000000000000001, whose ceiling is a rank too high.
    return Fraction(str(quantile))


@dataclass(frozen=True)
class Distribution:
    """A summary of samples. With none, every figure but `count` is None."""

    count: int = 0
    mean: float | None = None
    min: float | None = None
    max: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    unreliable: tuple[str, ...] = tuple(PERCENTILES)  # percentiles that rest on too few samples


def summarize(samples: Iterable[float]) -> Distribution:
    ordered = sorted(samples)
    if not ordered:
        return Distribution()
    p50, p95, p99 = (nearest_rank(ordered, quantile) for quantile in PERCENTILES.values())
    thin = tuple(name for name, quantile in PERCENTILES.items() if len(ordered) < samples_needed(quantile))
    return Distribution(len(ordered), math.fsum(ordered) / len(ordered), ordered[0], ordered[-1], p50, p95, p99, thin)


def throughput(num_tokens: int, start_s: float, end_s: float) -> float | None:
    """Tokens per second, or None if no time passed."""
    return num_tokens / (end_s - start_s) if end_s > start_s else None
