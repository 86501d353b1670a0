"""Images through every way in: the real clients, the commands, Python, the load tester and the playground."""

import socket

import anthropic
import ollama
import openai
import pytest
from playwright.sync_api import expect

from support.browser import chromium
from support.dashboard import dashboard
from support.image_files import data_url, in_base64, png, quarters, saved
from support.programs import require
from support.server import run_tokenmill, running_server
from support.towers import picture, save_tower_model
from tokenmill import LLM
from tokenmill.bench.commands import run_load_test
from tokenmill.bench.settings import BenchSettings
from tokenmill.errors import SettingsError
from tokenmill.server.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, parse_object
from tokenmill.server.failures import HttpError

CHAT = "/v1/chat/completions"
QUESTION = "what is this?"
PHOTO, OTHER_PHOTO = (saved(picture(64, 48, seed), "JPEG") for seed in (1, 2))
TOKENS = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tower_model("smolvlm", folder := tmp_path_factory.mktemp("eyes"))
    return folder


@pytest.fixture(scope="module")
def server(folder, tiny_model):
    flags = ("--threads", 1, "--log-format", "json", "--kv-cache-tokens", 4096)
    with running_server(f"eyes={folder}", f"blind={tiny_model}", *flags) as server:
        yield server


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def anthropic_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": in_base64(data)}}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def chat(server, messages):
    reply = server.openai().chat.completions.create(model="eyes", messages=messages, temperature=0, max_tokens=TOKENS)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def respond(server, items):
    reply = server.openai().responses.create(model="eyes", input=items, temperature=0, max_output_tokens=TOKENS)
    return reply.output_text, reply.usage.input_tokens


def message(server, messages):
    client = server.anthropic()
    reply = client.messages.create(model="eyes", messages=messages, max_tokens=TOKENS, extra_body={"temperature": 0})
    counted = client.messages.count_tokens(model="eyes", messages=messages).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return "".join(block.text for block in reply.content), counted


def ollama_chat(server, messages):
    reply = server.ollama().chat("eyes", messages, options={"temperature": 0, "num_predict": TOKENS})
    return reply.message.content, reply.prompt_eval_count


@pytest.fixture(scope="module")
def expected(server):
    """Only this photo gives this answer."""
    answer, other = (chat(server, asking(image_part(each))) for each in (PHOTO, OTHER_PHOTO))
    assert answer[0] != other[0]
    assert answer[1] == other[1] > chat(server, asking())[1]
    return answer


def test_every_client_gets_the_same_answer(server, expected):
    parts = [{"type": "input_image", "image_url": data_url(PHOTO)}, {"type": "input_text", "text": QUESTION}]
    assert respond(server, [{"role": "user", "content": parts}]) == expected
    assert message(server, asking(anthropic_block(PHOTO))) == expected
    assert ollama_chat(server, [{"role": "user", "content": QUESTION, "images": [PHOTO]}]) == expected
    reply = server.ollama().generate(
        "eyes", QUESTION, images=[PHOTO], options={"temperature": 0, "num_predict": TOKENS}
    )
    assert (reply.response, reply.prompt_eval_count, reply.context) == (*expected, None)
    assert (
        server.post("/tokenize", {"model": "eyes", "messages": asking(image_part(PHOTO))}).json()["count"]
        == expected[1]
    )


def test_a_tool_s_result_may_be_an_image_for_every_client(server):
    asked, call = {"role": "user", "content": QUESTION}, {"name": "look", "arguments": "{}"}

    def by_chat(*parts):
        called = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]}
        return chat(server, [asked, called, {"role": "tool", "tool_call_id": "c", "content": list(parts)}])

    answer = by_chat(image_part(PHOTO))
    assert answer[1] > by_chat()[1] + 16
    output = {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image", "image_url": data_url(PHOTO)}],
    }
    assert respond(server, [asked, {"type": "function_call", "call_id": "c", **call}, output]) == answer
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [anthropic_block(PHOTO)]}
    assert message(server, [asked, used, {"role": "user", "content": [result]}]) == answer
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    assert ollama_chat(server, [asked, called, {"role": "tool", "images": [PHOTO]}]) == answer


