"""Splits an answer's time among its steps."""

from collections import defaultdict
from collections.abc import Mapping

from tokenmill.types.timeline import Timeline, now

MODEL_STEPS = ("queue", "prefill", "decode")


class Stopwatch:
    """Each lap begins where the last one ended, so no time goes unexplained."""

    def __init__(self, started: float) -> None:
        self._started = self._lap_started = started
        self._seconds: defaultdict[str, float] = defaultdict(float)

    def lap(self, *steps: str, parts: Mapping[str, float] | None = None, until: float | None = None) -> None:
        """The lap counts in full for each of `steps`. `parts` lay inside it, and were timed by others."""
        seconds_by_step = dict.fromkeys(steps, self._advance(until))
        seconds_by_step.update(parts or {})
        for step, seconds in seconds_by_step.items():
            self._seconds[step] += seconds

    def lap_shared(self, timelines: list[Timeline]) -> None:
        """Ends a lap in which generations ran side by side. It is divided among the steps as their own time was."""
        stages = [timeline.stages() for timeline in timelines]
        weights = {step: sum(each[step] for each in stages) for step in MODEL_STEPS}
        seconds = self._advance(None)
        for step, weight in weights.items():
            self._seconds[step] += seconds * weight / (sum(weights.values()) or 1)

    def finish(self, timeline: Timeline) -> dict[str, float]:
        """Gives the seconds of each step. It takes the timeline of the generation that wrote the answer."""
        self.lap("create_prompt", until=timeline.queued)
        self.lap("queue", until=timeline.scheduled)
        if timeline.tokens:
            self.lap("prefill", until=timeline.tokens[0])
            self.lap("decode", until=timeline.tokens[-1])
        self.lap("process_raw_response")
        return {**self._seconds, "overall": self._lap_started - self._started}

    def _advance(self, until: float | None) -> float:
        """Ends the lap, now or at `until`, and gives its length. The clock never goes back."""
        began = self._lap_started
        self._lap_started = max(began, now() if until is None else until)
        return self._lap_started - began
