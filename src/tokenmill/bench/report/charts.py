"""Describes the plots as plain data, each with a sentence about this run. `images` and `pages` draw them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tokenmill.bench.analysis.definitions import FIGURES, TWO_THROUGHPUTS, figure_value, show
from tokenmill.bench.results import Level, Results

COLORS = ("#2563eb", "#d9600b", "#0d8a6a", "#9333ea", "#c0265b", "#64748b")
WIDE_RANGE = 8  # Loads that span this factor get a logarithmic axis.
FLAT = 0.05
NEAR_PEAK = 0.9
# Each kind of load has a name in a chart's title, and a title for its axis.
_LOADS = {
    "--users": ("users", "Concurrent users"),
    "--rate": ("request rate", "Requests a second"),
    "--speed": ("speed", "Times the trace's traffic"),
}

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    level: str
    thin: bool  # A thin point is a percentile from too few samples.
    caption: str = ""  # The caption names the point's level, where the axis does not show it and there is room.
    caption_above: bool = False


@dataclass(frozen=True)
class Series:
    name: str
    color: str
    dashed: bool
    points: list[Point]


@dataclass(frozen=True, kw_only=True)
class Chart:
    slug: str
    title: str
    definition: str
    sentences: list[str]
    x_title: str
    y_title: str
    series: list[Series]
    x_ticks: list[float]  # These are the loads. The list is empty where the axis shows a figure instead.
    log_x: bool
    answer_x: float | None  # This is the most load that met the objective.
    bars: list[str] = field(default_factory=list)  # If there are bars, each series is one of their stacked layers.

    @property
    def has_thin_points(self) -> bool:
        return any(point.thin for series in self.series for point in series.points)


@dataclass(frozen=True)
class _Spec:
    slug: str
    title: str
    y_title: str
    lines: tuple[tuple[str, str, str | None], ...]  # Each line has a name, a figure's key and a statistic.
    sentence: Callable[[Sequence[Level]], str]
    over_latency: bool = False


def build_charts(runs: Mapping[str, Results]) -> list[Chart]:
    """Returns one run's plots, or the plots of several runs laid over each other."""
    return [_chart(spec, runs) for spec in _SPECS]


def named(run_name: str, text: str) -> str:
    return f"{run_name}: {text}" if run_name else text


def evenly_chosen(items: Sequence[_Item], most: int) -> list[_Item]:
    """Returns at most so many items, evenly spaced, with the last among them."""
    count = min(most, len(items))
    return [items[-1 - round(step * (len(items) - 1) / max(1, count - 1))] for step in reversed(range(count))]


def _chart(spec: _Spec, runs: Mapping[str, Results]) -> Chart:
    overlaid = len(runs) > 1
    series, sentences = [], []
    for run_index, (run_name, run) in enumerate(runs.items()):
        for line_index, (name, key, statistic) in enumerate(spec.lines):
            color = COLORS[(run_index if overlaid else line_index) % len(COLORS)]
            label = name
            if overlaid:
                label = f"{run_name}: {name}" if len(spec.lines) > 1 else run_name
            if points := _points(run.levels, key, statistic, spec.over_latency):
                series.append(Series(label, color, line_index > 0, points))
        drawn = [level for level in run.levels if figure_value(level, *spec.lines[0][1:]) is not None]
        sentence = spec.sentence(drawn) if drawn else _why_empty(run.levels)
        sentences.append(f"{run_name}: {sentence}" if overlaid else sentence)
    levels = [level for run in runs.values() for level in run.levels]
    loads = [] if spec.over_latency else sorted({level.load for level in levels})
    load_name, load_title = _LOADS[levels[0].load_flag]
    answer = None if overlaid or spec.over_latency else next(iter(runs.values())).answer
    keys = list(dict.fromkeys(key for _, key, _ in spec.lines))
    return Chart(
        slug=spec.slug,
        title=spec.title.replace("over users", f"over {load_name}"),
        definition=FIGURES[keys[0]].definition if len(keys) == 1 else TWO_THROUGHPUTS,
        sentences=sentences,
        x_title="Average latency (s)" if spec.over_latency else load_title,
        y_title=spec.y_title,
        series=_captioned(series) if spec.over_latency else series,
        x_ticks=_spaced(loads),
        log_x=_is_wide(loads),
        answer_x=answer.load if answer else None,
    )


def _points(levels: Sequence[Level], key: str, statistic: str | None, over_latency: bool) -> list[Point]:
    places = [(level, level.latency_s.mean if over_latency else level.load) for level in levels]
    return [
        Point(x, y, level.label, statistic is not None and statistic in getattr(level, key).unreliable)
        for level, x in places
        if x is not None and (y := figure_value(level, key, statistic)) is not None
    ]


def _captioned(all_series: list[Series]) -> list[Series]:
    """Captions each point with its level, unless the caption would cover a line or another caption."""
    points = [point for series in all_series for point in series.points]
    width, height = max((point.x for point in points), default=0), max((point.y for point in points), default=0)
    taken: list[Point] = []

    def caption(point: Point, neighbours: list[Point]) -> Point:
        # A caption stands to the right: below its point, unless the line runs there.
        above = any(it.x > point.x and it.y < point.y for it in neighbours)
        rises = [(it.y - point.y) * (1 if above else -1) for it in points if 0 < it.x - point.x < 0.1 * width]
        crowded = any(abs(point.x - it.x) < 0.12 * width and abs(point.y - it.y) < 0.06 * height for it in taken)
        if crowded or any(0 < rise < 0.12 * height for rise in rises):
            return point
        taken.append(point)
        return replace(point, caption=point.level, caption_above=above)

    return [
        replace(
            each, points=[caption(point, each.points[max(0, n - 1) : n + 2]) for n, point in enumerate(each.points)]
        )
        for each in all_series
    ]


