"""The page in a real browser, over hand-made records."""

import io
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect

from support.dashboard import MARKUP, TICK_MS, dashboard
from support.keys import named_key
from support.server import wait_for
from support.telemetry import answer_from_documents, app_without_engine, dispatch, finished_request, still_model
from tokenmill.telemetry.reports import Scope
from tokenmill.telemetry.uplink import Dispatch
from tokenmill.types.observation import EngineSnapshot, GpuReading, Sample
from tokenmill.types.usage import Usage


@pytest.fixture(scope="module")
def busy_app():
    mill = still_model()
    mill.state = EngineSnapshot(running=4, waiting=7, swapped=1, kv_usage=0.5, memory_bytes={"weights": 3 * 2**20})
    with app_without_engine(mill, still_model(MARKUP)) as app:
        app.telemetry.record(finished_request(id="yesterday", ago_s=80_000, gaps_s=[0.02, 40, 0.03]))
        app.telemetry.record(finished_request(id="waited", queue_s=3, prefill_s=0.5, gaps_s=[0.25, 0.25]))
        app.telemetry.record(finished_request(id="marked-up", model_name=MARKUP, outcome="timeout"))
        wait_for(lambda: len(app.telemetry.reports.series(Scope())["series"]) == 2, "a sample of each model")
        yield app


def test_caches_show_by_kind_and_hits_by_tier(browser):
    mill, mib = still_model(), 2**20
    pools = {"full": (1, 2, 8), "window": (3, 0, 4)}
    mill.state = EngineSnapshot(
        cache_bytes={
            kind: {"live": a * mib, "cached": b * mib, "capacity": c * mib} for kind, (a, b, c) in pools.items()
        },
        disk_cache_bytes=5 * mib,
        prefix_queries_total=1000,
        prefix_hits_total=600,
        prefix_disk_hits_total=200,
    )
    with app_without_engine(mill) as app, dashboard(browser, app) as page:
        expect(page.locator("#caches .body > div")).to_have_text(
            [
                "Full attention1 MiB of 8 MiB12.5%2 MiB kept for later prompts",
                "Sliding windows3 MiB of 4 MiB75%0 B kept for later prompts",
                "Prefix hits in memory400 tokens40%",
                "Prefix hits on disk200 tokens20%5 MiB stored",
            ]
        )


def test_every_panel_shows_its_figures_and_what_they_rest_on(browser, busy_app):
    with dashboard(browser, busy_app) as page:
        page.select_option("#model", "mill")
        expect(page.locator("#processing .strips .legend")).to_have_text(["Running4Pending7Swapped1"])
        titles = ["Diagnosis", "KV Cache Percentages", "Requests being processed", "Throughput Numbers"]
        assert page.locator("section h2").all_inner_texts()[:4] == titles
        assert page.evaluate("document.querySelector('#kv-cache .chart').data.map(t => [t.name, t.y.at(-1)])") == [
            ["GPU", 50],
            ["CPU", 0],
        ]
        expect(page.locator("#kv-cache")).to_contain_text("primary pool, in RAM")
        expect(page.locator("#diagnosis code").first).to_have_text("--max-concurrent")
        expect(page.locator("#latency tbody tr").first).to_contain_text("Time to first token13.5 s3.5 s3.5 s*")
        expect(page.locator("#errors .meter b")).to_have_text(["0"] * 5)
        expect(page.locator("#memory .headline")).to_contain_text("3 MiB")
        footers = page.locator("section:visible:not(#usage) > footer").all_inner_texts()
        assert len(footers) == 9
        for phrase in ("mill · ", " to ", "10 tokens in, 3 out", "concurrency 1", "greedy", "Q8", "Some processor"):
            assert all(phrase in footer for footer in footers)

        widths = [part.bounding_box()["width"] for part in page.locator("#requests tbody .bar > span").all()]
        assert [width / sum(widths) for width in widths] == pytest.approx(
            [0, 0, 0, 0.75, 0, 0.125, 0.125, 0, 0], abs=0.01
        )
        for width in (1440, 700, 375):
            page.set_viewport_size({"width": width, "height": 720})
            page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")


