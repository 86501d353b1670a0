"""The least, greatest and mean time of each step of an answer from documents, per model and since start."""

import threading
from collections import Counter
from collections.abc import Mapping

from tokenmill.types.observation import RETRIEVAL_TIMINGS, Timing


class RunningTimings:
    """Safe from any thread. Its size does not grow with traffic."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._timings: dict[str, dict[str, Timing]] = {}

    def add(self, model_name: str, seconds: Mapping[str, float]) -> dict[str, Timing]:
        """Counts one answer, and gives its timings with that answer included. A step that is left out took no time."""
        if unknown := seconds.keys() - set(RETRIEVAL_TIMINGS):
            raise KeyError(f"No such timing: {', '.join(sorted(unknown))}")
        with self._lock:
            self._counts[model_name] += 1
            count, earlier = self._counts[model_name], self._timings.get(model_name, {})
            timings = {name: _next(earlier.get(name), seconds.get(name, 0.0), count) for name in RETRIEVAL_TIMINGS}
            self._timings[model_name] = timings
        return timings


def _next(earlier: Timing | None, current: float, count: int) -> Timing:
    if earlier is None:
        return Timing(current, current, current, current)
    mean = earlier.mean + (current - earlier.mean) / count
    return Timing(current, min(earlier.min, current), max(earlier.max, current), mean)
