"""The page in a real browser, over hand-made records."""

import json
import time
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect

from support.browser import LAPTOP, chromium
from support.programs import require
from support.server import PATIENCE_S, running_server
from support.telemetry import answer_from_documents, app_without_engine, dispatch, finished_request, still_model
from tokenmill.types.observation import EngineSnapshot, GpuReading, Sample

MARKUP = '<a href="#x">b</a><img src=x>%{y}&amp;'
THROW_ON_POLICY_VIOLATION = """addEventListener("securitypolicyviolation", (event) => {
    if (!event.sample.startsWith(".maplibregl")) throw Error(`${event.violatedDirective}: ${event.sample}`);
});"""

expect.set_options(timeout=PATIENCE_S * 1000)


@pytest.fixture(scope="module")
def browser():
    with chromium(require("chromium")) as browser:
        yield browser


@pytest.fixture(scope="module")
def busy_app():
    mill = still_model()
    mill.state = EngineSnapshot(running=4, waiting=7, swapped=1, kv_usage=0.5, memory_bytes={"weights": 3 * 2**20})
    with app_without_engine(mill, still_model(MARKUP)) as app:
        app.telemetry.record(finished_request(id="yesterday", ago_s=80_000, gaps_s=[0.02, 40, 0.03]))
        app.telemetry.record(finished_request(id="waited", queue_s=3, prefill_s=0.5, gaps_s=[0.25, 0.25]))
        app.telemetry.record(finished_request(id="marked-up", model_name=MARKUP, outcome="timeout"))
        yield app


@contextmanager
def dashboard(browser, app, view="", **options):
    """Fails if the page throws, breaks its content policy or asks any other server for anything."""
    with browser.new_context(viewport=LAPTOP, **options) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.add_init_script(THROW_ON_POLICY_VIOLATION)
        page.on("request", lambda request: request.url.startswith(app.url) or faults.append(request.url))
        page.goto(f"{app.url}/dashboard#{view}")
        yield page
        assert faults == []


def test_every_panel_shows_its_figures_and_what_they_rest_on(browser, busy_app):
    with dashboard(browser, busy_app) as page:
        page.select_option("#model", "mill")
        expect(page.locator("#processing .legends")).to_have_text("Running4Pending7Swapped1")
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
        footers = page.locator("section:visible > footer").all_inner_texts()
        assert len(footers) == 9
        for phrase in ("mill · ", " to ", "10 tokens in, 3 out", "concurrency 1", "greedy", "Q8", "Some processor"):
            assert all(phrase in footer for footer in footers)

        widths = [part.bounding_box()["width"] for part in page.locator("#requests tbody .bar > span").all()]
        assert [width / sum(widths) for width in widths] == pytest.approx([0, 0, 0.75, 0.125, 0.125, 0, 0], abs=0.01)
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
        page.evaluate(
            "Plotly.Fx.hover(document.querySelector('#processing .chart'), [{curveNumber: 3, pointNumber: 0}])"
        )
        expect(page.locator("#processing .hoverlayer")).to_contain_text(MARKUP)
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

    second = time.time() - 1
    with app_without_engine() as app:
        report("first", 2, 1)
        report(MARKUP, 5, 3)
        with dashboard(browser, app, "replica=gone") as page:
            search = page.locator("#retrieval tr", has_text="hybrid_query_search")
            expect(page.locator("#processing .legends")).to_contain_text("Running7")
            expect(search.locator("td")).to_have_text(["3 s", "1 s", "3 s", "2 s", "", "50%"])
            expect(page.locator("#steps tbody tr")).to_have_text(
                ["product30 ms75%", "between ops10 ms25%", "Mean of 2040 ms"]
            )
            expect(page.locator("#steps")).to_contain_text("75% of 8 drafted tokens accepted")
            expect(page.locator("#gpu .legends")).to_have_text("Utilisation60%Memory25%")
            expect(page.locator("#gpu")).to_contain_text("2 GiB of 8 GiB")

            page.select_option("#replica", MARKUP)
            expect(page.locator("#processing .legends")).to_contain_text("Running5")
            expect(search.locator("td").nth(1)).to_have_text("3 s")
            page.click("#requests tbody tr")
            expect(page.locator("#detail .body")).to_contain_text(f"Replica{MARKUP}")
            expect(page.locator("#detail .body")).to_contain_text("hybrid_query_search3 s")


def test_the_playground_streams_an_answer_and_shows_its_timeline(browser, tiny_model):
    def ask(question, mode, max_tokens=6):
        page.select_option("#ask [name=mode]", mode)
        page.fill("#ask [name=max_tokens]", str(max_tokens))
        page.fill("#ask textarea", question)
        page.keyboard.press("Enter")
        return page.locator(".turn").last

    with running_server(tiny_model, "--threads", 1) as server, dashboard(browser, server) as page:
        page.click("#open-playground")
        expect(page.locator("#ask [name=model]")).to_have_value("tiny")
        page.fill("#ask [name=temperature]", "0")
        turn = ask(MARKUP, "completion")
        expect(turn.locator(".legend > span")).to_contain_text(["Queue", "Prefill", "Decode"])
        expected = server.post("/v1/completions", {"prompt": MARKUP, "max_tokens": 6, "temperature": 0}).json()
        assert turn.locator("p").all_text_contents() == [MARKUP, expected["choices"][0]["text"]]
        expect(turn).to_contain_text(f"{expected['usage']['prompt_tokens']} tokens in")
        turn.get_by_text("Record").click()
        expect(page.locator("#detail")).to_contain_text("/v1/completions")
        page.keyboard.press("Escape")

        expect(ask("Hello", "chat").locator(".bar > span")).to_have_count(6)
        expect(ask("Hello", "documents").locator(".legend")).to_contain_text("hybrid_query_search")
        expect(ask("Word " * 9000, "completion").locator(".failure")).to_contain_text("tokens")
        expect(page.locator("#ask textarea")).to_have_value("Word " * 9000)
        page.click("#clear")
        expect(page.locator(".turn")).to_have_count(0)


def test_the_playground_shows_reasoning_and_keeps_it_and_completions_out_of_the_conversation(browser):
    def reply(route):
        asked.append(route.request.post_data_json)
        usage = {"prompt_tokens": 1, "completion_tokens": 128, "prompt_tokens_details": {"cached_tokens": 0}}
        events = [{"choices": [{"text": "a", "delta": {key: key}}]} for key in ("reasoning_content", "content")]
        events.append({"choices": [], "usage": usage, "timings": {}})
        route.fulfill(body="".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n")

    asked = []
    with app_without_engine(still_model("an-owner/a-model-with-a-long-name")) as app, dashboard(browser, app) as page:
        page.route("**/completions", reply)
        page.click("#open-playground")
        expect(page.locator("#ask [name=model] option")).to_have_count(1)
        for number, mode in enumerate(["chat", "completion", "chat"], 1):
            page.select_option("#ask [name=mode]", mode)
            page.fill("#ask textarea", f"Question {number}")
            page.keyboard.press("Enter")
            expect(page.locator(".turn .summary")).to_have_count(number)
        assert page.locator(".turn").first.locator("p").all_inner_texts()[1:] == ["reasoning_content", "content"]
        expect(page.locator(".summary").first).to_contain_text("128 out (the limit)")
        assert [message["content"] for message in asked[-1]["messages"]] == ["Question 1", "content", "Question 3"]
        assert page.locator("#send").bounding_box()["y"] == page.locator("#clear").bounding_box()["y"]
