import csv
import io
from dataclasses import replace

import pytest

from support.browser import chromium
from support.load_tests import WORKLOAD, level, record, results, warnings
from support.programs import require
from tokenmill.bench.analysis.comparison import compare
from tokenmill.bench.analysis.definitions import FIGURES, TWO_THROUGHPUTS
from tokenmill.bench.report import pages, spreadsheets, terminal
from tokenmill.bench.report.charts import build_charts
from tokenmill.bench.report.images import draw_images
from tokenmill.bench.report.stages import stage_charts
from tokenmill.bench.results import Finding, ServerView

MARKUP = "</script><img src=x onerror=alert(1)><a href='x'>[/bold] $\\frac$"


def sweep(**server):
    levels = [level([record(0, 0.5 * n, 0.25 * n, user=user) for user in range(n)], n) for n in (1, 2, 4)]
    return results(levels, **server)


def test_the_five_plots_show_this_runs_figures():
    charts = build_charts({"": sweep()})
    assert {chart.title: [(point.x, point.y) for point in chart.series[0].points] for chart in charts} == {
        "System throughput over latency": [(1, 5), (2, 5), (4, 5)],
        "Throughput per user over users": [(1, 5), (2, 2.5), (4, 1.25)],
        "Throughput over users": [(1, 5 / 1.5), (2, 10 / 3), (4, 20 / 6)],
        "Time to first token over users": [(1, 0.5), (2, 1), (4, 2)],
        "Average latency over users": [(1, 1), (2, 2), (4, 4)],
    }
    assert "falls, from 5.00 tokens/s at 1 user to 1.25 tokens/s at 4 users" in charts[1].sentences[0]
    assert "too few requests" in charts[3].sentences[0]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"chunks": 1}, "one piece"), ({"output_tokens": None}, "how many tokens"), ({"error": "timeout"}, "failed")],
)
def test_an_empty_plot_says_why(fields, reason):
    run = results([level([record(**fields)])])
    charts = build_charts({"": run})
    assert not charts[0].series
    assert reason in charts[0].sentences[0]
    assert charts[0].sentences[0] in pages.run_page(run, charts)


def test_a_servers_text_is_no_formula_in_a_spreadsheet():
    run = results([level([record(error="internal", error_message="x;=2+2", finish_reason="@SUM(1)")])], model="=1+1")
    (by_level,) = csv.DictReader(io.StringIO(spreadsheets.levels_csv(run).decode()))
    (by_request,) = csv.DictReader(io.StringIO(spreadsheets.requests_csv(run).decode()))
    assert (by_level["model"], by_level["errors_internal"]) == ("'=1+1", "1")
    assert (by_request["error_message"], by_request["finish_reason"], by_request["ttft_s"]) == (
        "x;'=2+2",
        "'@SUM(1)",
        "",
    )


def test_text_stays_text_in_the_terminal_and_in_images(capsys):
    terminal.print_run(results([level([record(), record(error="internal", error_message=MARKUP)])]))
    assert MARKUP in capsys.readouterr().out
    images = draw_images(build_charts({MARKUP: sweep(), "_b": sweep()})[0])
    assert images["system-throughput-over-latency.png"].startswith(b"\x89PNG")
    assert b"<img" not in images["system-throughput-over-latency.svg"]


def test_both_pages_draw_offline_in_a_browser_and_text_stays_text(tmp_path):
    run = sweep(model=MARKUP, hardware=MARKUP)
    finding = Finding(title=MARKUP, evidence="", advice="")
    run.levels[0].server_view = ServerView(requests=1, stages_s={MARKUP: 0.1}, diagnosis=[finding])
    runs = {MARKUP: run, "b": sweep()}
    documents = {
        "run": pages.run_page(run, build_charts({"": run})),
        "comparison": pages.comparison_page(runs, [compare(*runs.values(), tuple(runs))], build_charts(runs)),
    }
    texts, faults = {}, []
    with chromium(require("chromium")) as browser:
        page = browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        for name, document in documents.items():
            (path := tmp_path / f"{name}.html").write_text(document, encoding="utf-8")
            page.goto(path.as_uri(), timeout=0)
            assert page.locator(".plot:has(.point)").count() == 5
            assert page.locator("main img, main a").count() == 0
            assert MARKUP in page.inner_text("h1")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            texts[name] = page.inner_text("main")
        assert page.locator(".legendtext").first.text_content() == MARKUP
    assert not faults
    assert TWO_THROUGHPUTS in texts["run"]
    assert all(FIGURES[key].definition in texts["run"] for key in ("ttft_s", "total_s", "latency_s", "itl_s"))
    assert texts["comparison"].index("The model differs") < texts["comparison"].index("System throughput")


def test_the_stages_of_answers_from_documents_stack_up_to_overall(capsys):
    def answer(queue_s):
        stages = {"hybrid_query_search": 1, "index_and_retrieve": 1, "queue": queue_s, "overall": queue_s + 1.5}
        return record(stages_s=stages)

    run = results([level([answer(0)]), level([record(error="overload"), answer(2), answer(4)], users=3)])
    (chart,) = stage_charts({"": run})
    assert chart.bars == ["1 user", "3 users"]
    layers = {layer.name: [point.y for point in layer.points] for layer in chart.series}
    assert layers == {"hybrid_query_search": [1, 1], "queue": [0, 3], "the rest": [0.5, 0.5]}
    assert "queue at 3 users, with 3.00 s of 4.50 s" in chart.sentences[0]
    assert stage_charts({"": sweep()}) == []

    rows = csv.DictReader(io.StringIO(spreadsheets.requests_csv(run).decode()))
    assert [row["queue_s"] for row in rows] == ["0", "", "2", "4"]
    terminal.print_run(run)
    assert "index_and_retrieve 1.00 s 1.00 s" in " ".join(capsys.readouterr().out.split())
    assert "no_search" not in warnings(run.levels[0])
    assert "no_search" in warnings(level([record(stages_s={"hybrid_query_search": 0, "overall": 1})]))


def test_accepted_drafts_are_reported_and_doubted_unless_the_answers_are_natural(capsys):
    records = [record(chunks=10, drafted_tokens=8, accepted_tokens=6), record(chunks=10)]
    synthetic = level(records)
    assert (synthetic.acceptance_rate, synthetic.speculated_share) == (0.75, 0.3)
    terminal.print_run(results([synthetic]))
    assert "75% 30%" in " ".join(capsys.readouterr().out.split())

    own = replace(WORKLOAD, prompts_sha256="abc")
    assert "flatters speculative decoding" in warnings(synthetic)["speculation"]
    assert "speculation" in warnings(level(records, workload=replace(own, body={"ignore_eos": True})))
    assert "speculation" not in warnings(level(records, workload=own))
    comparison = compare(results([level([record(chunks=10)] * 2)]), results([synthetic]), ("plain", "drafting"))
    assert "speculation" in warnings(comparison)
