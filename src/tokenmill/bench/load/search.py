"""Chooses the next load from the levels so far. Each function gives users or a speed, or the reason to stop."""

from collections.abc import Sequence

from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.results import Level

MIN_GAIN = 1.1  # Doubling the users must raise throughput by this factor to count as a gain.
FLAT_DOUBLINGS = 2  # A single doubling without a gain could be noise.
# The search stops within this fraction of the load, since finer steps would measure noise.
RESOLUTION = 0.05
MIN_SPEED, MAX_SPEED = 1 / 16, 65_536
BURST_SHARE = 0.05  # Once all requests arrive within this fraction of a level, more speed adds no load.


def next_in_sweep(levels: Sequence[Level], max_users: int) -> int | str:
    """Doubles the users until throughput stops rising. `levels` are in the order in which they ran."""
    if not levels:
        return 1
    last = levels[-1]
    if last.failures * 2 > last.requests:
        return f"most requests failed at {last.label}"
    if _stopped_rising(levels):
        return f"throughput rose by under {MIN_GAIN - 1:.0%} on each of the last {FLAT_DOUBLINGS} doublings"
    return _doubled(last, max_users)


def next_in_search(levels: Sequence[Level], objective: Objective, max_users: int) -> int | str:
    """Doubles the users until the objective is missed, then halves the gap to the last level that met it."""
    if not levels:
        return 1
    most_met = max((level.users or 0 for level in levels if level.slo and level.slo.outcome == "met"), default=0)
    too_many = [level.users or 0 for level in levels if _is_too_many(level, objective, most_met)]
    if not too_many:
        return _doubled(levels[-1], max_users) if most_met else next_in_sweep(levels, max_users)
    # Levels that only lacked throughput lie below the answer too.
    high = min(too_many)
    low = max((level.users or 0 for level in levels if (level.users or 0) < high), default=0)
    if high - low <= max(1, low * RESOLUTION):
        return "the search found the limit" if most_met else "no number of users meets the objective"
    return (low + high) // 2


def next_speed(levels: Sequence[Level], objective: Objective) -> float | str:
    """Doubles or halves a trace's speed until the verdict changes, and then halves the gap."""
    if not levels:
        return 1.0
    last = levels[-1]
    if last.slo and last.slo.outcome == "undecided":
        return f"the trace gave too few samples for a verdict at {last.label}"
    most_met = max((level.load for level in levels if level.slo and level.slo.outcome == "met"), default=0)
    too_fast = [level.load for level in levels if _is_too_many(level, objective, most_met)]
    arrivals_s = last.raw_requests[-1].due_s - last.raw_requests[0].due_s
    if not too_fast:
        if arrivals_s <= BURST_SHARE * last.duration_s:
            return "the requests already arrive all at once, so only a longer trace can show the limit"
        return 2 * last.load if last.load < MAX_SPEED else f"it reached {last.label}"
    high = min(too_fast)
    low = max((level.load for level in levels if level.load < high), default=0)
    if low:
        if high - low <= low * RESOLUTION:
            return "the search found the limit" if most_met else "no speed meets the objective"
        return float(f"{(low + high) / 2:.3g}")
    if last.peak_in_flight == 1 or last.failures == last.requests or not arrivals_s:
        return "a slower replay would not ease the load"
    return high / 2 if high > MIN_SPEED else f"even {last.label} misses the objective"


def _is_too_many(level: Level, objective: Objective, most_met: float) -> bool:
    if level.slo is None or level.load <= most_met:
        return False
    return bool(most_met) or not objective.lacks_only_throughput(level)


def _doubled(last: Level, max_users: int) -> int | str:
    return min(2 * int(last.load), max_users) if last.load < max_users else f"it reached --max-users {max_users}"


def _stopped_rising(levels: Sequence[Level]) -> bool:
    has_token_counts = all(level.output_tokens_per_s for level in levels)
    rates = [(level.output_tokens_per_s if has_token_counts else level.output_chars_per_s) or 0.0 for level in levels]
    recent = range(len(rates) - FLAT_DOUBLINGS, len(rates))
    return len(rates) > FLAT_DOUBLINGS and all(rates[index] < MIN_GAIN * max(rates[:index]) for index in recent)
