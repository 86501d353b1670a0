"""Tracks the least, greatest and mean time of each stage of an answer from documents, per model and since start."""

import threading
from collections import Counter
from collections.abc import Mapping

from tokenmill.types.observation import RETRIEVAL_TIMINGS, Timing


class RunningTimings:
    """Keeps only running figures, so its size does not grow with traffic. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._timings: dict[str, dict[str, Timing]] = {}

    def add(self, model_name: str, seconds: Mapping[str, float]) -> dict[str, Timing]:
        """Counts one answer and returns the model's timings, with that answer included.

        A stage that `seconds` leaves out counts as having taken no time.
        """
        if unknown := seconds.keys() - set(RETRIEVAL_TIMINGS):
            raise KeyError(f"No such timing: {', '.join(sorted(unknown))}")
        with self._lock:
            self._counts[model_name] += 1
            count, earlier = self._counts[model_name], self._timings.get(model_name, {})
            timings = {name: _updated(earlier.get(name), seconds.get(name, 0.0), count) for name in RETRIEVAL_TIMINGS}
            self._timings[model_name] = timings
        return timings


def _updated(earlier: Timing | None, current: float, count: int) -> Timing:
    if earlier is None:
        return Timing(current, current, current, current)
    mean = earlier.mean + (current - earlier.mean) / count
    return Timing(current, min(earlier.min, current), max(earlier.max, current), mean)
