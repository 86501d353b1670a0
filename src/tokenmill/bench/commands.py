"""Runs `bench` and `bench compare`, from their settings to the report's files and the printed tables."""

import asyncio
import contextlib
import json
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tokenmill.bench.analysis.comparison import compare
from tokenmill.bench.client.target import ServerError
from tokenmill.bench.load.run import LoadTest
from tokenmill.bench.load.server import Server
from tokenmill.bench.report import pages, spreadsheets, terminal
from tokenmill.bench.report.charts import Chart, build_charts
from tokenmill.bench.report.folder import COMPARISON_FILE, PAGE_FILE, Folder
from tokenmill.bench.report.stages import stage_charts
from tokenmill.bench.report.turns import turn_charts
from tokenmill.bench.results import RESULTS_FILE, Notice, Results, dump_results, load_results
from tokenmill.bench.settings import BenchSettings
from tokenmill.errors import SettingsError
from tokenmill.wording import escaped

COMPARISON_VERSION = 1


def run_load_test(
    settings: BenchSettings,
    out: Path | None,
    *,
    overwrite: bool,
    as_json: bool,
    server: Server | None = None,
    loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> Results:
    """Tests the server at the settings' URL, or a simulated `server` on the event loop that keeps its time."""
    folder = Folder(out, "predict" if server and server.simulated else "bench", overwrite=overwrite)
    progress = terminal.Progress()
    if settings.trace and server is None:
        progress.say(f"Reading {escaped(str(settings.trace))}")
    test = LoadTest(settings, progress, lambda results: folder.write({RESULTS_FILE: dump_results(results)}), server)
    _allow_many_sockets()
    with (
        progress.live,
        contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError),
        asyncio.Runner(loop_factory=loop_factory) as runner,
    ):
        runner.run(_until_terminated(test))
    if (results := test.results) is None or not results.levels:
        progress.say("Interrupted before the first level ended, so there is no report.")
        raise KeyboardInterrupt
    if results.status == "running":
        results.status, results.ended_because = "interrupted", "it was interrupted"
        results.warnings.append(Notice(code="interrupted", message="The run was interrupted; these levels finished."))
    write_report(results, folder, as_json=as_json)
    if results.status == "failed":
        raise ServerError(f"Every request failed. {results.levels[0].raw_requests[0].error_message}")
    return results


def write_report(results: Results, folder: Folder, *, as_json: bool) -> None:
    """Writes every file of a run's report, and prints its tables or its JSON."""
    document = dump_results(results)
    folder.write({RESULTS_FILE: document})
    charts = _charts({"": results})
    folder.write(
        {
            "levels.csv": spreadsheets.levels_csv(results),
            "requests.csv": spreadsheets.requests_csv(results),
            PAGE_FILE: pages.run_page(results, charts),
        }
    )
    folder.write_images(charts)
    # Printing comes last, so that a closed pipe cannot cost the user a file.
    if as_json:
        terminal.print_json(document)
    else:
        terminal.print_run(results)
    print(f"Report: {folder.path / PAGE_FILE}", file=sys.stderr)


def compare_runs(paths: Sequence[Path], out: Path | None, *, overwrite: bool, as_json: bool) -> None:
    if len(paths) < 2:
        raise SettingsError("Give at least two runs to compare: tokenmill bench compare A B")
    named = zip(_run_names(paths), map(load_results, paths), strict=True)
    runs = {f"{name} (predicted)" if run.prediction else name: run for name, run in named}
    if empty := [name for name, run in runs.items() if not run.levels]:
        raise SettingsError(f"The run {empty[0]} has no levels.")
    first, *other_flags = dict.fromkeys(run.levels[0].load_flag for run in runs.values())
    if other_flags:
        raise SettingsError(
            f"A run by {first} and a run by {other_flags[0]} have no level in common, so they cannot be compared."
        )
    if out and (out / RESULTS_FILE).exists():
        raise SettingsError(f"{out} holds a run's own report. Give the comparison another --out.")
    folder = Folder(out, "compare", overwrite=overwrite)
    (baseline_name, baseline), *others = runs.items()
    comparisons = [compare(baseline, other, (baseline_name, name)) for name, other in others]
    document = {
        "format": "tokenmill-bench-comparison",
        "version": COMPARISON_VERSION,
        "comparisons": [asdict(comparison) for comparison in comparisons],
    }
    text = json.dumps(document, indent=2) + "\n"
    charts = _charts(runs)
    folder.write({COMPARISON_FILE: text, PAGE_FILE: pages.comparison_page(runs, comparisons, charts)})
    folder.write_images(charts)
    if as_json:
        terminal.print_json(text)
    else:
        terminal.print_comparisons(comparisons)
    print(f"Report: {folder.path / PAGE_FILE}", file=sys.stderr)


def _charts(runs: Mapping[str, Results]) -> list[Chart]:
    charts = [*stage_charts(runs), *build_charts(runs), *turn_charts(runs)]
    # An image is passed on without its report, so its title has the mark. In an overlay, the legend says which run.
    predicted = [run.prediction is not None for run in runs.values()]
    mark = " (predicted)" if all(predicted) else " (measured and predicted)" if any(predicted) else ""
    return [replace(chart, title=chart.title + mark) for chart in charts]


async def _until_terminated(test: LoadTest) -> None:
    """Runs the test, and cancels it on SIGTERM as asyncio does on Ctrl-C, so that the finished levels are kept."""
    running = asyncio.ensure_future(test.run())
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
    await running


def _allow_many_sockets() -> None:
    """Raises the limit on open files.

    The usual soft limit of 1,024, or 256 on macOS, would fail requests, and the report would blame the server.
    """
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # macOS reports no hard limit, but refuses a soft limit above 10,240.
        wanted = max(soft, 10_240) if hard == resource.RLIM_INFINITY else hard
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _run_names(paths: Sequence[Path]) -> list[str]:
    """Names each run after its folder, or after its file if that was renamed. Equal names get a number."""
    places = [path.resolve() for path in paths]
    names = [(place.parent if place.name == RESULTS_FILE else place).name.removesuffix(".json") for place in places]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
