"""Writes the sentence that a report opens with: how much load meets the objective, and what stops more."""

from tokenmill.bench.analysis.definitions import show
from tokenmill.bench.analysis.objective import Objective
from tokenmill.bench.results import Answer, Level, Results


def answer(objective: Objective, results: Results) -> Answer:
    levels = results.levels
    best = next((level for level in reversed(levels) if level.slo and level.slo.outcome == "met"), None)
    where = results.server.place + (", as predicted" if results.prediction else "")
    if best is None or best.slo is None:
        undecided = any(level.slo and level.slo.outcome == "undecided" for level in levels)
        headline = f"No level {'is shown to meet' if undecided else 'meets'} {objective} {where}."
        # The closest miss is the highest level that only lacked throughput or, failing that, the lightest level.
        too_light = [level for level in levels if objective.lacks_only_throughput(level)]
        nearest = too_light[-1] if too_light else levels[0]
        return Answer(objective=str(objective), met=False, headline=headline, limited_by=_limit(nearest))
    above = next((level for level in levels if level.load > best.load), None)
    is_one = best.users == 1 or best.speed is not None
    headline = f"{_subject(best)} meet{'s' if is_one else ''} {objective} {where}."
    if above is None:
        headline, limit = f"At least {headline}", "No limit was reached: that is the highest level that ran."
    else:
        limit = _limit(above)
    goodput = show(best.slo.goodput_requests_per_s, "requests/s", with_unit=True)
    if best.slo.goodput_tokens_per_s is not None:
        goodput += f", or {show(best.slo.goodput_tokens_per_s, 'tokens/s', with_unit=True)}"
    return Answer(
        objective=str(objective),
        met=True,
        users=best.users,
        rate_per_s=best.rate_per_s,
        speed=best.speed,
        messages_per_user_hour=best.messages_per_user_hour,
        headline=headline,
        limited_by=f"{limit} Goodput at {best.label} is {goodput}.",
    )


def _subject(level: Level) -> str:
    if level.speed is not None:
        return f"{level.speed:g}× the trace's traffic"
    if level.users is None or level.messages_per_user_hour is None:
        return level.label
    pace = f"{level.messages_per_user_hour:,.0f} messages an hour"
    return f"1 person at {pace}" if level.users == 1 else f"{level.users:,} people at {pace} each"


def _limit(level: Level) -> str:
    assert level.slo is not None
    deciding = [verdict for verdict in level.slo.clauses if verdict.outcome == level.slo.outcome]
    reasons = "; ".join(dict.fromkeys(verdict.reason for verdict in deciding))
    if level.slo.outcome == "undecided":
        return f"There is no verdict at {level.label}: {reasons}. Try more --requests, --duration or --output-tokens."
    text = f"Limited by {' and '.join(verdict.clause for verdict in deciding)}: at {level.label}, {reasons}."
    if level.server_view and level.server_view.diagnosis:
        finding = level.server_view.diagnosis[0]
        text += f" The server's diagnosis: {finding.title}. {finding.advice}"
    return text
