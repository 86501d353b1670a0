"""Writes request records and samples as JSON documents, in the one form that the log, history and exporters share.

Keys are flat, durations are in milliseconds, and instants are in seconds since the Unix epoch. The exception is
`timings`, which keeps the shape and the seconds that it has in a reply from documents.
"""

from collections.abc import Sequence
from typing import Any

from tokenmill.types.observation import GpuReading, Parting, RequestRecord, RetrievalRecord, Sample
from tokenmill.types.sampling import SamplingParams

Document = dict[str, Any]

MEMORY_USES = ("weights", "kv_live", "kv_cached", "swap", "scratch")
RETRIEVAL_SIZES = ("num_hits", "chunk_size", "chunks_used", "raw_text_tokens")
MAX_FIELD_CHARS = 80
MAX_USER_CHARS = 256

# Clients may send integers of any size, but databases hold fixed widths.
_LARGEST_COUNT = 2**31 - 1


def request_document(record: RequestRecord) -> Document:
    timeline, params = record.timeline, record.params
    gaps_s = timeline.gaps_s
    return {
        "id": record.id,
        "model_name": record.model_name,
        "replica": record.replica,
        "key_name": record.key_name,
        "user": _clients_text(record.user, MAX_USER_CHARS) if record.user else None,
        "priority": record.priority,
        "route": record.route,
        "stream": record.stream,
        "status": record.status,
        "outcome": record.outcome,
        "finish_reason": record.finish_reason,
        "error_code": record.error_code,
        "error_param": _clients_text(record.error_param, MAX_FIELD_CHARS) if record.error_param else None,
        "started_unix": timeline.started_unix,
        "ended_unix": timeline.started_unix + timeline.end_to_end_s,
        "end_to_end_ms": _milliseconds(timeline.end_to_end_s),
        "ttft_ms": _milliseconds(timeline.ttft_s),
        **{f"{stage}_ms": _milliseconds(seconds) for stage, seconds in timeline.stages().items()},
        "mean_gap_ms": _milliseconds(sum(gaps_s) / len(gaps_s) if gaps_s else None),
        "max_gap_ms": _milliseconds(max(gaps_s, default=None)),
        "engine_ms": _milliseconds(record.usage.engine_s if record.usage else None),
        "prompt_tokens": record.prompt_tokens,
        "image_tokens": record.image_tokens,
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        "max_tokens": min(params.max_tokens, _LARGEST_COUNT) if params and params.max_tokens else None,
        "sampler": _describe_sampler(params) if params else None,
        "concurrency": record.concurrency,
        "preemptions": record.preemptions,
        "choices": record.choices,
        "drafted_tokens": record.drafted_tokens,
        "accepted_tokens": record.accepted_tokens,
        **_parting_fields(record.parting),
        **_retrieval_fields(record.retrieval),
    }


def sample_document(sample: Sample) -> Document:
    snapshot = sample.snapshot
    return {
        "model_name": sample.model_name,
        "replica": sample.replica,
        "start_unix": sample.start_unix,
        "end_unix": sample.end_unix,
        "running": snapshot.running,
        "pending": snapshot.waiting,
        "swapped": snapshot.swapped,
        # As in vLLM's metrics, "gpu" means the main KV pool, even when the model runs on a CPU.
        "gpu_kv_cache_percent": 100 * snapshot.kv_usage,
        "cpu_kv_cache_percent": 100 * sample.host_kv_usage,
        "prompt_tokens_per_s": sample.prompt_tokens_per_s,
        "generation_tokens_per_s": sample.generation_tokens_per_s,
        **{f"memory_{use}_bytes": snapshot.memory_bytes.get(use, 0) for use in MEMORY_USES},
        **_gpu_fields(sample.gpus),
    }


def _parting_fields(parting: Parting | None) -> Document:
    return {
        "parted_at_token": parting and parting.token,
        "parted_at_message": parting and parting.message,
        "parted_within": parting and parting.within,
        "repeated_tokens": parting and parting.repeated_tokens,
    }


def _retrieval_fields(retrieval: RetrievalRecord | None) -> Document:
    if retrieval is None:
        return dict.fromkeys((*RETRIEVAL_SIZES, "timings"))
    return {
        **{name: min(getattr(retrieval, name), _LARGEST_COUNT) for name in RETRIEVAL_SIZES},
        "timings": {
            name: {figure: round(float(seconds), 6) for figure, seconds in vars(timing).items()}
            for name, timing in retrieval.timings.items()
        },
    }


def _gpu_fields(gpus: Sequence[GpuReading]) -> Document:
    percents = [gpu.utilization_percent for gpu in gpus if gpu.utilization_percent is not None]
    return {
        "gpu_utilization_percent": sum(percents) / len(percents) if percents else None,
        "gpu_memory_used_bytes": sum(gpu.used_bytes for gpu in gpus) if gpus else None,
        "gpu_memory_total_bytes": sum(gpu.total_bytes for gpu in gpus) if gpus else None,
    }


def _clients_text(text: str, max_chars: int) -> str:
    """Returns a name that a client chose, cut short and made printable.

    It may even hold half a surrogate pair, which SQLite would refuse to store.
    """
    cut = text if len(text) <= max_chars else text[: max_chars - 1] + "…"
    return "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in cut)


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)


def _describe_sampler(params: SamplingParams) -> str:
    if params.strategy:
        return params.strategy.name
    if params.temperature == 0:
        return "greedy"
    parts = [f"temperature={params.temperature:g}"]
    if params.top_k > 0:
        parts.append(f"top_k={min(params.top_k, _LARGEST_COUNT)}")
    if params.top_p < 1:
        parts.append(f"top_p={params.top_p:g}")
    if params.min_p:
        parts.append(f"min_p={params.min_p:g}")
    return ",".join(parts)