def _is_wide(loads: Sequence[float]) -> bool:
    return bool(loads) and loads[-1] >= WIDE_RANGE * loads[0]


def _spaced(loads: list[float]) -> list[float]:
    """Returns the loads that get a tick. A search ends in levels so close together that their labels would collide."""
    ticks = loads[:1]
    for load in loads[1:]:
        # On a logarithmic axis the room between two ticks is their ratio, and on a linear one their difference.
        ratio, difference = load / ticks[-1], load - ticks[-1]
        has_room = ratio >= 1.3 if _is_wide(loads) else difference >= 0.06 * (loads[-1] - loads[0])
        if has_room:
            ticks.append(load)
    return ticks


def _why_empty(levels: Sequence[Level]) -> str:
    if all(level.failures == level.requests for level in levels):
        return "Nothing to show, as every request failed."
    if all(level.latency_s.count == 0 for level in levels):
        return "Nothing to show: each answer came in one piece, so it has no latency."
    return "Nothing to show: the server does not say how many tokens it generated."


def _course(levels: Sequence[Level], subject: str, key: str, statistic: str | None = None) -> str:
    first, last = (figure_value(level, key, statistic) or 0.0 for level in (levels[0], levels[-1]))
    start, end = (show(value, FIGURES[key].unit, with_unit=True) for value in (first, last))
    if len(levels) == 1:
        return f"{subject} is {start} at {levels[0].label}"
    verb = "hardly moves" if abs(last - first) <= FLAT * first else "rises" if last > first else "falls"
    return f"{subject} {verb}, from {start} at {levels[0].label} to {end} at {levels[-1].label}"


def _trade_off(levels: Sequence[Level]) -> str:
    best = max(levels, key=lambda level: level.system_tokens_per_s or 0.0)

    def at(level: Level) -> str:
        rate = show(level.system_tokens_per_s, "tokens/s", with_unit=True)
        return f"{rate} for an average latency of {show(level.latency_s.mean, 's')}"

    start = "" if best is levels[0] else f"; at {levels[0].label} it is {at(levels[0])}"
    text = f"System throughput is highest at {best.label}, with {at(best)}{start}."
    if (best.ttft_s.mean or 0.0) > (best.latency_s.mean or 0.0):
        text += f" That peak hides an average wait of {show(best.ttft_s.mean, 's')} for the first token."
    return text


def _throughput(levels: Sequence[Level]) -> str:
    best = max(levels, key=lambda level: level.output_tokens_per_s or 0.0)
    rate, base = best.output_tokens_per_s or 0.0, levels[0].output_tokens_per_s
    text = f"The server delivers the most at {best.label}: {show(rate, 'tokens/s', with_unit=True)}"
    if best is not levels[0] and base:
        text += f", {rate / base:.1f} times its rate at {levels[0].label}"
    knee = next((level for level in levels if (level.output_tokens_per_s or 0.0) >= NEAR_PEAK * rate), best)
    if knee is not best:
        text += f", though {knee.label} already got {(knee.output_tokens_per_s or 0.0) / rate:.0%} of that"
    if best.system_tokens_per_s:
        text += (
            f". Without the waiting, the system figure at {best.label} is {show(best.system_tokens_per_s, 'tokens/s')}"
        )
    return f"{text}."


def _first_token(levels: Sequence[Level]) -> str:
    tail = levels[-1].ttft_s
    doubt = ", from too few requests to trust" if "p95" in tail.unreliable else ""
    return f"{_course(levels, 'The median wait', 'ttft_s', 'p50')}, where p95 is {show(tail.p95, 's')}{doubt}."


_SPECS = (
    _Spec(
        "system-throughput-over-latency",
        "System throughput over latency",
        "System throughput (tokens/s)",
        (("system throughput", "system_tokens_per_s", None),),
        _trade_off,
        over_latency=True,
    ),
    _Spec(
        "throughput-per-user-over-users",
        "Throughput per user over users",
        "Tokens/s per user",
        (("mean", "user_tokens_per_s", "mean"), ("slowest", "user_tokens_per_s", "min")),
        lambda levels: _course(levels, "The speed of one user's answer", "user_tokens_per_s") + ".",
    ),
    _Spec(
        "throughput-over-users",
        "Throughput over users",
        "Tokens/s",
        (("output", "output_tokens_per_s", None), ("system", "system_tokens_per_s", None)),
        _throughput,
    ),
    _Spec(
        "time-to-first-token-over-users",
        "Time to first token over users",
        "Time to first token (s)",
        (("p50", "ttft_s", "p50"), ("p95", "ttft_s", "p95")),
        _first_token,
    ),
    _Spec(
        "average-latency-over-users",
        "Average latency over users",
        "Average latency (s)",
        (("mean", "latency_s", "mean"),),
        lambda levels: _course(levels, "The time from an answer's first token to its last", "latency_s") + ".",
    ),
)
