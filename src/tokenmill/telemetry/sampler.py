"""Turns a model's running totals into one sample per interval."""

import time

from tokenmill.stats import throughput
from tokenmill.telemetry.documents import Document, sample_document
from tokenmill.types.observation import ObservedModel, Sample
from tokenmill.types.timeline import now

SAMPLE_INTERVAL_S = 1.0

_STORED_COUNTERS = ("preemptions", "swap_outs", "prefill_seconds", "decode_seconds", "decode_bytes")


class Sampler:
    def __init__(self, model: ObservedModel) -> None:
        self._model = model
        self._last = (model.snapshot(), now(), time.time())

    def take(self) -> tuple[Sample, Document]:
        """The sample since the previous call, and its row for the history."""
        before, start_s, start_unix = self._last
        after, end_s, end_unix = self._last = (self._model.snapshot(), now(), time.time())
        # Prompt tokens count as they are computed: a long prompt is a plateau, not a spike, and a cache hit is no work.
        prompt_tokens = after.prefill_tokens_total - before.prefill_tokens_total
        generation_tokens = after.generation_tokens_total - before.generation_tokens_total
        sample = Sample(
            model_name=self._model.info.name,
            start_unix=start_unix,
            end_unix=end_unix,
            snapshot=after,
            prompt_tokens_per_s=throughput(prompt_tokens, start_s, end_s) or 0.0,
            generation_tokens_per_s=throughput(generation_tokens, start_s, end_s) or 0.0,
        )
        moved = {name: getattr(after, f"{name}_total") - getattr(before, f"{name}_total") for name in _STORED_COUNTERS}
        return sample, sample_document(sample) | moved
