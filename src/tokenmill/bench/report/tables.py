"""Builds the report's tables as cells of plain text, which the terminal and the page both show."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tokenmill.bench.analysis.comparison import Comparison, Ratio
from tokenmill.bench.analysis.definitions import FIGURES, TWO_THROUGHPUTS, figure_value, show, show_span
from tokenmill.bench.report.charts import evenly_chosen
from tokenmill.bench.results import Level, Prediction, Results, Workload
from tokenmill.stats import Distribution
from tokenmill.wording import counted, escaped

THIN_MARK = "*"
THIN_NOTE = f"{THIN_MARK} Too few samples: this percentile is simply the largest. Percentiles are nearest-rank."
PREDICTED = "Predicted: these figures come from a simulation, not from a running server."
MAX_TURN_COLUMNS = 8
_STATISTICS = ("mean", "min", "p50", "p95", "p99", "max")

_Column = tuple[str, Callable[[Level], str]]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    text_columns: tuple[int, ...] = (0,)  # The other columns hold numbers.


def summary_tables(results: Results) -> list[Table]:
    levels = results.levels
    wait = "ttft_s" if levels[0].users else "ttft_from_due_s"
    rates = (
        ("Per user", "user_tokens_per_s"),
        ("System", "system_tokens_per_s"),
        ("Output", "output_tokens_per_s"),
        ("Steady", "steady_tokens_per_s"),
    )
    times = (
        ("TTFT", wait, ("p50", "p95")),
        ("ITL", "itl_s", ("p50", "p95")),
        ("Latency", "latency_s", ("mean",)),
        ("Total", "total_s", ("p95",)),
    )
    throughput = [
        ("Requests", lambda level: f"{level.requests:,}"),
        ("Errors", lambda level: f"{level.failures:,}"),
        *(_figure(name, key) for name, key in rates),
    ]
    notes = [_defined(name, key) for name, key in rates]
    if any(level.output_tokens_per_s is None for level in levels):
        throughput.append(("Characters/s", lambda level: show(level.output_chars_per_s, "tokens/s")))
    if any(level.acceptance_rate is not None for level in levels):
        throughput.append(("Drafts accepted", lambda level: show(level.acceptance_rate, "share")))
        throughput.append(("From drafts", lambda level: show(level.speculated_share, "share")))
        notes.append("Drafts accepted: of the drafted tokens. From drafts: the same tokens, as a share of the output.")
    return [
        *([_objective_table(levels)] if results.answer else []),
        _table("Throughput in tokens/s", levels, throughput, [*notes, TWO_THROUGHPUTS]),
        _table(
            "Times",
            levels,
            [_figure(f"{name} {part}", key, part) for name, key, parts in times for part in parts],
            [_defined(name, key) for name, key, _ in times],
        ),
        *([_conversations_table(levels)] if any(level.turns for level in levels) else []),
        *([_stages_table(levels)] if any(level.stages_s for level in levels) else []),
    ]


def distribution_tables(levels: Sequence[Level]) -> list[Table]:
    keys = ["ttft_s", "itl_s", "latency_s", "total_s", "user_tokens_per_s"]
    keys += [] if levels[0].users else ["ttft_from_due_s", "total_from_due_s"]

    def table(key: str) -> Table:
        columns = [_figure(statistic, key, statistic) for statistic in _STATISTICS]
        columns.append(("samples", lambda level: f"{getattr(level, key).count:,}"))
        return _table(f"{FIGURES[key].title} ({key})", levels, columns, [FIGURES[key].definition])

    return [table(key) for key in keys]


def turns_table(levels: Sequence[Level]) -> Table | None:
    rows = [
        [
            level.label if turn is level.turns[0] else "",
            str(turn.turn),
            f"{turn.ttft_s.count:,}",
            show(turn.ttft_s.p50, "s"),
            show(turn.ttft_s.p95, "s") + THIN_MARK * ("p95" in turn.ttft_s.unreliable),
            show(turn.input_tokens.mean, "count"),
            show(turn.cache_hit_rate, "share"),
        ]
        for level in levels
        for turn in level.turns
    ]
    header = ["Load", "Turn", "Answers", "TTFT p50", "TTFT p95", "Input tokens", "Cache hits"]
    return Table("Each turn", header, rows, [THIN_NOTE]) if rows else None


def conditions_table(levels: Sequence[Level]) -> Table:
    columns: list[_Column] = [
        ("Lasted", lambda level: show(level.duration_s, "s")),
        ("Ended by", lambda level: level.ended_by + (", saturated" if level.saturated else "")),
        ("Input tokens", lambda level: show(level.input_tokens.mean, "count")),
        ("Output tokens", lambda level: show(level.output_tokens.mean, "count")),
        ("Cache hits", lambda level: show(level.cache_hit_rate, "share")),
        ("In flight", lambda level: f"{level.mean_in_flight:,.1f} (peak {level.peak_in_flight:,})"),
        _figure("Answers/s", "requests_per_s"),
        _figure("Peak tokens/s", "peak_tokens_per_s"),
        *([] if levels[0].users else [("Sent/s", lambda level: show(level.sent_per_s, "requests/s"))]),
        ("Errors", lambda level: ", ".join(f"{n:,} {name}" for name, n in level.errors.items() if n) or "0"),
        ("Tester's lag p95", lambda level: show(level.client.lag_s.p95, "s")),
    ]
    notes = ["Token counts are means, as the server reported them. Cache hits are a share of the prompt tokens."]
    notes += [_defined("Answers/s", "requests_per_s"), _defined("Peak", "peak_tokens_per_s")]
    return _table("What each level really was", levels, columns, notes)


def server_table(levels: Sequence[Level]) -> Table | None:
    views = [(level, level.server_view) for level in levels if level.server_view]
    if not views:
        return None
    stages = list(dict.fromkeys(stage for _, view in views for stage in view.stages_s))
    rows = [
        [
            level.label,
            *(show(view.stages_s.get(stage), "s") for stage in stages),
            show(view.kv_usage_peak, "share"),
            *(show(count, "count") for count in (view.running_peak, view.waiting_peak)),
        ]
        for level, view in views
    ]
    header = ["Load", *(stage.replace("_", "-").capitalize() for stage in stages), "KV cache", "Running", "Queued"]
    note = "Stages are means per request. The last three are peaks, which a real server samples once a second."
    return Table("The server's view", header, rows, [note])


def ratio_table(comparison: Comparison) -> Table:
    def row(ratio: Ratio, is_first: bool) -> list[str]:
        figure = FIGURES[ratio.key]
        interval = "" if ratio.low is None else f"{ratio.low:.2f}–{ratio.high:.2f}"
        values = [show(value, figure.unit) for value in (ratio.baseline, ratio.other)]
        name = f"{figure.title} {ratio.statistic or ''}".strip()
        return [name if is_first else "", ratio.level, *values, f"{ratio.ratio:.2f}×", interval, ratio.verdict]

    by_figure = defaultdict(list)
    for ratio in comparison.ratios:
        by_figure[ratio.key, ratio.statistic].append(ratio)
    return Table(
        f"{comparison.other} against {comparison.baseline}",
        ["Figure", "Load", comparison.baseline, comparison.other, "Ratio", "95% interval", "Verdict"],
        [row(ratio, ratio is ratios[0]) for ratios in by_figure.values() for ratio in ratios],
        [
            f"A ratio is {comparison.other} / {comparison.baseline}; throughputs are in tokens/s. The interval comes "
            "from resampling each run's requests. It cannot see what changes between runs, so repeat a close call."
        ],
        text_columns=(0, 1, 6),
    )


def setup_facts(results: Results) -> dict[str, str]:
    server, workload = results.server, results.workload
    software = f" ({server.software})" if server.software else ""
    answers = f"{'up to ' if workload.prompts_sha256 else ''}{workload.output_tokens} tokens"
    facts = {
        "Server": "simulated" if results.prediction else server.url + software,
        "Model": server.model,
        "Hardware": server.hardware,
        "Weights": server.weights,
        "KV cache": server.kv_cache,
        "Context": server.max_context and f"{server.max_context:,} tokens",
        "Runs at once": server.max_concurrent and f"{server.max_concurrent:,} requests",
        "Network round trip": show(server.round_trip_s, "s"),
        "Protocol": workload.protocol,
        "Prompts": _describe_prompts(workload),
        "Answers": workload.output_tokens if workload.trace else answers,
        "Extra fields": json.dumps(workload.body, ensure_ascii=False),
        "Pacing": f"{workload.arrivals} arrivals" if workload.arrivals else f"think time {workload.think_time_s:g} s",
        "Seed": str(results.seed),
        "Started": results.started,
        "Ended because": results.ended_because,
    }
    return {name: str(value or "not told") for name, value in facts.items()}


def _describe_prompts(workload: Workload) -> str:
    if trace := workload.trace:
        start = f" from {show_span(trace.start_s)} on" if trace.start_s else ""
        span = "" if trace.span_s is None else f" over {show_span(trace.span_s)}"
        shared = f"prefixes shared in blocks of {trace.block_tokens} tokens" if trace.block_tokens else "no prefixes"
        return f"{escaped(trace.name)}{start}, {counted(trace.requests, 'request')}{span}, {shared}"
    length = f", {workload.input_tokens} tokens" if workload.input_tokens else ""
    shared = f", of which {workload.prefix_tokens} shared" if workload.prefix_tokens else ""
    turns = f", in conversations of {counted(workload.turns, 'turn')}" if workload.turns else ""
    images = f", plus {counted(workload.images, 'image')} of {workload.image_size}" if workload.images else ""
    return f"{workload.prompts}{length}{shared}{images}{turns}"


def prediction_lines(prediction: Prediction) -> list[str]:
    return [
        *(f"Measured: {line}" for line in prediction.measured),
        *(f"Assumed: {line}" for line in prediction.assumed),
    ]


def merged_warnings(results: Results) -> list[str]:
    """Returns one line for each kind of warning, worded for the highest level that has it."""
    found = [(level, notice.code, notice.message) for level in results.levels for notice in level.warnings]
    return [*(notice.message for notice in results.warnings), *_merged(found)]


def merged_diagnosis(levels: Sequence[Level]) -> list[str]:
    """Returns one line for each finding of the server's, worded for the highest level that has it."""
    return _merged(
        [
            (level, finding.title, f"{finding.title}. {finding.evidence} {finding.advice}")
            for level in levels
            for finding in (level.server_view.diagnosis if level.server_view else ())
        ]
    )


