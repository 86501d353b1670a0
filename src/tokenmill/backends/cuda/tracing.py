"""A step's time by op. Probes between the ops slow a step down, so few steps have them.

Every step's whole time is measured, and is shared out as in the last probed step of its kind.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.backend import OpTrace

_PROBE_EVERY = 128


class Tracer:
    def __init__(self) -> None:
        self._steps: Counter[Hashable] = Counter()
        self._shares: dict[Hashable, NDArray[np.float64]] = {}
        self._names: Sequence[str] = []
        self._seconds: NDArray[np.float64] = np.empty(0)
        self._excerpts: list[list[float]] = []

    def is_due(self, kind: Hashable) -> bool:
        """Counts a step. The second of a kind is probed too, since the first may have compiled kernels."""
        self._steps[kind] += 1
        return kind not in self._shares or self._steps[kind] % _PROBE_EVERY == 2

    def note(self, kind: Hashable, names: Sequence[str], seconds: float, probes: NDArray[np.int64] | None) -> None:
        self._excerpts = []
        if probes is not None:
            laps = np.diff(probes[: len(names) + 1, 0]).clip(1)
            self._shares[kind] = laps / laps.sum()
            self._excerpts = probes[1:-1, 1:].view(np.float32).tolist()
        self._names, self._seconds = names, self._shares[kind] * seconds

    def traces(self) -> list[OpTrace]:
        excerpts = self._excerpts + [[]] * len(self._names)
        return [*map(OpTrace, self._names, self._seconds.tolist(), excerpts)]
