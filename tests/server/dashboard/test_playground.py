"""The playground in a real browser, and the page's account of what real requests did."""

import json
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from support.dashboard import MARKUP, TICK_MS, dashboard
from support.scripted_server import scripted_server
from support.server import running_server
from support.telemetry import app_without_engine, still_model


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """Serves a model that chats between two that have no chat template, as GPT-2 has none."""
    plain = shutil.copytree(tiny_model, tmp_path_factory.mktemp("models") / "plain")
    settings = json.loads((plain / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (plain / "tokenizer_config.json").write_text(json.dumps(settings))
    with running_server(f"first={plain}", tiny_model, f"last={plain}", "--threads", 1, "--api-key", "key") as server:
        yield server


@pytest.fixture
def page(browser, server):
    with dashboard(browser, server) as page:
        page.fill("#key", "key")
        page.keyboard.press("Enter")
        expect(page.locator("#connection")).to_have_text("Live")
        yield page


def post(server, path, body, key="key"):
    return server.post(path, body, headers={"Authorization": f"Bearer {key}"})


def test_the_playground_offers_the_filtered_model_or_else_the_first_that_chats(page):
    def expect_choice(name, mode):
        expect(model).to_have_value(name)
        expect(page.locator("#ask [name=mode]")).to_have_value(mode)

    def expect_an_answer_from(name):
        page.click("#clear")
        page.fill("#ask textarea", "Hello")
        page.keyboard.press("Enter")
        expect(page.locator(".turn .summary")).to_contain_text(" in all")
        expect(page.locator(".turn .asked")).to_contain_text(name)

    def reopen(filtered):
        page.keyboard.press("Escape")
        page.select_option("#model", filtered)
        page.click("#open-playground")

    page.click("#open-playground")
    page.fill("#ask [name=max_tokens]", "2")
    model = page.locator("#ask").get_by_role("combobox", name="Model")
    expect(model.locator("option")).to_have_text(["first (no chat template)", "tiny", "last (no chat template)"])
    expect_choice("tiny", "chat")
    expect_an_answer_from("tiny")
    model.select_option("first")
    reopen("")
    expect_choice("first", "completion")
    reopen("last")
    expect_choice("last", "completion")
    expect_an_answer_from("last")
    model.select_option("tiny")
    expect_choice("tiny", "chat")


def test_each_refusal_shows_its_code_and_field_and_is_found_by_the_id_on_screen(page, server):
    post(server, "/v1/completions", {"prompt": "a"}, key="wrong")
    post(server, "/v1/completions", {"prompt": "a", "model": "nobody"})
    refusal = post(server, "/v1/completions", {"prompt": "a", "temperature": -1})
    post(server, "/v1/completions", {"prompt": "a", "structured_outputs": {"x" * 5000: 1}})
    page.select_option("#outcome", "validation")
    outcomes = page.locator("#requests td:has(.pill)")
    expect(outcomes).to_contain_text(
        [
            "invalid_requeststructured_outputs.xxx",
            "invalid_requesttemperature",
            "model_not_foundmodel",
            "invalid_api_key",
        ]
    )
    assert outcomes.first.bounding_box()["width"] < 350
    for cause in ("invalid_api_key1", "model_not_foundmodel1", "invalid_requesttemperature1"):
        expect(page.locator("#errors")).to_contain_text(cause)

    shown = page.locator("#requests .id").nth(1).inner_text()
    for typed in (shown, shown.removeprefix("…"), shown.replace("…", "...")):
        page.fill("#request-id", typed)
        with page.expect_response("**/stats/requests/*") as lookup:
            page.keyboard.press("Enter")
        assert lookup.value.ok
        expect(page.locator("#detail")).to_be_visible()
        expect(page.locator("#detail-title")).to_have_text(refusal.headers["x-request-id"])
        expect(page.locator("#detail")).to_contain_text("invalid_requestStatus400 validationField at faulttemperature")
        page.keyboard.press("Escape")


def test_the_list_of_models_fills_once_the_server_is_back(browser):
    with ExitStack() as first_run:
        app = first_run.enter_context(app_without_engine(still_model("before")))
        with dashboard(browser, app, still_clock=True) as page:
            expect(page.locator("#connection")).to_have_text("Live")
            first_run.close()
            page.click("#open-playground")
            options = page.locator("#ask [name=model] option")
            expect(options).to_have_text(["Waiting for the server"])
            models = still_model("embedder", task="embed"), still_model("after", has_chat_template=True)
            with app_without_engine(*models, port=app.port):
                page.clock.run_for(TICK_MS)
                expect(options).to_have_text(["after"])


def test_a_double_click_sends_once_and_a_stopped_turn_stays_in_the_conversation(browser):
    with (
        app_without_engine(still_model(has_chat_template=True)) as app,
        scripted_server(model="mill", fault=lambda number: 400 if number == 1 else "hang") as answers,
        dashboard(browser, app) as page,
    ):
        page.route("**/completions", lambda route: route.continue_(url=f"{answers.url}/v1/chat/completions"))
        page.click("#open-playground")
        expect(page.locator("#ask [name=model]")).to_have_value("mill")
        turn = page.locator(".turn").last
        page.fill("#ask textarea", "Stop this")
        page.dblclick("#send", delay=50)
        expect(turn.locator(".answer")).to_have_text("tok tok")
        expect(page.locator("#stop")).to_be_enabled()
        page.dblclick("#stop", delay=50)
        expect(turn).to_contain_text("Stopped.")

        page.fill("#ask textarea", "Refuse this")
        page.dblclick("#send", delay=150)
        expect(turn).to_contain_text("failed, not part of the conversation")
        page.fill("#ask textarea", "Go on")
        page.keyboard.press("Enter")
        expect(turn.locator(".answer")).to_have_text("tok tok")
        assert [[message["content"] for message in served.body["messages"]] for served in answers.load] == [
            ["Stop this"],
            ["Stop this", " tok tok", "Refuse this"],
            ["Stop this", " tok tok", "Go on"],
        ]


def test_a_turn_that_is_stopped_before_its_first_word_does_not_spoil_the_next(page):
    held = []
    page.route("**/completions", lambda route: held.append(route), times=1)
    page.click("#open-playground")
    expect(page.locator("#ask [name=model]")).to_have_value("tiny")
    page.fill("#ask [name=max_tokens]", "2")
    page.fill("#ask textarea", "First")
    with page.expect_request("**/completions"):
        page.keyboard.press("Enter")
    page.click("#stop")
    expect(page.locator(".turn")).to_contain_text("Stopped.")
    for route in held:
        route.abort()
    page.fill("#ask textarea", "Second")
    with page.expect_response("**/completions") as reply:
        page.keyboard.press("Enter")
    assert reply.value.ok
    assert [message["content"] for message in reply.value.request.post_data_json["messages"]] == ["First", "", "Second"]


def test_the_playground_streams_an_answer_and_shows_its_timeline(page, server):
    def ask(question, mode, max_tokens=6):
        page.select_option("#ask [name=mode]", mode)
        page.fill("#ask [name=max_tokens]", str(max_tokens))
        page.fill("#ask textarea", question)
        page.keyboard.press("Enter")
        return page.locator(".turn").last

    page.click("#open-playground")
    expect(page.locator("#ask [name=model]")).to_have_value("tiny")
    page.fill("#ask [name=temperature]", "0")
    turn = ask(MARKUP, "completion")
    expect(turn.locator(".legend > span")).to_contain_text(["Queue", "Prefill", "Decode"])
    expected = post(
        server, "/v1/completions", {"model": "tiny", "prompt": MARKUP, "max_tokens": 6, "temperature": 0}
    ).json()
    assert turn.locator("p").all_text_contents() == [MARKUP, expected["choices"][0]["text"]]
    expect(turn).to_contain_text(f"{expected['usage']['prompt_tokens']} tokens in")
    turn.get_by_text("Record").click()
    expect(page.locator("#detail")).to_contain_text("/v1/completions")
    page.keyboard.press("Escape")

    expect(ask("Hello", "chat").locator(".bar > span")).to_have_count(7)
    expect(ask("Hello", "documents").locator(".legend")).to_contain_text("hybrid_query_search")
    expect(ask("Word " * 9000, "completion").locator(".failure")).to_contain_text("tokens")
    expect(page.locator("#ask textarea")).to_have_value("Word " * 9000)
    page.click("#clear")
    expect(page.locator(".turn")).to_have_count(0)


def test_the_playground_shows_each_sources_place_and_excerpt(page, server):
    text = f"# Pets\n\n{'The house is old, and so is its roof. ' * 9}Dogs may visit on Mondays {MARKUP}"
    upload = {"files": {"file": ("a.md", text)}, "data": {"id": "/home/ann/<i>rules.md"}}
    server.request(
        "POST", "/v1/documents?collection=house", headers={"Authorization": "Bearer key"}, **upload
    ).raise_for_status()
    page.click("#open-playground")
    expect(page.locator("#ask [name=model]")).to_have_value("tiny")
    expect(page.locator("#ask [name=collection]")).to_be_hidden()
    page.select_option("#ask [name=mode]", "documents")
    page.fill("#ask [name=collection]", "house")
    page.fill("#ask [name=max_tokens]", "1")
    page.fill("#ask textarea", "When may dogs visit?")
    page.keyboard.press("Enter")
    expect(page.locator(".citation")).to_have_text('[1] <i>rules.md, under "Pets"', timeout=30_000)
    expect(page.locator(".excerpt")).to_contain_text(f"Dogs may visit on Mondays {MARKUP}")
    expect(page.locator("details .answer")).to_be_hidden()
    page.click(".citation")
    expect(page.locator("details .answer")).to_be_visible()
    page.fill("#ask textarea", "Who painted the Sistine Chapel?")
    page.keyboard.press("Enter")
    expect(page.locator(".turn").last.locator(".summary")).to_contain_text("0 out")
    expect(page.locator(".turn").last).to_contain_text("I found nothing")
    expect(page.locator(".citation")).to_have_count(1)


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
        expect(page.locator("#ask [name=model]")).to_have_value("an-owner/a-model-with-a-long-name")
        for number, mode in enumerate(["chat", "completion", "chat"], 1):
            page.select_option("#ask [name=mode]", mode)
            page.fill("#ask textarea", f"Question {number}")
            page.keyboard.press("Enter")
            expect(page.locator(".turn .summary")).to_have_count(number)
        assert page.locator(".turn").first.locator("p").all_inner_texts()[1:] == ["reasoning_content", "content"]
        expect(page.locator(".summary").first).to_contain_text("128 out (the limit)")
        assert [message["content"] for message in asked[-1]["messages"]] == ["Question 1", "content", "Question 3"]
        assert page.locator("#send").bounding_box()["y"] == page.locator("#clear").bounding_box()["y"]