def test_a_request_is_found_by_id_by_time_and_as_the_slowest(browser, busy_app):
    with dashboard(browser, busy_app) as page:
        page.fill("#request-id", " yesterday ")
        page.keyboard.press("Enter")
        expect(page.locator("#detail .chart .trace")).to_have_count(1)
        assert page.evaluate("document.querySelector('#detail .chart').data[0].y") == [20, 40_000, 30]
        page.keyboard.press("Escape")
        page.fill("#request-id", MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("#detail")).to_contain_text("No request has this id")
        page.keyboard.press("Escape")

        page.select_option("#range", "86400")
        page.select_option("#order", "slowest")
        expect(page.locator("#requests .id").first).to_have_attribute("title", "yesterday")

        page.select_option("#range", "900")
        page.click("#pick-time")
        page.fill("#until", time.strftime("%Y-%m-%dT%H:%M", time.localtime(time.time() - 79_500)))
        expect(page.locator("#requests .id")).to_have_text(["…esterday"])
        expect(page.locator("#connection")).to_have_text("History")
        page.click("#requests tbody tr")
        expect(page.locator("#detail-title")).to_have_text("yesterday")


def test_a_model_name_stays_text_and_the_theme_can_change(browser, busy_app):
    with dashboard(browser, busy_app, color_scheme="dark") as page:
        expect(page.locator("#processing .legend .name")).to_have_text(["mill", MARKUP])
        for selector in ("#model", "#diagnosis", "#requests"):
            expect(page.locator(selector)).to_contain_text(MARKUP)
        assert page.locator("main a, main img").count() == 0

        expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
        page.click("#theme")
        expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
        expect(page.locator("#processing .js-line").first).to_have_css("stroke", "rgb(37, 99, 235)")


def test_the_page_asks_for_each_key_that_it_needs(browser):
    def sign_in(key):
        page.fill("#key", key)
        page.keyboard.press("Enter")

    with app_without_engine(still_model(), api_key="user", admin_key="admin") as app, dashboard(browser, app) as page:
        app.telemetry.record(finished_request())
        sign_in("wrong")
        expect(page.locator("#sign-in-reason")).to_contain_text("refused that key")
        sign_in("user")
        expect(page.locator("#errors .headline")).to_contain_text("0 of 1 failed")
        expect(page.locator("#requests tbody tr")).to_have_count(0)
        page.click("text=Enter the admin key")
        sign_in("admin")
        expect(page.locator("#requests tbody tr")).to_have_count(1)
        assert "admin" not in page.url


def test_the_page_starts_empty_rests_while_hidden_and_outlives_a_restart(browser, tmp_path):
    hide = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    count_fetches = "() => { const real = fetch; window.fetches = 0; fetch = (...all) => (fetches++, real(...all)); }"
    (tmp_path / "history.sqlite3").write_text("damaged " * 100)
    with ExitStack() as first_run:
        app = first_run.enter_context(app_without_engine(still_model()))
        with dashboard(browser, app, "model_name=gone") as page:
            expect(page.locator("#diagnosis")).to_contain_text("No request ended in this range")
            first_run.close()
            expect(page.locator("#connection")).to_have_text("Disconnected")

            page.clock.install()
            page.evaluate(count_fetches)
            page.evaluate(hide, True)
            page.clock.run_for(60_000)
            assert page.evaluate("fetches") == 0
            page.evaluate(hide, False)
            with app_without_engine(still_model(), port=app.port, data_dir=tmp_path):
                expect(page.locator("#connection")).to_have_text("Live")
                expect(page.locator("#banner")).to_contain_text("Cannot keep history in")


