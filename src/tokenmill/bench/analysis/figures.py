"""Computes the figures of one level from its requests' recorded times."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, median

from tokenmill.bench.analysis.samples import SAMPLES, answered, end_s, output_tokens, samples
from tokenmill.bench.results import ClientLoad, Level, Record, TurnFigures
from tokenmill.errors import ERROR_CLASSES
from tokenmill.stats import Distribution, summarize, throughput

# The steady window must span this fraction of the level. A shorter one shows a moment, not a state.
MIN_STEADY_SHARE = 0.25
MIN_TREND_REQUESTS = 9
CLIMB = 1.5  # A value climbs if it grows by this factor from the first third of a level to the last.
MIN_CLIMB_S = 0.05


def measure_level(
    records: list[Record],
    *,
    users: int | None,
    rate_per_s: float | None,
    speed: float | None = None,
    think_time_s: float = 0.0,
    ended_by: str,
    client: ClientLoad,
) -> Level:
    """Computes a level's figures from at least one record. `records` are in the order in which they were due."""
    good = answered(records)
    start, end = min(record.sent_s for record in records), max(map(end_s, records))
    counts = [count for record in good if (count := output_tokens(record)) is not None]
    has_counts = bool(good) and len(counts) == len(good)
    steady = _steady_window(records, start, end)

    def distribution(key: str) -> Distribution:
        return summarize(samples(key, good))

    return Level(
        users=users,
        rate_per_s=rate_per_s,
        speed=speed,
        requests=len(records),
        errors={name: sum(record.error == name for record in records) for name in ERROR_CLASSES},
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
        output_chars_per_s=throughput(sum(record.output_chars for record in good), start, end),
        requests_per_s=throughput(len(good), start, end),
        sent_per_s=throughput(len(records) - 1, start, max(record.sent_s for record in records)),
        client_wait_s=summarize(record.sent_s - record.due_s for record in records),
        ttft_from_due_s=distribution("ttft_from_due_s"),
        total_from_due_s=distribution("total_from_due_s"),
        input_tokens=summarize(record.input_tokens for record in good if record.input_tokens is not None),
        output_tokens=summarize(counts),
        cache_hit_rate=_share((record.cached_tokens, record.input_tokens) for record in good),
        acceptance_rate=_share((record.accepted_tokens, record.drafted_tokens) for record in good),
        speculated_share=_speculated_share(good),
        stages_s=_stages(good),
        turns=_turns(good),
        messages_per_user_hour=_messages_per_user_hour(good, think_time_s),
        single_chunk_answers=sum(not SAMPLES["latency_s"](record) for record in good),
        mean_in_flight=_mean_in_flight(records),
        peak_in_flight=_peak_in_flight(records),
        saturated=users is None and _is_saturated(records),
        client=client,
        raw_requests=records,
    )


def _system_throughput(good: Sequence[Record], users: int | None) -> float | None:
    """Divides the tokens of one wave by the average latency. A wave is one average answer for each user served."""
    timed = [record for record in good if SAMPLES["latency_s"](record)]
    if not timed:
        return None
    served = len({record.user for record in good}) if users else _mean_in_flight(good)
    return served * fmean(output_tokens(record) or 0 for record in timed) / fmean(samples("latency_s", timed))


def _steady_window(records: Sequence[Record], start: float, end: float) -> tuple[float, float] | None:
    """Returns the span in which the load was steady, or None if that is too short.

    It lasts from the first finished answer until the first user leaves for good, or until the last arrival.
    """
    filled = min(map(end_s, answered(records)), default=end)
    if records[0].user is None:
        draining = max(record.sent_s for record in records)
    else:
        draining = min({record.user: end_s(record) for record in records}.values())
    return (filled, draining) if draining - filled > MIN_STEADY_SHARE * (end - start) else None


