"""Counts samples in buckets. Unlike prometheus_client's histogram, this one takes all of a request's gaps at once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

# These bounds are in seconds, and each list reaches from a fast GPU to a slow CPU. No bound is over 2.5 times the one
# before. Prometheus interpolates inside a bucket, so that ratio limits how wrong a percentile can be.
# fmt: off
FIRST_TOKEN_BOUNDS = (
    0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75,
    1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560,
)
GAP_BOUNDS = (
    0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.035, 0.05, 0.075,
    0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
REQUEST_BOUNDS = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8,
    1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 3840, 7680,
)
# fmt: on
STEP_TOKEN_BOUNDS = tuple(2**power for power in range(15))
CHOICE_BOUNDS = (1, 2, 5, 10, 20)


def token_bounds(max_context: int) -> tuple[int, ...]:
    """Returns 1, 2, 5, 10, 20, 50 and so on, up to the first bound that holds a whole context."""
    series = [step * 10**power for power in range(len(str(max_context)) + 1) for step in (1, 2, 5)]
    num_too_small = sum(bound < max_context for bound in series)
    return tuple(series[: num_too_small + 1])


class Histogram:
    """Counts a sample that equals a bound in that bound's bucket, as Prometheus's `le` requires.

    It is not thread-safe, so its owner must hold a lock.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = np.array(bounds, np.float64)
        self._counts = np.zeros(len(bounds) + 1, np.int64)  # The last bucket has no upper bound.
        self.sum = 0.0

    def observe(self, samples: ArrayLike, repeats: ArrayLike = 1) -> None:
        """Takes one sample or many; `repeats` says how often each occurred."""
        np.add.at(self._counts, self._bounds.searchsorted(np.asarray(samples)), repeats)
        self.sum += float(np.multiply(samples, repeats).sum())

    def cumulative(self) -> list[tuple[float, int]]:
        """Returns each bucket's upper bound with the number of samples up to it. The last bound is infinity."""
        return list(zip([*self._bounds.tolist(), np.inf], self._counts.cumsum().tolist(), strict=True))
