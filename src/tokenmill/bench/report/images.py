"""Draws a chart as PNG and SVG with matplotlib, which needs no browser."""

import io
import math
import textwrap
import warnings

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from tokenmill.bench.report.charts import Chart, Series

INK, MUTED, GRID, ANSWER = "#111827", "#5b6472", "#e5e7eb", "#0d8a6a"
WIDTH_IN, PLOT_IN, LINE_IN = 8.0, 4.5, 0.19
WRAP_CHARS = 106
LEVEL_LABELS = 6  # This many labels fit side by side.


def draw_images(chart: Chart) -> dict[str, bytes]:
    """Returns the contents of the chart's image files, by file name."""
    # Names are text: a dollar sign in one must not start a formula, nor a glyph that the font lacks a warning.
    with rc_context({"text.parse_math": False, "font.size": 10}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(chart)
        images = {}
        for kind in ("png", "svg"):
            figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150)
            images[f"{chart.slug}.{kind}"] = buffer.getvalue()
    return images


def _figure(chart: Chart) -> Figure:
    lines = [line for sentence in chart.sentences for line in textwrap.wrap(sentence, WRAP_CHARS)]
    legend_columns = 3 if chart.bars else 4  # The stages have long names.
    legend_rows = math.ceil(len(chart.series) / legend_columns)
    height = PLOT_IN + LINE_IN * (len(lines) + legend_rows)
    figure = Figure(figsize=(WIDTH_IN, height))
    figure.text(0.03, 1 - 0.2 / height, chart.title, size=14, weight="bold", color=INK, va="top")
    figure.text(0.03, 1 - 0.52 / height, "\n".join(lines), size=9.5, color=MUTED, va="top", linespacing=1.4)
    axes = figure.add_axes((0.125, 0.6 / height, 0.84, (PLOT_IN - 1.35) / height))
    if chart.bars:
        _draw_bars(axes, chart)
    else:
        for series in chart.series:
            _draw_series(axes, series, labelled=not chart.x_ticks)
    if chart.answer_x:
        axes.axvline(chart.answer_x, color=ANSWER, linestyle=":", label="most that meet the objective")
    if chart.has_thin_points:
        axes.plot([], [], "o", color=MUTED, markerfacecolor="white", label="too few samples")
    if chart.bars or len(axes.get_legend_handles_labels()[0]) > 1:
        axes.legend(loc="lower left", bbox_to_anchor=(-0.01, 1), ncols=legend_columns, frameon=False, fontsize=8.5)
    _style(axes, chart)
    return figure


def _draw_series(axes: Axes, series: Series, *, labelled: bool) -> None:
    xs, ys = [point.x for point in series.points], [point.y for point in series.points]
    # matplotlib hides a label that starts with an underscore.
    axes.plot(xs, ys, "--" if series.dashed else "-", color=series.color, linewidth=2, label=f" {series.name}")
    fills = ["white" if point.thin else series.color for point in series.points]
    axes.scatter(xs, ys, s=34, facecolors=fills, edgecolors=series.color, linewidths=1.5, zorder=3, clip_on=False)
    for point in series.points if labelled else ():
        offset = (7, 5 if point.caption_above else -11)
        axes.annotate(point.caption, (point.x, point.y), offset, textcoords="offset points", size=8, color=series.color)


def _draw_bars(axes: Axes, chart: Chart) -> None:
    tops = [0.0] * len(chart.bars)
    for series in chart.series:
        heights = [point.y for point in series.points]
        axes.bar(range(len(tops)), heights, 0.6, tops, color=series.color, label=series.name)
        tops = [top + height for top, height in zip(tops, heights, strict=True)]


def _style(axes: Axes, chart: Chart) -> None:
    if chart.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if chart.x_ticks:
        axes.set_xticks(chart.x_ticks)
    elif not chart.bars:
        axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    for axis, title in ((axes.xaxis, chart.x_title), (axes.yaxis, chart.y_title)):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
        axis.set_label_text(title, color=MUTED)
    if chart.bars:
        axes.set_xticks(range(len(chart.bars)), chart.bars, rotation=30 if len(chart.bars) > LEVEL_LABELS else 0)
    axes.grid(color=GRID, axis="y" if chart.bars else "both")
    axes.set_axisbelow(True)
    axes.tick_params(colors=MUTED, length=0, pad=6)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(MUTED)