def test_a_clusters_page_adds_up_its_replicas_and_shows_their_gpus_ops_and_retrieval(browser):
    def report(replica, running, search_s):
        sample = Sample(
            model_name="mill", start_unix=second - 1, end_unix=second, snapshot=EngineSnapshot(running=running),
            prompt_tokens_per_s=0, generation_tokens_per_s=0, op_seconds={"decode": {"product": 0.3}},
            counted={"prefill_steps": 0, "prefill_seconds": 0, "decode_steps": 10, "decode_seconds": 0.4},
            gpus=(GpuReading(uuid=replica, name="Card", used_bytes=2**30, total_bytes=2**32, utilization_percent=60),),
        )  # fmt: skip
        retrieval = answer_from_documents({"hybrid_query_search": search_s, "decode": 2})
        request = finished_request(id=replica, retrieval=retrieval, drafted_tokens=4, accepted_tokens=3)
        app.telemetry.receive(dispatch(replica, sample, request))

    with app_without_engine() as app:
        second = time.time() - 1
        report("first", 2, 1)
        report(MARKUP, 5, 3)
        with dashboard(browser, app, f"replica=gone&until={time.time()}") as page:
            search = page.locator("#retrieval tr", has_text="hybrid_query_search")
            expect(page.locator("#processing .legend")).to_contain_text("Running7")
            expect(search.locator("td")).to_have_text(["3 s", "1 s", "3 s", "2 s", "", "50%"])
            expect(page.locator("#steps tbody tr")).to_have_text(
                ["product30 ms75%", "between ops10 ms25%", "Mean of 2040 ms"]
            )
            expect(page.locator("#steps")).to_contain_text("75% of 8 drafted tokens accepted")
            expect(page.locator("#gpu .legend")).to_have_text("Utilisation60%Memory25%")
            expect(page.locator("#gpu")).to_contain_text("2 GiB of 8 GiB")

            page.select_option("#replica", MARKUP)
            expect(page.locator("#processing .legend")).to_contain_text("Running5")
            expect(search.locator("td").nth(1)).to_have_text("3 s")
            page.click("#requests tbody tr")
            expect(page.locator("#detail .body")).to_contain_text(f"Replica{MARKUP}")
            expect(page.locator("#detail .body")).to_contain_text("hybrid_query_search3 s")


def sample(end_unix, model_name="mill", ops=(), **state):
    steps = {"prefill_steps": 1, "prefill_seconds": 1, "decode_steps": 1, "decode_seconds": 1}
    return Sample(
        model_name=model_name, start_unix=end_unix - 1, end_unix=end_unix, snapshot=EngineSnapshot(**state),
        prompt_tokens_per_s=0, generation_tokens_per_s=0, counted=steps,
        op_seconds={kind: dict.fromkeys(ops, 0.05) for kind in ("prefill", "decode") if ops},
    )  # fmt: skip


def report_samples(app, *samples):
    """Hands over made-up samples as a replica would, since a model's own are taken only as time passes."""
    names = dict.fromkeys(each.model_name for each in samples)
    models = tuple((still_model(name, replica="only").info, EngineSnapshot()) for name in names)
    app.telemetry.receive(Dispatch("only", models, tuple(replace(each, replica="only") for each in samples)))