def test_python_and_the_commands_get_that_answer_too(folder, expected, tmp_path):
    (path := tmp_path / "my photo.jpg").write_bytes(PHOTO)
    with LLM(folder, threads=1, kv_cache_tokens=1024) as llm:
        for part in ({"type": "image", "image": path}, {"type": "image", "image": PHOTO}, image_part(PHOTO)):
            answer = llm.chat(asking(part), temperature=0, max_tokens=TOKENS)
            assert (answer.text, answer.prompt_tokens) == expected
    flags = ("--image", path, "--temperature", 0, "--max-tokens", TOKENS, "--threads", 1)
    assert run_tokenmill("generate", folder, QUESTION, *flags).stdout == f"{expected[0]}\n"
    lines = f"{QUESTION}\n/clear\n/image '{path}'\n{QUESTION}\n/image missing.png\n"
    chatted = run_tokenmill("chat", folder, *flags, stdin=lines)
    assert (chatted.stdout, chatted.returncode) == (f"{expected[0]}\n" * 2, 1)
    assert "missing.png cannot be read" in chatted.stderr


def test_listings_say_which_model_has_vision(server):
    cards = server.get("/v1/models").json()["data"]
    assert {card["id"]: card["info"]["meta"]["capabilities"]["vision"] for card in cards} == {
        "eyes": True,
        "blind": False,
    }
    assert ["vision" in server.ollama().show(name).capabilities for name in ("eyes", "blind")] == [True, False]


def test_no_url_or_path_is_opened(server, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(PHOTO)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (f"http://127.0.0.1:{listener.getsockname()[1]}/photo.jpg", path.as_uri(), str(path)):
            with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\] .* as a data URL"):
                chat(server, asking({"type": "image_url", "image_url": {"url": place}}))
            with pytest.raises(openai.BadRequestError, match=r"input\[0\].content\[0\] .* as a data URL"):
                respond(server, asking({"type": "input_image", "image_url": place}))
            with pytest.raises(anthropic.BadRequestError, match=r'Send the image as "source": {"type": "base64"'):
                message(server, asking({"type": "image", "source": {"type": "url", "url": place}}))
            reply = server.post("/api/generate", {"model": "eyes", "images": [place]})
            assert (reply.status_code, "Send the image in base64" in reply.text) == (400, True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("fields", "part", "said"),
    [
        ({}, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "is audio"),
        ({}, {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,"}}, "is video"),
        ({}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,é"}}, "is not valid base64"),
        ({}, image_part(png(9000, 9000)), "has 9000 × 9000 pixels"),
        ({"stream": True}, image_part(PHOTO[:-200]), "is a damaged or incomplete JPEG"),
        ({"model": "blind"}, image_part(PHOTO), "blind takes no images"),
        ({"model": "eyes+documents"}, image_part(PHOTO), "an answer from documents takes none"),
    ],
    ids=["audio", "video", "base64", "pixels", "cut", "text model", "documents"],
)
def test_a_refusal_names_the_part(server, fields, part, said):
    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION}, part]}]
    reply = server.post(CHAT, {"model": "eyes", "messages": messages, **fields})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert said in error["message"]


def test_only_a_user_or_a_tool_may_show_an_image(server):
    with pytest.raises(ollama.ResponseError, match=r"messages\[0\].images\[0\] is an image, but only a user"):
        ollama_chat(server, [{"role": "system", "images": [PHOTO]}])


def test_a_large_photo_fits_in_a_body_and_stays_out_of_the_log(server, expected):
    assert chat(server, asking(image_part(PHOTO + bytes(MAX_BODY_BYTES)))) == expected
    with server.send(CHAT, {}, missing_bytes=MAX_IMAGE_BODY_BYTES) as connection:
        assert b" 413 " in connection.recv(100)
    assert server.records()
    assert in_base64(PHOTO)[300:340] not in server.log() + server.get("/stats/requests").text


