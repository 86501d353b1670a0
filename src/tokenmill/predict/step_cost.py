"""How long a step takes, as a function of what is in it, and how that function is fitted to timings.

A step has three kinds of work. The products of the layers follow the number of tokens, and the head and the sampling
follow the number of output rows. Both wait for memory at first and for arithmetic later, and experts bend the curve
again, so they are interpolated between measured points. Attention and recurrences are linear in a few counts.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from operator import mul
from statistics import fmean

import numpy as np

Span = tuple[int, int]  # A step computes a span of each sequence, given as the first position and the number of tokens.


@dataclass(frozen=True)
class Curve:
    """Runs straight between its points, and past the last one at that point's cost for each row."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]

    @classmethod
    def through(cls, timings: Iterable[tuple[int, float]]) -> "Curve":
        by_rows = defaultdict[int, list[float]](list, {0: [0.0]})
        for rows, seconds in timings:
            by_rows[rows].append(seconds)
        return cls(tuple(sorted(by_rows)), tuple(fmean(by_rows[rows]) for rows in sorted(by_rows)))

    def scaled(self, factor: float) -> "Curve":
        return replace(self, seconds=tuple(each * factor for each in self.seconds))

    def at(self, rows: int) -> float:
        if rows >= self.rows[-1]:
            return self.seconds[-1] * rows / self.rows[-1]
        above = max(1, bisect_left(self.rows, rows))
        fraction = (rows - self.rows[above - 1]) / (self.rows[above] - self.rows[above - 1])
        return self.seconds[above - 1] + fraction * (self.seconds[above] - self.seconds[above - 1])


@dataclass(frozen=True)
class MixerCost:
    """The cost of the layers of one cache group."""

    window: int | None  # A query sees this many keys at most. That is 0 for a recurrence, and None without a limit.
    rates_s: tuple[float, ...]  # These are the seconds for each of the things that `mixer_counts` counts.
    block_copy_s: float = 0.0

    @classmethod
    def fit(
        cls, window: int | None, timings: Sequence[tuple[Sequence[Span], float]], block_copy_s: float = 0.0
    ) -> "MixerCost":
        """Finds the rates with the least relative error. None may be negative, or a longer context could save time."""
        counts = np.array([np.divide(mixer_counts(spans, window), seconds) for spans, seconds in timings])
        columns, ones = range(counts.shape[1]), np.ones(len(counts))
        fits = []
        for chosen in (list(each) for size in columns for each in combinations(columns, size + 1)):
            rates = np.zeros(len(columns))
            rates[chosen] = np.linalg.lstsq(counts[:, chosen], ones, rcond=None)[0]
            if rates.min() >= 0:
                fits.append((float(np.square(counts @ rates - ones).sum()), tuple(rates.tolist())))
        return cls(window, min(fits)[1], block_copy_s)

    def seconds(self, spans: Sequence[Span]) -> float:
        return float(sum(map(mul, self.rates_s, mixer_counts(spans, self.window))))


def mixer_counts(spans: Sequence[Span], window: int | None) -> tuple[int, ...]:
    """Counts the steps, the sequences, the tokens, the keys that are read, and the pairs of a query and a key."""
    tokens = keys = pairs = 0
    for first, count in spans:
        tokens += count
        if window is None or first + count <= window:
            keys += first + count
            pairs += count * first + count * (count + 1) // 2
        elif window:
            growing = max(0, window - first)  # These queries still see back to the start.
            keys += min(first + count, window + count - 1)
            pairs += growing * first + growing * (growing + 1) // 2 + (count - growing) * window
    return 1, len(spans), tokens, keys, pairs


@dataclass(frozen=True)
class StepCost:
    tokens: Curve
    outputs: Curve
    mixers: tuple[MixerCost, ...]  # Each cache group has one.

    def seconds(self, spans: Sequence[Span], outputs: int) -> float:
        seconds = self.tokens.at(sum([count for _, count in spans])) + self.outputs.at(outputs)
        for mixer in self.mixers:
            seconds += mixer.seconds(spans)
        return seconds

    def copy_seconds(self, blocks_by_group: Mapping[int, int]) -> float:
        return sum(self.mixers[group].block_copy_s * blocks for group, blocks in blocks_by_group.items())

    def with_mixers_of(self, later: "StepCost") -> "StepCost":
        """Takes the mixers of a timing with another type of cache, less the drift that its products show."""
        drift = sum(later.tokens.seconds) / sum(self.tokens.seconds)
        return replace(self, mixers=later.with_layers_scaled(1 / drift).mixers)

    def with_layers_scaled(self, factor: float) -> "StepCost":
        """Gives the cost of a model with the same head, and `factor` times the layers."""
        mixers = (replace(mixer, rates_s=tuple(each * factor for each in mixer.rates_s)) for mixer in self.mixers)
        return StepCost(self.tokens.scaled(factor), self.outputs, tuple(mixers))

    def scaled(self, factor: float) -> "StepCost":
        return replace(self.with_layers_scaled(factor), outputs=self.outputs.scaled(factor))
