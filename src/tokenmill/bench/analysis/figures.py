"""Computes the figures of one level from its requests' recorded times."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from tokenmill.bench.analysis.samples import SAMPLES, answered, end_s, output_tokens, samples
from tokenmill.bench.results import ClientLoad, Level, Trace
from tokenmill.errors import ERROR_CLASSES
from tokenmill.stats import Distribution, summarize, throughput

# The steady window must span this fraction of the level. A shorter one shows a moment, not a state.
MIN_STEADY_SHARE = 0.25
MIN_TREND_REQUESTS = 9
CLIMB = 1.5  # A value climbs if it grows by this factor from the first third of a level to the last.
MIN_CLIMB_S = 0.05


def measure_level(
    traces: list[Trace], *, users: int | None, rate_per_s: float | None, ended_by: str, client: ClientLoad
) -> Level:
    """Computes a level's figures from at least one trace. `traces` are in the order in which they were due."""
    good = answered(traces)
    start, end = min(trace.sent_s for trace in traces), max(map(end_s, traces))
    counts = [count for trace in good if (count := output_tokens(trace)) is not None]
    has_counts = bool(good) and len(counts) == len(good)
    steady = _steady_window(traces, start, end)

    def distribution(key: str) -> Distribution:
        return summarize(samples(key, good))

    return Level(
        users=users,
        rate_per_s=rate_per_s,
        requests=len(traces),
        errors={name: sum(trace.error == name for trace in traces) for name in ERROR_CLASSES},
        ended_by=ended_by,
        duration_s=end - start,
        ttft_s=distribution("ttft_s"),
        total_s=distribution("total_s"),
        latency_s=distribution("latency_s"),
        itl_s=distribution("itl_s"),
        user_tokens_per_s=distribution("user_tokens_per_s"),
        system_tokens_per_s=_system_throughput(good, users) if has_counts else None,
        output_tokens_per_s=throughput(sum(counts), start, end) if has_counts else None,
        steady_tokens_per_s=_throughput_within(good, *steady) if has_counts and steady else None,
        peak_tokens_per_s=_peak_throughput(good, start, end) if has_counts and end > start else None,
        output_chars_per_s=throughput(sum(trace.output_chars for trace in good), start, end),
        requests_per_s=throughput(len(good), start, end),
        sent_per_s=throughput(len(traces) - 1, start, max(trace.sent_s for trace in traces)),
        client_wait_s=summarize(trace.sent_s - trace.due_s for trace in traces),
        ttft_from_due_s=distribution("ttft_from_due_s"),
        total_from_due_s=distribution("total_from_due_s"),
        input_tokens=summarize(trace.input_tokens for trace in good if trace.input_tokens is not None),
        output_tokens=summarize(counts),
        cache_hit_rate=_share((trace.cached_tokens, trace.input_tokens) for trace in good),
        acceptance_rate=_share((trace.accepted_tokens, trace.drafted_tokens) for trace in good),
        speculated_share=_speculated_share(good),
        stages_s=_stages(good),
        single_chunk_answers=sum(not SAMPLES["latency_s"](trace) for trace in good),
        mean_in_flight=_mean_in_flight(traces),
        peak_in_flight=_peak_in_flight(traces),
        saturated=users is None and _is_saturated(traces),
        client=client,
        raw_requests=traces,
    )


def _system_throughput(good: Sequence[Trace], users: int | None) -> float | None:
    """Divides the tokens of one wave by the average latency. A wave is one average answer for each user served."""
    timed = [trace for trace in good if SAMPLES["latency_s"](trace)]
    if not timed:
        return None
    served = len({trace.user for trace in good}) if users else _mean_in_flight(good)
    return served * fmean(output_tokens(trace) or 0 for trace in timed) / fmean(samples("latency_s", timed))


def _steady_window(traces: Sequence[Trace], start: float, end: float) -> tuple[float, float] | None:
    """Returns the span in which the load was steady, or None if that is too short.

    It lasts from the first finished answer until the first user leaves for good, or until the last arrival.
    """
    filled = min(map(end_s, answered(traces)), default=end)
    if traces[0].user is None:
        draining = max(trace.sent_s for trace in traces)
    else:
        draining = min({trace.user: end_s(trace) for trace in traces}.values())
    return (filled, draining) if draining - filled > MIN_STEADY_SHARE * (end - start) else None


def _throughput_within(good: Sequence[Trace], low: float, high: float) -> float:
    """Returns the tokens a second between two times, taking an answer's tokens as spread evenly over its chunks."""
    tokens = 0.0
    for trace in good:
        if times := trace.chunks_s:
            chunks_within = bisect_right(times, high) - bisect_right(times, low)
            tokens += (output_tokens(trace) or 0) * chunks_within / len(times)
    return tokens / (high - low)


def _peak_throughput(good: Sequence[Trace], start: float, end: float) -> float:
    """Returns the rate in the busiest slice of about a second.

    The slices are equal and cover the whole level, so the peak is never below the mean.
    """
    slices = [0.0] * max(1, int(end - start))
    width, last = (end - start) / len(slices), len(slices) - 1
    for trace in good:
        times = trace.chunks_s or [trace.ended_s]
        weight = (output_tokens(trace) or 0) / len(times)
        for time in times:
            slices[min(last, int((time - start) / width))] += weight
    return max(slices) / width


def _share(pairs: Iterable[tuple[int | None, int | None]]) -> float | None:
    """Divides the sum of the parts by the sum of the wholes, over the pairs for which the server told both."""
    told = [(part, whole) for part, whole in pairs if part is not None and whole]
    return sum(part for part, _ in told) / sum(whole for _, whole in told) if told else None


def _speculated_share(good: Sequence[Trace]) -> float | None:
    """Returns the fraction of output tokens that were accepted drafts.

    A missing count is taken as 0, because llama.cpp leaves it out of an answer for which it drafted nothing.
    """
    if not any(trace.drafted_tokens for trace in good):
        return None
    return _share((trace.accepted_tokens or 0, output_tokens(trace)) for trace in good)


def _stages(good: Sequence[Trace]) -> dict[str, Distribution]:
    names = dict.fromkeys(name for trace in good for name in trace.stages_s)
    return {name: summarize(trace.stages_s[name] for trace in good if name in trace.stages_s) for name in names}


def _mean_in_flight(traces: Sequence[Trace]) -> float:
    span = max(map(end_s, traces)) - min(trace.sent_s for trace in traces)
    return sum(end_s(trace) - trace.sent_s for trace in traces) / span if span > 0 else 0.0


def _peak_in_flight(traces: Sequence[Trace]) -> int:
    changes = sorted([(trace.sent_s, 1) for trace in traces] + [(end_s(trace), -1) for trace in traces])
    return max(itertools.accumulate(change for _, change in changes))


def _is_saturated(traces: Sequence[Trace]) -> bool:
    """Returns whether both the open requests and the wait for a first token kept climbing.

    Both are needed, because the open requests alone also climb during a healthy ramp-up.
    """
    ends = sorted(map(end_s, traces))
    open_at_arrival = [index + 1 - bisect_right(ends, trace.due_s) for index, trace in enumerate(traces)]
    waits_s = samples("ttft_from_due_s", traces)
    return len(waits_s) >= MIN_TREND_REQUESTS and _climbs(open_at_arrival, 1) and _climbs(waits_s, MIN_CLIMB_S)


def _climbs(values: Sequence[float], least: float) -> bool:
    third = len(values) // 3
    first, middle, last = median(values[:third]), median(values[third:-third]), median(values[-third:])
    return first < middle < last and last >= max(CLIMB * first, first + least)
