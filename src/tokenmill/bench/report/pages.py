"""Renders the HTML reports. Each is one file that needs no network, and forbids itself any."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from tokenmill.bench.analysis.comparison import Comparison
from tokenmill.bench.analysis.definitions import show
from tokenmill.bench.report import tables
from tokenmill.bench.report.charts import Chart
from tokenmill.bench.results import Results


def run_page(results: Results, charts: Sequence[Chart]) -> str:
    return _render(
        "run.html",
        charts,
        results=results,
        predicted=tables.PREDICTED,
        basis=tables.prediction_lines(results.prediction) if results.prediction else [],
        highlights=_highlights(results),
        warnings=tables.merged_warnings(results),
        summary=tables.summary_tables(results),
        server_table=tables.server_table(results.levels),
        turns=tables.turns_table(results.levels),
        conditions=tables.conditions_table(results.levels),
        distributions=tables.distribution_tables(results.levels),
        facts=tables.setup_facts(results),
    )


def comparison_page(runs: Mapping[str, Results], comparisons: Sequence[Comparison], charts: Sequence[Chart]) -> str:
    facts = [tables.setup_facts(run) for run in runs.values()]
    rows = [[name, *(of_run[name] for of_run in facts)] for name in facts[0]]
    return _render(
        "comparison.html",
        charts,
        names=list(runs),
        warnings=[notice.message for comparison in comparisons for notice in comparison.warnings],
        ratios=[tables.ratio_table(comparison) for comparison in comparisons if comparison.ratios],
        setups=tables.Table("The runs", ["", *runs], rows, text_columns=tuple(range(len(runs) + 1))),
    )


def _highlights(results: Results) -> list[tuple[str, str, str]]:
    """Returns the headline figures, each as a name, a value and a remark.

    They describe the highest level that met the objective, or else the one with the most throughput.
    """
    met = [level for level in results.levels if level.slo and level.slo.outcome == "met"]
    level = met[-1] if met else max(results.levels, key=lambda it: it.output_tokens_per_s or it.requests_per_s or 0)
    failures, requests = (sum(getattr(each, name) for each in results.levels) for name in ("failures", "requests"))
    at = f"at {level.label}"
    return [
        ("Output throughput", show(level.output_tokens_per_s, "tokens/s"), f"tokens/s {at}"),
        ("Throughput per user", show(level.user_tokens_per_s.mean, "tokens/s"), f"tokens/s {at}"),
        ("Time to first token", show(level.ttft_s.p50, "s"), f"median {at}"),
        ("Failed requests", f"{failures:,}", f"of {requests:,} in all"),
    ]


def _render(template: str, charts: Sequence[Chart], **values: object) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(
        charts=charts,
        chart_data=[asdict(chart) for chart in charts],
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        **values,
    )
