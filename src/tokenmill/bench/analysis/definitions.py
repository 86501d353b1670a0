"""Gives each figure its name, unit and definition, so that reports, objectives and comparisons agree on them."""

from dataclasses import dataclass
from typing import Literal

from tokenmill.bench.results import Level
from tokenmill.stats import Distribution

Unit = Literal["s", "tokens/s", "requests/s", "count", "share"]


@dataclass(frozen=True)
class Figure:
    title: str
    unit: Unit
    definition: str


FIGURES = {
    "ttft_s": Figure("Time to first token", "s", "Request sent to first token."),
    "total_s": Figure("Total duration", "s", "Request sent to last token."),
    "latency_s": Figure(
        "Latency", "s", "Per user: total duration − time to first token. Its mean is the system latency."
    ),
    "itl_s": Figure("Inter-token latency", "s", "Every gap between tokens."),
    "user_tokens_per_s": Figure("Throughput per user", "tokens/s", "Per user: tokens generated / that user's latency."),
    "system_tokens_per_s": Figure(
        "System throughput",
        "tokens/s",
        "Tokens generated for all concurrent users / their average latency, per wave of requests.",
    ),
    "output_tokens_per_s": Figure(
        "Output throughput", "tokens/s", "Output tokens / (t_end − t_start), from the first request to the last token."
    ),
    "steady_tokens_per_s": Figure(
        "Steady throughput", "tokens/s", "Output tokens a second, from the first finished answer until the load falls."
    ),
    "peak_tokens_per_s": Figure("Peak throughput", "tokens/s", "Output tokens in the level's busiest second."),
    "requests_per_s": Figure("Answers a second", "requests/s", "Answered requests / (t_end − t_start)."),
    "ttft_from_due_s": Figure("First token, from due", "s", "Request due to first token, with any wait in the client."),
    "total_from_due_s": Figure("Last token, from due", "s", "Request due to last token, with any wait in the client."),
}

TWO_THROUGHPUTS = (
    "System throughput leaves out all waiting before the first token, so it flatters a server that queues. "
    "Output throughput is what the server really delivered."
)


def figure_value(level: Level, key: str, statistic: str | None = None) -> float | None:
    figure: Distribution | float | None = getattr(level, key)
    return getattr(figure, statistic or "mean") if isinstance(figure, Distribution) else figure


def show(value: float | None, unit: Unit, *, with_unit: bool = False) -> str:
    """Formats a value to about three significant digits. A time always carries its unit, since that varies."""
    if value is None:
        return "n/a"
    if unit == "s":
        return f"{_digits(value * 1000)} ms" if value < 0.9995 else f"{_digits(value)} s"
    if unit == "share":
        return f"{value:.0%}" if value >= 0.1 or value == 0 else f"{value:.1%}"
    if unit == "count":
        return f"{value:,.1f}".removesuffix(".0")
    return f"{_digits(value)} {unit}" if with_unit else _digits(value)


def _digits(value: float) -> str:
    # The thresholds are the values that round up to 100 and to 10.
    if value >= 99.95 or value == 0:
        return f"{value:,.0f}"
    return f"{value:,.1f}" if value >= 9.995 else f"{value:,.2f}"


def show_span(seconds: float) -> str:
    """Formats a stretch of a trace, which may be seconds or months long."""
    for unit, size in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.3g} s"
