"""Estimates how far a ratio of two figures could be off, by resampling each level's requests (a bootstrap).

Whole requests are drawn, since the gaps within one answer rise and fall together. This shows the noise within the
runs; what changes from one run to the next, such as a neighbour on the machine, takes repeated runs to see.
"""

import numpy as np
from numpy.typing import NDArray

from tokenmill.bench.analysis.samples import SAMPLES, answered, output_tokens
from tokenmill.bench.results import Level
from tokenmill.stats import PERCENTILES

RESAMPLES = 400
MIN_REQUESTS = 5


def ratio_interval(baseline: Level, other: Level, key: str, statistic: str | None) -> tuple[float, float] | None:
    """Returns the factors that turn the ratio into its 95% bounds, or None if there are too few samples."""
    random = np.random.default_rng(0)
    first, second = (_relative_draws(level, key, statistic, random) for level in (baseline, other))
    if first is None or second is None:
        return None
    low, high = np.quantile(second / first, [0.025, 0.975])
    return min(1.0, float(low)), max(1.0, float(high))


def _relative_draws(
    level: Level, key: str, statistic: str | None, random: np.random.Generator
) -> NDArray[np.float64] | None:
    """Returns the figure under each resampling, divided by the figure itself."""
    # At a given concurrency, a throughput is proportional to the requests' tokens over their time.
    sampled = {"output_tokens_per_s": "total_s", "system_tokens_per_s": "latency_s"}.get(key, key)
    rows = [(record, own) for record in answered(level.raw_requests) if (own := SAMPLES[sampled](record))]
    if len(rows) < MIN_REQUESTS or (statistic and statistic in getattr(level, key).unreliable):
        return None
    values = np.concatenate([own for _, own in rows])
    owners = np.repeat(np.arange(len(rows)), [len(own) for _, own in rows])
    order = np.argsort(values)
    values, owners = values[order], owners[order]
    tokens = np.array([output_tokens(record) or 0 for record, _ in rows])

    def figure(times_drawn: NDArray[np.int64]) -> float:
        weights = times_drawn[owners]
        if statistic in PERCENTILES:
            ranks = np.cumsum(weights)
            return float(values[np.searchsorted(ranks, PERCENTILES[statistic] * ranks[-1])])
        total = weights @ values
        return float(total / weights.sum() if statistic else times_drawn @ tokens / total)

    count = len(rows)
    draws = np.array(
        [figure(np.bincount(random.integers(count, size=count), minlength=count)) for _ in range(RESAMPLES)]
    )
    return draws / figure(np.ones(count, np.int64)) if draws.min() > 0 else None