@pytest.mark.parametrize(
    "make",
    [
        lambda: b'{"messages": [' + b"[]," * (MAX_BODY_BYTES // 3) + b"[]]}",
        lambda: b'{"messages": ["' + b"some words " * (MAX_BODY_BYTES // 10) + b'"]}',
        lambda: b'{"guided_regex": "' + b"a" * MAX_BODY_BYTES + b'"}',
        lambda: b'{"messages": ["' + b"a" * MAX_BODY_BYTES,
    ],
    ids=["values", "text", "another field", "unended"],
)
def test_only_images_may_make_a_body_large(make):
    with pytest.raises(HttpError, match="Apart from any images"):
        parse_object(make())


@pytest.mark.parametrize(
    ("protocol", "turns"), [("chat", 2), ("responses", None), ("anthropic", None), ("ollama", None)]
)
def test_the_load_tester_sends_new_images(server, protocol, turns, tmp_path):
    load = {"users": (1,), "requests": 2, "input_tokens": "40", "output_tokens": "2", "turns": turns}
    settings = BenchSettings(url=server.url, model="eyes", protocol=protocol, images=2, image_size=(64, 48), **load)
    first, second = run_load_test(settings, tmp_path, overwrite=False, as_json=True).levels[0].raw_requests
    assert (first.error, second.error) == (None, None)
    assert server.records()[-1]["image_tokens"] == 2 * 10 * 4  # An image makes nine tiles and an overview.
    assert first.cached_tokens < 16
    assert (second.cached_tokens > 80) == bool(turns)


def test_the_load_tester_says_what_cannot_take_images(server, tmp_path):
    with pytest.raises(SettingsError, match="--images needs --protocol"):
        run_load_test(
            BenchSettings(url=server.url, protocol="completions", images=1), tmp_path, overwrite=False, as_json=True
        )
    done = run_tokenmill(
        "bench", server.url, "--model", "blind", "--images", 1, "--image-size", "8x8", "--out", tmp_path
    )
    assert (done.returncode, "blind takes no images" in done.stderr) == (1, True)


def test_an_image_is_pasted_into_the_playground(server):
    copy = """async (bytes) => {
        const blob = new Blob([new Uint8Array(bytes)], { type: "image/png" });
        await navigator.clipboard.write([new ClipboardItem({ "image/png": blob })]);
    }"""
    permissions = ["clipboard-read", "clipboard-write"]
    with chromium(require("chromium")) as browser, dashboard(browser, server, permissions=permissions) as page:

        def ask(model):
            page.select_option("#ask [name=model]", model)
            page.select_option("#ask [name=mode]", "chat")
            page.fill("#ask textarea", QUESTION)
            with page.expect_request(f"**{CHAT}") as sent:
                page.keyboard.press("Enter")
            return sent.value.post_data_json["messages"]

        page.click("#open-playground")
        page.fill("#ask [name=max_tokens]", "2")
        page.evaluate(copy, list(saved(quarters())))
        page.focus("#ask textarea")
        page.keyboard.press("ControlOrMeta+V")
        files = [("a.jpg", "image/jpeg", PHOTO), ("<b>.heic", "image/heic", b"")]
        expect(tray := page.locator("#attached img")).to_have_js_property("naturalWidth", 48)
        page.set_input_files(
            "#image-files", [dict(zip(("name", "mimeType", "buffer"), each, strict=True)) for each in files]
        )
        expect(page.locator("#not-attached")).to_contain_text("<b>.heic")
        page.get_by_title("Remove a.jpg").click()

        ask("blind")
        expect(page.locator(".turn .failure")).to_contain_text("blind takes no images")
        expect(tray).to_have_count(1)
        (first,) = ask("eyes")
        assert [part["type"] for part in first["content"]] == ["image_url", "text"]
        expect(page.locator(".turn .summary")).to_contain_text(" in all")
        expect(page.locator(".turn .legend")).to_contain_text("Image encoding")
        expect(page.locator(".turn").last.locator("img")).to_have_js_property("naturalWidth", 48)
        expect(tray).to_have_count(0)
        assert ask("eyes")[::2] == [first, {"role": "user", "content": QUESTION}]