def _merged(found: Sequence[tuple[Level, str, str]]) -> list[str]:
    """Takes messages, each after its level and its kind."""
    by_kind = defaultdict(list)
    for level, kind, message in found:
        by_kind[kind].append((level, message))
    lines = []
    for *others, (level, message) in by_kind.values():
        also = f" Likewise at {', '.join(other.label for other, _ in others)}." if others else ""
        lines.append(f"At {level.label}: {message}{also}")
    return lines


def _objective_table(levels: Sequence[Level]) -> Table:
    judged = [(level, level.slo) for level in levels if level.slo]
    rows = [
        [
            level.label,
            verdict.outcome,
            "; ".join(dict.fromkeys(clause.reason for clause in verdict.clauses)),
            f"{verdict.good_requests:,} of {level.requests:,}",
            show(verdict.goodput_requests_per_s, "requests/s"),
            show(verdict.goodput_tokens_per_s, "tokens/s"),
        ]
        for level, verdict in judged
    ]
    header = ["Load", "Verdict", "Because", "Good", "Goodput requests/s", "Goodput tokens/s"]
    note = "A good request keeps every limit by itself; a failed one is a miss. Goodput counts only the good ones."
    return Table("The objective", header, rows, [note], text_columns=(0, 1, 2))


def _conversations_table(levels: Sequence[Level]) -> Table:
    def messages(level: Level, people: int) -> str:
        return "n/a" if level.messages_per_user_hour is None else f"{level.messages_per_user_hour * people:,.0f}"

    def first_token(number: int) -> _Column:
        def cell(level: Level) -> str:
            return show(next((turn.ttft_s.p50 for turn in level.turns if turn.turn == number), None), "s")

        return f"Turn {number}", cell

    numbers = sorted({turn.turn for level in levels for turn in level.turns})
    columns: list[_Column] = [
        ("Messages/h each", lambda level: messages(level, 1)),
        ("In all", lambda level: messages(level, level.users or 0)),
        *map(first_token, evenly_chosen(numbers, MAX_TURN_COLUMNS)),
    ]
    notes = [
        "Each user is one person. Messages/h: an hour / (the think time + the mean time of an answer).",
        "Turn: the median time to first token in that turn of a conversation.",
    ]
    return _table("Conversations", levels, columns, notes)