def reload_panels(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def test_the_diagnosis_is_green_only_while_requests_succeed(browser):
    refused = {"model_name": None, "outcome": "validation", "error_code": "invalid_api_key"}
    with app_without_engine(still_model()) as app:
        app.telemetry.record(finished_request(retrieval=answer_from_documents({"prefill": 0.1, "decode": 0.74})))
        with dashboard(browser, app) as page:
            card = page.locator(".finding")
            expect(card.locator("h3")).to_have_text("No bottleneck found")  # an answer of 0.84 s is not long
            green = card.evaluate("card => getComputedStyle(card).borderLeftColor")

            app.telemetry.record(finished_request(**refused))
            reload_panels(page)
            expect(card.locator("h3")).to_have_text("Of 2 requests, 1 failed")
            expect(card).not_to_have_css("border-left-color", green)

            for _ in range(19):
                app.telemetry.record(finished_request(**refused))
            reload_panels(page)
            expect(card).to_contain_text("20 of 21 requests were refused: 20 with invalid_api_key")
            expect(card.locator("code")).to_have_text("--api-key")
            expect(card).not_to_have_css("border-left-color", green)


def test_a_finding_and_its_models_bar_give_the_same_share(browser):
    with app_without_engine(still_model(), still_model("other")) as app:
        app.telemetry.record(finished_request(ago_s=20, prefill_s=0.8, gaps_s=[6]))
        app.telemetry.record(finished_request(queue_s=3.2, prefill_s=0, gaps_s=[], outcome="client_left"))
        app.telemetry.record(finished_request(receive_s=2, outcome="validation"))
        app.telemetry.record(finished_request(model_name="other", ago_s=200, gaps_s=[100]))
        with dashboard(browser, app) as page:
            expect(page.locator(".finding .evidence")).to_have_text(
                "Requests spent 32% of their time in the queue, at worst 3.2 s. 1 timed out or lost their client there."
            )
            mill, other = page.locator("#diagnosis .time-split").all()
            expect(mill).to_contain_text("millMean of 2 requests5 sReceive0%Model load0%Validation0%Queue32%")
            expect(other).to_contain_text("Queue0%")
            widths = [part.bounding_box()["width"] for part in mill.locator(".bar > span").all()]
            assert widths[3] / sum(widths) == pytest.approx(0.32, abs=0.01)


def test_over_24_hours_the_legends_are_current_and_a_lost_server_shows_at_the_next_tick(browser):
    def running_now():
        return app.telemetry.reports.series(Scope(window_s=5))["series"][0]["points"]["running"][-1]

    def set_running(count):
        mill.state = EngineSnapshot(running=count)
        wait_for(lambda: app.telemetry.reports.series(Scope())["series"] and running_now() == count, "a sample")

    mill = still_model()
    with ExitStack() as serving:
        app = serving.enter_context(app_without_engine(mill))
        set_running(9)
        set_running(2)
        with dashboard(browser, app, "window=86400", still_clock=True) as page:
            legend, connection = page.locator("#processing .legend b").first, page.locator("#connection")
            expect(legend).to_have_text("2")
            assert page.evaluate("Math.max(...document.querySelector('#processing .chart').data[0].y)") == 9
            expect(page.locator("#pace")).to_have_text("Panels update every 120 s")

            asked = []
            page.on("request", lambda request: asked.append(request.url.removeprefix(app.url)))
            set_running(3)
            page.clock.run_for(TICK_MS)
            expect(legend).to_have_text("3")
            assert asked == ["/stats/series?window=5"]

            held = []
            page.route("**/stats/series?*", lambda route: held.append(route))  # as from a server that hangs
            page.clock.run_for(3 * TICK_MS)
            expect(connection).to_have_text("Disconnected")
            for route in held:
                route.abort()
            page.unroute_all()
            page.clock.run_for(TICK_MS)
            expect(connection).to_have_text("Live")

            serving.close()
            page.clock.run_for(TICK_MS)
            expect(connection).to_have_text("Disconnected")
            expect(legend).to_have_text("\N{EN DASH}")


def test_a_model_that_is_no_longer_served_has_lines_but_no_figures(browser):
    with app_without_engine() as app:
        report_samples(app, sample(time.time() - 60, running=7))
        with dashboard(browser, app) as page:
            expect(page.locator("#processing .legend b")).to_have_text(["\N{EN DASH}"] * 3)
            assert page.evaluate("document.querySelector('#processing .chart').data[0].y") == [7]


def colours_in(chart):
    """How many pixels of the chart have each line's colour, and how far the first line's rise above its lowest."""
    pixels = imread(io.BytesIO(chart.screenshot()))[:, :, :3] * 255
    colours = chart.evaluate("chart => chart.data.map((trace) => trace.line.color)")
    masks = [np.abs(pixels - list(bytes.fromhex(colour[1:]))).max(axis=2) < 40 for colour in colours]
    rows = np.flatnonzero(masks[0].any(axis=1))
    return [int(mask.sum()) for mask in masks], np.ptp(rows) / len(pixels) if len(rows) else 0


def test_a_cache_that_is_barely_used_has_a_curve_and_equal_lines_all_show(browser):
    now = time.time()
    with app_without_engine(still_model(), still_model("other")) as app:
        for name, usage in [("mill", 0.002), ("other", 0.9)]:
            levels = {"running": 2, "waiting": 2, "swapped": 2}
            samples = [sample(now - 100 - age, name, kv_usage=usage * (age // 10 % 2), **levels) for age in range(61)]
            report_samples(app, *samples)
        with dashboard(browser, app, f"window=60&until={now - 100}", device_scale_factor=2) as page:
            expect(page.locator("#processing .legend .name")).to_have_text(["mill", "other"])
            for chart in page.locator("#processing .chart").all():
                counts, _ = colours_in(chart)
                assert len(counts) == 3
                assert min(counts) > 0.15 * sum(counts)
            for chart, top in zip(page.locator("#kv-cache .chart").all(), ("0.2%", "100%"), strict=True):
                expect(chart.locator(".ytick").last).to_have_text(top)
                assert colours_in(chart)[1] > 0.5


def test_over_24_hours_a_brief_run_between_restarts_can_be_seen(browser):
    with app_without_engine() as app:
        report_samples(app, *(sample(time.time() - ago_s, running=1, waiting=1, swapped=1) for ago_s in (9000, 3000)))
        with dashboard(browser, app, "window=86400", device_scale_factor=2) as page:
            counts, _ = colours_in(page.locator("#processing .chart"))
            assert len(counts) == 3
            assert min(counts) > 50


def test_no_card_is_left_blank_and_the_waterfall_comes_before_the_profiles(browser):
    blank_px = """() => [...document.querySelectorAll("section:not([hidden]) > footer")].map((footer) =>
        footer.getBoundingClientRect().top - footer.previousElementSibling.getBoundingClientRect().bottom
    )"""
    ops = ["query+key+value", "attention_output", *(f"op_{number}" for number in range(9))]
    names = ["mill", "an-owner/a-model-with-a-long-name"]
    with app_without_engine(*map(still_model, names)) as app:
        report_samples(app, *(sample(time.time() - 9, name, ops) for name in names))
        app.telemetry.record(finished_request(retrieval=answer_from_documents({"decode": 1})))
        with dashboard(browser, app) as page:
            for model_name, tables in [("", 4), ("mill", 2)]:
                page.select_option("#model", model_name)
                expect(page.locator("#steps table")).to_have_count(tables)
                for width in (1440, 1280, 1100):
                    page.set_viewport_size({"width": width, "height": 900})
                    assert max(page.evaluate(blank_px)) < 150
                    tops = [page.locator(panel).bounding_box()["y"] for panel in ("#requests", "#retrieval", "#steps")]
                    assert tops == sorted(tops)


def test_usage_shows_by_key_for_the_chosen_days_and_a_key_sees_only_its_own(browser):
    with app_without_engine(still_model(), keys=(named_key("sales"),), admin_key="admin") as app:
        app.telemetry.record(finished_request(key_name="sales", usage=Usage(1, 1200, 800, 50, 1.0)))
        app.telemetry.record(finished_request(key_name="legal", model_name=MARKUP, usage=Usage(1, 7, 0, 9, 3.0)))
        app.telemetry.record(finished_request(key_name="sales", ago_s=99 * 86_400, usage=Usage(4, 0, 0, 0, 4.0)))
        with dashboard(browser, app) as page:
            rows = page.locator("#usage tbody tr")
            page.fill("#key", "sales")
            page.keyboard.press("Enter")
            expect(rows).to_have_text(["salesmill11,200800501 s100%", "Total11,200800501 s"])
            page.click("text=Enter the admin key")
            page.fill("#key", "admin")
            page.keyboard.press("Enter")
            expect(rows.first).to_have_text(f"legal{MARKUP}17093 s75%")
            page.select_option("#days", "all")
            expect(rows.first).to_have_text("salesmill51,200800505 s62.5%")
