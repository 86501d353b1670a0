"""Turns a model's running totals into one sample per interval."""

import time
from collections.abc import Collection, Mapping

from tokenmill.stats import throughput
from tokenmill.telemetry.gpus import GpuMeter
from tokenmill.types.observation import EngineSnapshot, ModelInfo, ObservedModel, Sample
from tokenmill.types.timeline import now

SAMPLE_INTERVAL_S = 1.0
STEP_KINDS = ("prefill", "decode")

_COUNTERS = (
    "preemptions", "swap_outs", "prefill_steps", "prefill_seconds", "decode_steps", "decode_seconds", "decode_bytes",
)  # fmt: skip


class Sampler:
    def __init__(self, model: ObservedModel, replica: str | None = None) -> None:
        self._model = model
        self._replica = replica
        self._gpus = GpuMeter(model.info.gpu_uuids)
        self._last = (model.snapshot(), now(), time.time())

    def take(self) -> Sample:
        """Returns a sample of what has happened since the previous call."""
        before, start_s, start_unix = self._last
        after, end_s, end_unix = self._last = (self._model.snapshot(), now(), time.time())
        # Prompt tokens count while they are computed, so a long prompt shows as a plateau instead of a spike, and
        # tokens from the prefix cache do not count at all.
        prompt_tokens = after.prefill_tokens_total - before.prefill_tokens_total
        generation_tokens = after.generation_tokens_total - before.generation_tokens_total
        return Sample(
            model_name=self._model.info.name,
            replica=self._replica,
            start_unix=start_unix,
            end_unix=end_unix,
            snapshot=after,
            host_kv_usage=host_kv_usage(self._model.info, after),
            prompt_tokens_per_s=throughput(prompt_tokens, start_s, end_s) or 0.0,
            generation_tokens_per_s=throughput(generation_tokens, start_s, end_s) or 0.0,
            counted={name: getattr(after, f"{name}_total") - getattr(before, f"{name}_total") for name in _COUNTERS},
            op_seconds=_op_seconds(before, after),
            gpus=self._gpus.read(),
        )


class Samplers:
    """Keeps a sampler for each model in a collection that may change between samples."""

    def __init__(self, models: Collection[ObservedModel], replica: str | None = None) -> None:
        self._models = models
        self._replica = replica
        self._by_identity: dict[int, Sampler] = {}  # A name will not do, since a reloaded model counts from zero.
        self._follow_models()

    def take(self) -> list[Sample]:
        """A model that has just been added gets its first sample at the next call, after a whole interval."""
        earlier = self._by_identity
        self._follow_models()
        return [sampler.take() for key, sampler in self._by_identity.items() if key in earlier]

    def _follow_models(self) -> None:
        self._by_identity = {
            id(model): self._by_identity.get(id(model)) or Sampler(model, self._replica) for model in self._models
        }


def host_kv_usage(info: ModelInfo, snapshot: EngineSnapshot) -> float:
    """Returns the fraction in use of what vLLM's metrics call the CPU cache.

    That is the swap pool and, if the model runs on a GPU, also the part of the KV cache that lies in host memory.
    """
    resident_bytes, swap_bytes = info.host_cache_bytes, info.swap_bytes
    if not resident_bytes:
        return snapshot.swap_usage
    return (snapshot.kv_usage * resident_bytes + snapshot.swap_usage * swap_bytes) / (resident_bytes + swap_bytes)


def _op_seconds(before: EngineSnapshot, after: EngineSnapshot) -> dict[str, Mapping[str, float]]:
    """Returns the time in each op between two snapshots. A kind of step that did not run is left out."""
    moved: dict[str, Mapping[str, float]] = {}
    for kind, totals in after.op_seconds_total.items():
        earlier = before.op_seconds_total.get(kind, {})
        if totals and totals != earlier:
            moved[kind] = {op: seconds - earlier.get(op, 0.0) for op, seconds in totals.items()}
    return moved