def _stages_table(levels: Sequence[Level]) -> Table:
    """Gives each stage a row instead of a column, since there are more stages than levels."""
    rows = [
        [name, *(show(level.stages_s.get(name, Distribution()).mean, "s") for level in levels)]
        for name in dict.fromkeys(name for level in levels for name in level.stages_s)
    ]
    note = "Means of the replies' own timings. index_and_retrieve includes the stages above it, and overall all."
    return Table("Stages of an answer", ["Stage", *(level.label for level in levels)], rows, [note])


def _defined(name: str, key: str) -> str:
    definition = FIGURES[key].definition.removeprefix("Per user: ")
    return f"{name}: {definition[0].lower()}{definition[1:]}"


def _figure(name: str, key: str, statistic: str | None = None) -> _Column:
    def cell(level: Level) -> str:
        value = figure_value(level, key, statistic)
        thin = value is not None and statistic is not None and statistic in getattr(level, key).unreliable
        return show(value, FIGURES[key].unit) + (THIN_MARK if thin else "")

    return name, cell


def _table(title: str, levels: Sequence[Level], columns: Sequence[_Column], notes: list[str]) -> Table:
    rows = [[level.label, *(cell(level) for _, cell in columns)] for level in levels]
    thin = any(cell.endswith(THIN_MARK) for row in rows for cell in row)
    return Table(title, ["Load", *(name for name, _ in columns)], rows, [*notes, THIN_NOTE] if thin else notes)
