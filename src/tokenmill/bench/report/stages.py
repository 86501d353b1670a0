"""Plots where the time of an answer from documents goes, as a stacked bar for each level."""

from collections.abc import Mapping

from tokenmill.bench.analysis.definitions import show
from tokenmill.bench.report.charts import Chart, Point, Series, named
from tokenmill.bench.results import Level, Results
from tokenmill.types.observation import ANSWER_STEPS, SEARCH_STEPS

REST = "the rest"

# Retrieval is violet and pink, the work around the model green, and the model's own stages are the dashboard's colours.
_COLORS = dict(
    zip(
        (*SEARCH_STEPS, *ANSWER_STEPS, REST),
        (
            *("#c4b5fd", "#6d28d9", "#f9a8d4", "#db2777", "#831843"),
            *("#bef264", "#65a30d", "#d97706", "#0d9488", "#2563eb", "#365314"),
            "#94a3b8",
        ),
        strict=True,
    )
)


def stage_charts(runs: Mapping[str, Results]) -> list[Chart]:
    """Returns the chart, or none if the replies did not give their stages."""
    timed = {name: [level for level in run.levels if "overall" in level.stages_s] for name, run in runs.items()}
    bars = {named(name, level.label): _parts(level) for name, levels in timed.items() for level in levels}
    if not bars:
        return []
    layers = [
        Series(stage, color, False, [Point(x, parts[stage], bar, False) for x, (bar, parts) in enumerate(bars.items())])
        for stage, color in _COLORS.items()
    ]
    chart = Chart(
        slug="stages-of-an-answer",
        title="Stages of an answer",
        definition="The mean of each stage in the replies' timings. A bar's height is the mean of overall.",
        sentences=[named(name, _sentence(levels)) for name, levels in timed.items() if levels],
        x_title="Load",
        y_title="Seconds per answer",
        series=[layer for layer in layers if any(point.y for point in layer.points)],
        x_ticks=[],
        log_x=False,
        answer_x=None,
        bars=list(bars),
    )
    return [chart]


def _parts(level: Level) -> dict[str, float]:
    means = {name: seconds.mean or 0.0 for name, seconds in level.stages_s.items()}
    parts = {stage: means.get(stage, 0.0) for stage in (*SEARCH_STEPS, *ANSWER_STEPS)}
    return parts | {REST: max(0.0, means["overall"] - sum(parts.values()))}


def _sentence(levels: list[Level]) -> str:
    def longest(level: Level) -> str:
        parts = _parts(level)
        stage = max(parts, key=parts.__getitem__)
        return f"{stage} at {level.label}, with {show(parts[stage], 's')} of {show(sum(parts.values()), 's')}"

    return f"The longest stage is {', and '.join(dict.fromkeys([longest(levels[0]), longest(levels[-1])]))}."
