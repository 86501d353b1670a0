"""However a request ends, its client is told and it leaves exactly one record."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.scripted import say, scripted_server
from support.server import events, read_until, wait_for
from tokenmill.errors import EngineError, OverloadedError, RequestTimeoutError
from tokenmill.server import body
from tokenmill.server.http_request import HttpRequest
from tokenmill.types.request import Output

COMPLETIONS = "/v1/completions"
either_form = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def server():
    with scripted_server() as server:
        yield server


def begin(server, **fields):
    """A request that the engine holds, and the future of its reply."""
    pool = ThreadPoolExecutor(1)
    reply = pool.submit(server.post, COMPLETIONS, {"prompt": "Hi", **fields})
    pool.shutdown(wait=False)
    return server.model.next_request(), reply


@either_form
def test_an_answered_request_has_every_stamp_in_order(server, stream):
    request, reply = begin(server, stream=stream)
    say(request, "a", "b", finish_reason="length")
    record, response = server.only_record(), reply.result()

    line = record.timeline
    stamps = [line.started, line.received, line.queued, line.scheduled, *line.tokens, line.post_processed, line.sent]
    assert stamps == sorted(stamps)
    assert (record.status, record.outcome, record.finish_reason, record.stream) == (200, "ok", "length", stream)
    assert (record.model_name, record.route, record.prompt_tokens, record.output_tokens) == ("mill", COMPLETIONS, 2, 2)
    ids = {each["id"] for each in (events(response.text) if stream else [response.json()])}
    assert ids == {record.id} == {response.headers["x-request-id"]}


def test_each_token_with_text_is_one_event_and_the_first_carries_the_role(server):
    with ThreadPoolExecutor(1) as pool:
        messages = [{"role": "user", "content": "Hi"}]
        reply = pool.submit(server.post, "/v1/chat/completions", {"messages": messages, "stream": True})
        say(server.model.next_request(), "", '"?"', "", "\u2028\n\n", "ž", "", finish_reason="stop")
    assert reply.result().text.isascii()
    assert [
        (each["choices"][0]["delta"], each["choices"][0]["finish_reason"]) for each in events(reply.result().text)
    ] == [
        ({"role": "assistant", "content": '"?"'}, None),
        ({"content": "\u2028\n\n"}, None),
        ({"content": "ž"}, None),
        ({"content": ""}, "stop"),
    ]


def test_a_token_is_sent_before_the_next_exists(server):
    with server.send(COMPLETIONS, {"prompt": "Hi", "stream": True}) as connection:
        request = server.model.next_request()
        assert b"data:" not in read_until(connection, b"\r\n\r\n")
        for word in ("first", "second"):
            say(request, word)
            assert read_until(connection, word.encode()).count(b"data:") == 1


@either_form
@pytest.mark.parametrize("tokens", [0, 3])
def test_a_client_that_leaves_is_cancelled_and_counted_apart(server, stream, tokens):
    with server.send(COMPLETIONS, {"prompt": "Hi", "stream": stream}):
        say(server.model.next_request(), *"x" * tokens)
    record = server.only_record()
    assert (record.status, record.outcome, record.finish_reason) == (499, "client_left", "abort")
    assert record.output_tokens == tokens


def test_a_client_that_leaves_in_mid_body_is_recorded(server):
    server.send(COMPLETIONS, {"prompt": "Hi"}, missing_bytes=10).close()
    record = server.only_record()
    assert (record.outcome, record.model_name, record.timeline.received) == ("client_left", None, None)
    assert record.timeline.stages()["receive"] == record.timeline.end_to_end_s


def test_a_body_that_never_completes_times_out(server, monkeypatch):
    monkeypatch.setattr(body, "BODY_TIMEOUT_S", 0.05)
    with server.send(COMPLETIONS, {"prompt": "Hi"}, missing_bytes=10) as connection:
        assert read_until(connection, b"body_timeout").startswith(b"HTTP/1.1 408")
    assert server.only_record().outcome == "timeout"


def test_a_client_that_stops_reading_holds_up_nobody(server):
    with server.send(COMPLETIONS, {"prompt": "Hi", "stream": True}):
        stalled = server.model.next_request()
        for _ in range(3):  # far more than the sockets' buffers hold
            say(stalled, *["x" * 2**20] * 8)
            assert server.get("/health").status_code == 200
        say(stalled, "end", finish_reason="stop")
        request, reply = begin(server)
        say(request, "fine", finish_reason="stop")
        assert reply.result().json()["choices"][0]["text"] == "fine"
    wait_for(lambda: len(server.records) == 2)
    assert [record.outcome for record in server.records] == ["ok", "client_left"]


@pytest.mark.parametrize(
    ("error", "status", "outcome"),
    [(RequestTimeoutError("Too slow."), 504, "timeout"), (EngineError("The logits are not finite."), 500, "internal")],
)
@either_form
def test_a_failure_in_mid_answer_reaches_the_client(server, stream, error, status, outcome):
    request, reply = begin(server, stream=stream)
    say(request, "partial")
    request.on_output(Output(finish_reason="error", error=error))
    response = reply.result()
    if stream:
        text, failure = events(response.text)
        assert text["choices"][0]["text"] == "partial"
    else:
        assert response.status_code == status
        failure = response.json()
    assert failure["error"]["message"] == str(error)
    record = server.only_record()
    assert (record.status, record.outcome, record.finish_reason, record.output_tokens) == (status, outcome, "error", 1)


@either_form
def test_a_full_queue_is_429_even_for_a_stream(server, stream, monkeypatch):
    def refuse(request):
        raise OverloadedError("The queue is full.")

    monkeypatch.setattr(server.model, "submit", refuse)
    response = server.post(COMPLETIONS, {"prompt": "Hi", "stream": stream})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert (server.only_record().outcome, server.only_record().model_name) == ("overload", "mill")


def test_our_own_fault_is_a_500_that_reveals_nothing_and_is_logged(server, monkeypatch, caplog):
    monkeypatch.setattr(server.model, "submit", lambda request: {}["secret"])
    response = server.post(COMPLETIONS, {"prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "secret" not in response.text
    assert "KeyError: 'secret'" in caplog.text
    assert server.only_record().outcome == "internal"


@pytest.mark.parametrize(
    ("content", "status", "model_name"),
    [
        (b"{", 400, None),
        (json.dumps({"prompt": "Hi", "model": "other"}), 404, None),
        (json.dumps({"prompt": "Hi", "temperature": -1}), 400, "mill"),
        (b" " * (body.MAX_BODY_BYTES + 1), 413, None),
        (iter([b" " * 2**20] * 9), 413, None),
    ],
    ids=["malformed", "unknown model", "bad value", "too large", "too large in chunks"],
)
def test_a_refused_request_is_recorded(server, content, status, model_name):
    response = server.request("POST", COMPLETIONS, content=content)
    record = server.only_record()
    assert (response.status_code, record.status, record.outcome) == (status, status, "validation")
    assert (record.id, record.model_name) == (response.headers["x-request-id"], model_name)
    assert record.error_code == response.json()["error"]["code"]
    assert record.timeline.sent is not None


@pytest.mark.parametrize("ending", ["answered", "failed", "unknown model", "bad field"])
def test_a_request_is_freed_without_the_garbage_collector(server, monkeypatch, ending):
    """A body of megabytes is only a few objects, so many of them could pile up before a collection is due."""
    made, original = [], HttpRequest._translate

    def translate(self, content):
        made.append(weakref.ref(self))
        return original(self, content)

    monkeypatch.setattr(HttpRequest, "_translate", translate)
    gc.disable()
    try:
        if ending in ("answered", "failed"):
            request, reply = begin(server)
            if ending == "answered":
                say(request, "a", finish_reason="stop")
            else:
                request.on_output(Output(finish_reason="error", error=RequestTimeoutError("Too slow.")))
            reply.result()
        else:
            server.post(COMPLETIONS, {"prompt": "Hi", **({"n": 0} if ending == "bad field" else {"model": "other"})})
        server.only_record()
        wait_for(lambda: made[0]() is None)
    finally:
        gc.enable()


def test_health_is_503_while_the_engine_is_stuck_and_recovers(server):
    assert server.get("/health").json() == {"status": "ok"}
    server.trouble = "No progress."
    response = server.get("/health")
    assert (response.status_code, response.json()["error"]["message"]) == (503, "No progress.")
    server.trouble = None
    assert server.get("/health").status_code == 200


def test_the_server_stops_with_an_error_when_the_engine_dies(server):
    _, reply = begin(server)
    server.trouble, server.has_failed = "The engine has stopped.", True
    assert reply.result().status_code == 503
    assert "The engine has stopped." in str(wait_for(lambda: server.exit_error))
    assert server.only_record().finish_reason == "abort"
