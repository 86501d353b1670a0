"""Plots the time to first token over the turns of a conversation."""

from collections.abc import Mapping

from tokenmill.bench.analysis.definitions import show
from tokenmill.bench.report.charts import COLORS, Chart, Point, Series, evenly_chosen, named
from tokenmill.bench.results import Level, Results, TurnFigures

MAX_TICKS = 12


def turn_charts(runs: Mapping[str, Results]) -> list[Chart]:
    """Returns the chart, or none if no run held conversations."""
    talked = {name: levels for name, run in runs.items() if (levels := [it for it in run.levels if _timed(it)])}
    if not talked:
        return []
    lines = [
        (named(name, level.label), level)
        for name, levels in talked.items()
        for level in evenly_chosen(levels, max(1, len(COLORS) // len(talked)))
    ]
    series = [
        Series(
            label,
            COLORS[index % len(COLORS)],
            False,
            [Point(turn.turn, turn.ttft_s.p50 or 0.0, level.label, False) for turn in _timed(level)],
        )
        for index, (label, level) in enumerate(lines)
    ]
    chart = Chart(
        slug="time-to-first-token-by-turn",
        title="Time to first token by turn",
        definition="The median of each turn. It stays level for as long as the server has the earlier turns cached.",
        sentences=[named(name, _sentence(levels[-1])) for name, levels in talked.items()],
        x_title="Turn",
        y_title="Time to first token (s)",
        series=series,
        x_ticks=evenly_chosen(sorted({point.x for line in series for point in line.points}), MAX_TICKS),
        log_x=False,
        answer_x=None,
    )
    return [chart]


def _timed(level: Level) -> list[TurnFigures]:
    return [turn for turn in level.turns if turn.ttft_s.count]


def _sentence(level: Level) -> str:
    def at(turn: TurnFigures) -> str:
        prompt = f", with {turn.input_tokens.mean:,.0f} tokens of prompt" if turn.input_tokens.mean else ""
        return f"{show(turn.ttft_s.p50, 's')} in turn {turn.turn}{prompt}"

    turns = _timed(level)
    return f"At {level.label}, the median wait is {', and '.join(dict.fromkeys([at(turns[0]), at(turns[-1])]))}."
