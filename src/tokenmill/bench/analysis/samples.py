"""Defines the samples that one answered request contributes to each distribution."""

from collections.abc import Callable, Iterable
from itertools import pairwise

from tokenmill.bench.results import Trace


def answered(traces: Iterable[Trace]) -> list[Trace]:
    """Leaves out the failed requests, which enter no figure of time or throughput."""
    return [trace for trace in traces if trace.error is None]


def output_tokens(trace: Trace) -> int | None:
    """Returns the server's count or, for an answer that ran to its limit, that limit.

    Chunks are never counted instead, because a chunk may hold several tokens.
    """
    if trace.output_tokens is None and trace.finish_reason == "length":
        return trace.asked_output_tokens
    return trace.output_tokens


def end_s(trace: Trace) -> float:
    return trace.chunks_s[-1] if trace.chunks_s and trace.error is None else trace.ended_s


def _latency(trace: Trace) -> list[float]:
    """Gives no sample for an answer that came all at once, as a zero would lower the mean and cannot divide."""
    times = trace.chunks_s
    return [times[-1] - times[0]] if times and times[-1] > times[0] else []


def _user_rate(trace: Trace) -> list[float]:
    tokens = output_tokens(trace)
    return [] if tokens is None else [tokens / latency_s for latency_s in _latency(trace)]


SAMPLES: dict[str, Callable[[Trace], list[float]]] = {
    "ttft_s": lambda trace: [first - trace.sent_s for first in trace.chunks_s[:1]],
    "total_s": lambda trace: [last - trace.sent_s for last in trace.chunks_s[-1:]],
    "latency_s": _latency,
    "itl_s": lambda trace: [later - earlier for earlier, later in pairwise(trace.chunks_s)],
    "user_tokens_per_s": _user_rate,
    "ttft_from_due_s": lambda trace: [first - trace.due_s for first in trace.chunks_s[:1]],
    "total_from_due_s": lambda trace: [last - trace.due_s for last in trace.chunks_s[-1:]],
}


def samples(key: str, traces: Iterable[Trace]) -> list[float]:
    return [value for trace in answered(traces) for value in SAMPLES[key](trace)]