def _throughput_within(good: Sequence[Record], low: float, high: float) -> float:
    """Returns the tokens a second between two times, taking an answer's tokens as spread evenly over its chunks."""
    tokens = 0.0
    for record in good:
        if times := record.chunks_s:
            chunks_within = bisect_right(times, high) - bisect_right(times, low)
            tokens += (output_tokens(record) or 0) * chunks_within / len(times)
    return tokens / (high - low)


def _peak_throughput(good: Sequence[Record], start: float, end: float) -> float:
    """Returns the rate in the busiest slice of about a second.

    The slices are equal and cover the whole level, so the peak is never below the mean.
    """
    slices = [0.0] * max(1, int(end - start))
    width, last = (end - start) / len(slices), len(slices) - 1
    for record in good:
        times = record.chunks_s or [record.ended_s]
        weight = (output_tokens(record) or 0) / len(times)
        for time in times:
            slices[min(last, int((time - start) / width))] += weight
    return max(slices) / width


def _share(pairs: Iterable[tuple[int | None, int | None]]) -> float | None:
    """Divides the sum of the parts by the sum of the wholes, over the pairs for which the server told both."""
    told = [(part, whole) for part, whole in pairs if part is not None and whole]
    return sum(part for part, _ in told) / sum(whole for _, whole in told) if told else None


def _speculated_share(good: Sequence[Record]) -> float | None:
    """Returns the fraction of output tokens that were accepted drafts.

    A missing count is taken as 0, because llama.cpp leaves it out of an answer for which it drafted nothing.
    """
    if not any(record.drafted_tokens for record in good):
        return None
    return _share((record.accepted_tokens or 0, output_tokens(record)) for record in good)


def _stages(good: Sequence[Record]) -> dict[str, Distribution]:
    names = dict.fromkeys(name for record in good for name in record.stages_s)
    return {name: summarize(record.stages_s[name] for record in good if name in record.stages_s) for name in names}


def _turns(good: Sequence[Record]) -> list[TurnFigures]:
    by_turn = defaultdict(list)
    for record in good:
        if record.turn:
            by_turn[record.turn].append(record)
    return [
        TurnFigures(
            turn=turn,
            ttft_s=summarize(samples("ttft_s", records)),
            input_tokens=summarize(record.input_tokens for record in records if record.input_tokens is not None),
            cache_hit_rate=_share((record.cached_tokens, record.input_tokens) for record in records),
        )
        for turn, records in sorted(by_turn.items())
    ]


def _messages_per_user_hour(good: Sequence[Record], think_time_s: float) -> float | None:
    """A person's round is an answer and a pause. The level's length would also count its staggered start and end."""
    answers_s = [end_s(record) - record.sent_s for record in good if record.turn]
    return throughput(3600, 0, fmean(answers_s) + think_time_s) if answers_s else None


def _mean_in_flight(records: Sequence[Record]) -> float:
    span = max(map(end_s, records)) - min(record.sent_s for record in records)
    return sum(end_s(record) - record.sent_s for record in records) / span if span > 0 else 0.0


def _peak_in_flight(records: Sequence[Record]) -> int:
    changes = sorted([(record.sent_s, 1) for record in records] + [(end_s(record), -1) for record in records])
    return max(itertools.accumulate(change for _, change in changes))


def _is_saturated(records: Sequence[Record]) -> bool:
    """Returns whether both the open requests and the wait for a first token kept climbing.

    Both are needed, because the open requests alone also climb during a healthy ramp-up.
    """
    ends = sorted(map(end_s, records))
    open_at_arrival = [index + 1 - bisect_right(ends, record.due_s) for index, record in enumerate(records)]
    waits_s = samples("ttft_from_due_s", records)
    return len(waits_s) >= MIN_TREND_REQUESTS and _climbs(open_at_arrival, 1) and _climbs(waits_s, MIN_CLIMB_S)


def _climbs(values: Sequence[float], least: float) -> bool:
    third = len(values) // 3
    first, middle, last = median(values[:third]), median(values[third:-third]), median(values[-third:])
    return first < middle < last and last >= max(CLIMB * first, first + least)
