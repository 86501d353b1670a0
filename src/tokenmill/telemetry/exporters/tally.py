"""Keeps counts and histograms of the requests that have finished since start, which the engine does not keep."""

import copy
import threading
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tokenmill.telemetry.exporters.histogram import (
    CHOICE_BOUNDS,
    FIRST_TOKEN_BOUNDS,
    GAP_BOUNDS,
    REQUEST_BOUNDS,
    Histogram,
    token_bounds,
)
from tokenmill.types.observation import (
    RATE_LIMITED,
    RETRIEVAL_TIMINGS,
    GpuReading,
    ModelInfo,
    Outcome,
    RequestRecord,
    Sample,
    Timing,
)
from tokenmill.types.request import FinishReason
from tokenmill.types.timeline import STAGES

NO_MODEL = ""  # All requests that named no served model share this label, so that a client cannot create new series.

Source = tuple[str, str | None]  # A source is a model's name and its replica.


class ModelTally:
    """Counts the requests that one model's engine accepted, however they ended."""

    def __init__(self, max_context: int) -> None:
        self._max_context = max_context
        self.prompt_tokens_per_s = 0.0
        self.generation_tokens_per_s = 0.0
        self.gpus: Sequence[GpuReading] = ()
        self.finish_reasons: Counter[FinishReason] = Counter()
        self.first_token = Histogram(FIRST_TOKEN_BOUNDS)
        self.gaps = Histogram(GAP_BOUNDS)
        self.mean_gap = Histogram(GAP_BOUNDS)
        self.end_to_end = Histogram(REQUEST_BOUNDS)
        self.inference = Histogram(REQUEST_BOUNDS)
        self.stages = {stage: Histogram(REQUEST_BOUNDS) for stage in STAGES}
        self.prompt_tokens = Histogram(token_bounds(max_context))
        self.output_tokens = Histogram(token_bounds(max_context))
        self.max_tokens = Histogram(token_bounds(max_context))
        self.choices = Histogram(CHOICE_BOUNDS)
        self.retrieval_steps = {name: Histogram(REQUEST_BOUNDS) for name in RETRIEVAL_TIMINGS}
        self.retrieval_timings: Mapping[str, Timing] = dict.fromkeys(RETRIEVAL_TIMINGS, Timing(0, 0, 0, 0))

    def add(self, record: RequestRecord) -> None:
        if record.outcome == "client_left":
            self.finish_reasons["abort"] += 1
        else:
            self.finish_reasons[record.finish_reason or "error"] += 1
        self._add_times(record)
        self._add_sizes(record)
        if record.retrieval:
            self.retrieval_timings = record.retrieval.timings
            for name, timing in record.retrieval.timings.items():
                self.retrieval_steps[name].observe(timing.current)

    def _add_times(self, record: RequestRecord) -> None:
        timeline = record.timeline
        stages = timeline.stages()
        for stage, seconds in stages.items():
            self.stages[stage].observe(seconds)
        self.end_to_end.observe(timeline.end_to_end_s)
        self.inference.observe(stages["prefill"] + stages["decode"])
        if timeline.ttft_s is not None:
            gaps = np.diff(timeline.tokens)
            self.first_token.observe(timeline.ttft_s)
            self.gaps.observe(gaps)
            self.mean_gap.observe(gaps.mean() if gaps.size else 0.0)

    def _add_sizes(self, record: RequestRecord) -> None:
        # The engine counts a prompt when it yields its first token or, for an encoder, when it ends. Counting by the
        # same rule here keeps the two totals equal.
        if record.output_tokens or record.finish_reason == "stop":
            self.prompt_tokens.observe(record.prompt_tokens)
        self.output_tokens.observe(record.output_tokens)
        room = max(1, self._max_context - record.prompt_tokens)
        asked = record.params.max_tokens if record.params else None
        self.max_tokens.observe(min(asked or room, room))
        self.choices.observe(record.choices)


class Tally:
    """Receives every record and sample for /metrics. It keeps only counts, so its size does not grow with traffic."""

    def __init__(self, models: Sequence[ModelInfo]) -> None:
        self._lock = threading.Lock()
        self._models: dict[Source, ModelTally] = {}
        self._outcomes: dict[Source, Counter[Outcome]] = {(NO_MODEL, None): Counter()}
        self._rate_limited: Counter[str] = Counter()  # It goes by the key's name.
        self.watch(models)

    def watch(self, models: Sequence[ModelInfo]) -> None:
        """Starts each model's counts at zero, unless it has them already."""
        with self._lock:
            for info in models:
                if (source := (info.name, info.replica)) not in self._models:
                    self._models[source] = ModelTally(info.max_context)
                    self._outcomes[source] = Counter()
                    self._outcomes.setdefault((NO_MODEL, info.replica), Counter())

    def forget(self, replica: str) -> None:
        with self._lock:
            self._models = {source: each for source, each in self._models.items() if source[1] != replica}
            self._outcomes = {source: each for source, each in self._outcomes.items() if source[1] != replica}

    def on_request(self, record: RequestRecord) -> None:
        source = (record.model_name or NO_MODEL, record.replica)
        with self._lock:
            # An unknown model or replica must not create a series, so it counts under the closest source that is known.
            candidates = (source, (NO_MODEL, record.replica), (NO_MODEL, None))
            known_source = next(each for each in candidates if each in self._outcomes)
            self._outcomes[known_source][record.outcome] += 1
            if record.error_code == RATE_LIMITED and record.key_name:
                self._rate_limited[record.key_name] += 1
            # A refusal takes no time, and would make an overloaded server's latency look good.
            if source in self._models and record.timeline.queued is not None:
                self._models[source].add(record)

    def on_sample(self, sample: Sample) -> None:
        with self._lock:
            model = self._models[sample.model_name, sample.replica]
            model.prompt_tokens_per_s = sample.prompt_tokens_per_s
            model.generation_tokens_per_s = sample.generation_tokens_per_s
            model.gpus = sample.gpus

    def close(self) -> None:
        """Does nothing, because Prometheus pulls the figures and so none wait to be sent."""

    def read(self) -> tuple[dict[Source, ModelTally], dict[Source, Counter[Outcome]]]:
        """Returns copies that were taken under the lock, so that a request is counted in all of them or in none."""
        with self._lock:
            return copy.deepcopy((self._models, self._outcomes))

    def rate_limited(self) -> dict[str, int]:
        with self._lock:
            return dict(self._rate_limited)
