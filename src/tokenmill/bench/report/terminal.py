"""Prints live progress on standard error, and the tables on standard output."""

import io
import math
import sys
from collections.abc import Sequence

from rich import box
from rich import table as rich_table
from rich.console import Console
from rich.live import Live
from rich.text import Text

from tokenmill.bench.analysis.comparison import Comparison
from tokenmill.bench.analysis.definitions import show
from tokenmill.bench.load.level import LevelRun
from tokenmill.bench.report import tables
from tokenmill.bench.results import Level, Results, load_label

BAR_CELLS = 20
REDRAWS_PER_S = 2  # Redraws are rare, because each takes the interpreter from the streams for a moment.
PIPE_COLUMNS = 120


def _console(*, stderr: bool = False) -> Console:
    """Returns a console without markup, so that a server's text stays text."""
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # A narrow encoding must not cost the user their table.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, PIPE_COLUMNS)
    return console


class Progress:
    """Shows a line that moves while a level runs, and leaves a line behind for each finished level."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._run: LevelRun | None = None
        self.live = Live(
            console=self._console,
            get_renderable=self._line,
            refresh_per_second=REDRAWS_PER_S,
            auto_refresh=self._console.is_terminal,
            transient=True,
        )

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def prepared(self, results: Results) -> None:
        facts = tables.setup_facts(results)
        model = results.server.model or "the model"
        if results.prediction:
            self.say(f"Predicting {model} {results.server.place}")
        else:
            self.say(f"Testing {model} at {facts['Server']}")
        self.say(f"Prompts: {facts['Prompts']}. Answers: {facts['Answers']}. Ctrl-C keeps the finished levels.")
        for notice in results.warnings:  # A replay can take hours, so its user should hear of these at once.
            self.say(f"Warning: {notice.message}")

    def level_started(self, run: LevelRun) -> None:
        self._run = run

    def level_ended(self, level: Level) -> None:
        verdict = f", objective {level.slo.outcome}" if level.slo else ""
        self.say(
            f"{level.label}: {show(level.output_tokens_per_s, 'tokens/s')} tokens/s, first token "
            f"{show(level.ttft_s.p50, 's')}, {level.failures:,} of {level.requests:,} failed{verdict}"
        )

    def _line(self) -> Text:
        if (run := self._run) is None:
            return Text("Measuring prompt lengths and warming up…", "dim")
        plan = run.plan
        share = max(len(run.records) / (plan.requests or math.inf), run.elapsed_s / (plan.duration_s or math.inf))
        filled = round(BAR_CELLS * min(1.0, share))
        return Text.assemble(
            f"{load_label(plan.users, plan.rate_per_s, plan.speed)} ",
            ("━" * filled, "blue"),
            ("─" * (BAR_CELLS - filled), "dim"),
            f" {len(run.records):,} done, {run.in_flight:,} in flight, {run.elapsed_s:.0f} s",
        )


def print_json(document: str) -> None:
    """Writes UTF-8 whatever the locale, because JSON is always UTF-8."""
    sys.stdout.buffer.write(document.encode())
    sys.stdout.flush()


def print_run(results: Results) -> None:
    console = _console()
    if results.prediction:
        console.print(f"\n{tables.PREDICTED}", style="bold yellow")
        for line in tables.prediction_lines(results.prediction):
            console.print(line, soft_wrap=True)
    if results.answer:
        console.print(f"\n{results.answer.headline}", style="bold green" if results.answer.met else "bold red")
        console.print(results.answer.limited_by)
    for table in tables.summary_tables(results):
        _print_table(console, table)
    if server_table := tables.server_table(results.levels):
        _print_table(console, server_table)
    if server_table and not results.prediction:  # A simulated server makes no diagnosis.
        console.print("\nThe server's diagnosis", style="bold")
        for line in tables.merged_diagnosis(results.levels) or ["It found nothing amiss."]:
            console.print(line, soft_wrap=True)
    _print_warnings(console, tables.merged_warnings(results))
    console.print(f"\nThe run ended because {results.ended_because}.")


def print_comparisons(comparisons: Sequence[Comparison]) -> None:
    console = _console()
    _print_warnings(console, [notice.message for comparison in comparisons for notice in comparison.warnings])
    for comparison in comparisons:
        if comparison.ratios:
            _print_table(console, tables.ratio_table(comparison))


def _print_warnings(console: Console, messages: Sequence[str]) -> None:
    if messages:
        console.print()
    for message in messages:
        console.print(Text.assemble(("Warning: ", "bold yellow"), message), soft_wrap=True)


def _print_table(console: Console, table: tables.Table) -> None:
    drawn = rich_table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(table.header):
        drawn.add_column(Text(name), justify="left" if index in table.text_columns else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    console.print(f"\n{table.title}", style="bold")
    console.print(drawn)
    for note in table.notes:
        console.print(note, style="dim")
