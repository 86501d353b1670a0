"""Where the steps' time goes, op by op."""

from collections import defaultdict

from tokenmill.ops.backend import ModelRunner

_READING_EVERY_S = 0.25  # The traces are read after this much stepping. A reading costs about a thousandth of that.


class OpTimes:
    """Reads a step's traces now and then, and divides the time since the last reading as that step did its own."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._seconds: dict[str, defaultdict[str, float]] = {}
        self._undivided_s: defaultdict[str, float] = defaultdict(float)

    def observe(self, phase: str, seconds: float) -> None:
        self._undivided_s[phase] += seconds
        if (self._undivided_s[phase] < _READING_EVERY_S and phase in self._seconds) or not seconds:
            return
        steps, by_op = self._undivided_s.pop(phase) / seconds, self._seconds.setdefault(phase, defaultdict(float))
        for trace in self._runner.traces():
            by_op[trace.name] += trace.seconds * steps

    def add(self, phase: str, name: str, seconds: float) -> None:
        """Counts work that is no op of the model's graph."""
        self._seconds.setdefault(phase, defaultdict(float))[name] += seconds

    def totals(self) -> dict[str, dict[str, float]]:
        return {phase: dict(by_op) for phase, by_op in self._seconds.items()}
