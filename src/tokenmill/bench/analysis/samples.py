"""Defines the samples that one answered request contributes to each distribution."""

from collections.abc import Callable, Iterable
from itertools import pairwise

from tokenmill.bench.results import Record


def answered(records: Iterable[Record]) -> list[Record]:
    """Leaves out the failed requests, which enter no figure of time or throughput."""
    return [record for record in records if record.error is None]


def output_tokens(record: Record) -> int | None:
    """Returns the server's count or, for an answer that ran to its limit, that limit.

    Chunks are never counted instead, because a chunk may hold several tokens.
    """
    if record.output_tokens is None and record.finish_reason == "length":
        return record.asked_output_tokens
    return record.output_tokens


def end_s(record: Record) -> float:
    return record.chunks_s[-1] if record.chunks_s and record.error is None else record.ended_s


def _latency(record: Record) -> list[float]:
    """Gives no sample for an answer that came all at once, as a zero would lower the mean and cannot divide."""
    times = record.chunks_s
    return [times[-1] - times[0]] if times and times[-1] > times[0] else []


def _user_rate(record: Record) -> list[float]:
    tokens = output_tokens(record)
    return [] if tokens is None else [tokens / latency_s for latency_s in _latency(record)]


SAMPLES: dict[str, Callable[[Record], list[float]]] = {
    "ttft_s": lambda record: [first - record.sent_s for first in record.chunks_s[:1]],
    "total_s": lambda record: [last - record.sent_s for last in record.chunks_s[-1:]],
    "latency_s": _latency,
    "itl_s": lambda record: [later - earlier for earlier, later in pairwise(record.chunks_s)],
    "user_tokens_per_s": _user_rate,
    "ttft_from_due_s": lambda record: [first - record.due_s for first in record.chunks_s[:1]],
    "total_from_due_s": lambda record: [last - record.due_s for last in record.chunks_s[-1:]],
}


def samples(key: str, records: Iterable[Record]) -> list[float]:
    return [value for record in answered(records) for value in SAMPLES[key](record)]
