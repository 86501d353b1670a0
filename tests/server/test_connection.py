"""Limits below the routes. Each refusal has the shape of every other error, and harms no other client."""

import errno
import http.client
import json
import os
import resource
import signal
import socket
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from support.scripted import say, scripted_server
from support.server import PATIENCE_S, TOKENMILL, running_server, wait_for
from tokenmill.config.settings import ServerSettings
from tokenmill.server import body, connection
from tokenmill.server.listener import Room, make_room_for

COMPLETIONS = "/v1/completions"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def server():
    with scripted_server() as server:
        yield server


def connect(server, data=b""):
    client = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
    client.sendall(data)
    return client


def reply(client):
    """The status, and the error's code if there is one."""
    with http.client.HTTPResponse(client) as response:
        response.begin()
        return response.status, json.load(response).get("error", {}).get("code")


def trickle_until_closed(client, piece):
    def closed():
        try:
            client.sendall(piece)
        except ConnectionError:
            return True

    wait_for(closed, "the server to close the connection")


@pytest.mark.parametrize(
    "data",
    [
        b"Hello?\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
        b"PRI * HTTP/2.0\r\nSM\r\n\r\n",
        b"GET /health HTTP/1.1\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: -1\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: " + b"9" * 5000 + b"\r\n\r\n",
        CHUNKED + b"no size\r\n",
    ],
    ids=["words", "TLS", "HTTP/2", "no host", "negative length", "endless length", "bad chunk"],
)
def test_bytes_that_are_not_http_get_an_error_like_any_other(server, data, caplog):
    with connect(server, data) as client:
        assert reply(client) == (400, "invalid_http")
        assert client.recv(1) == b""
    assert server.get("/health").status_code == 200
    assert "Traceback" not in caplog.text


def test_a_head_may_be_long_but_not_endless(server):
    opening = HEALTH.removesuffix(b"\r\n") + b"Cookie: "
    with connect(server, opening + b"c" * 60_000 + b"\r\n\r\n") as client:
        assert reply(client) == (200, None)
        client.sendall(opening + b"c" * connection.MAX_HEAD_BYTES)
        assert reply(client) == (431, "head_too_large")


def test_an_offer_to_upgrade_is_ignored_without_a_word(server, caplog):
    assert server.get("/health", headers={"Connection": "Upgrade", "Upgrade": "h2c"}).status_code == 200
    assert "upgrade" not in caplog.text


class TestSlowClients:
    @pytest.fixture(autouse=True)
    def _short_limit(self, monkeypatch):
        monkeypatch.setattr(connection, "HEAD_TIMEOUT_S", 0.5)

    def test_a_silent_client_is_dropped(self, server):
        with connect(server) as client:
            assert client.recv(1) == b""

    def test_an_unfinished_head_gets_408_also_on_a_reused_connection(self, server):
        with connect(server, HEALTH) as client:
            assert reply(client) == (200, None)
            client.sendall(HEALTH[:20])
            assert reply(client) == (408, "head_timeout")

    def test_a_trickle_does_not_keep_a_head_alive(self, server, monkeypatch):
        monkeypatch.setattr(connection, "_LINGER_S", 0)
        with connect(server, b"GET /") as client:
            trickle_until_closed(client, b"a")

    def test_a_refused_body_cannot_go_on_for_ever(self, server):
        with connect(server, CHUNKED.replace(b"/v1/completions", b"/nowhere")) as client:
            assert reply(client) == (404, "route_not_found")
            trickle_until_closed(client, b"1\r\na\r\n")

    def test_an_answer_may_take_longer_than_a_head(self, server):
        with server.send(COMPLETIONS, {"prompt": "Hi"}) as client:
            request = server.model.next_request()
            with connect(server) as later:
                assert later.recv(1) == b""  # so the limit has passed
            say(request, "late", finish_reason="stop")
            assert reply(client) == (200, None)

    def test_a_trickle_does_not_keep_a_body_alive(self, server, monkeypatch):
        monkeypatch.setattr(body, "BODY_TIMEOUT_S", 0.3)
        with server.send(COMPLETIONS, {"prompt": "Hi"}, missing_bytes=10**6) as client:
            trickle_until_closed(client, b" ")
        assert "body_timeout" in [record.error_code for record in server.records]


def test_large_bodies_share_a_budget_that_small_ones_are_exempt_from(server, monkeypatch):
    monkeypatch.setattr(body, "MAX_HELD_BYTES", 2**20)
    large = {"prompt": "Hi", "user": " " * (2**20 - 100)}
    for _ in range(2):  # the budget comes back
        ended = len(server.records)
        with server.send(COMPLETIONS, large) as holder:
            held = server.model.next_request()
            assert server.post(COMPLETIONS, large).json()["error"]["code"] == "too_many_large_requests"
            assert server.post(COMPLETIONS, {"model": "m" * 1000}).status_code in (400, 404)
            say(held, "done", finish_reason="stop")
            assert reply(holder) == (200, None)
        wait_for(lambda ended=ended: len(server.records) == ended + 3)


def test_connections_past_the_limit_get_503_until_one_closes():
    with scripted_server(server_settings=ServerSettings(max_connections=2)) as server, ExitStack() as stack:
        clients = [stack.enter_context(connect(server, HEALTH)) for _ in range(2)]
        assert [reply(client) for client in clients] == [(200, None)] * 2
        assert server.post(COMPLETIONS, {"prompt": "Hi"}).json()["error"]["code"] == "too_many_connections"
        clients[0].sendall(HEALTH)
        assert reply(clients[0]) == (200, None)
        clients[1].close()
        wait_for(lambda: server.get("/health").status_code == 200)


@pytest.mark.parametrize(
    ("limits", "fit", "raised"),
    [
        ((1024, 10**6), Room(4096, 4160, 8256), [8448]),
        ((1024, 2048), Room(1792, 64, 1856), [2048]),
        ((1024, 1024), Room(768, 64, 832), []),
        ((256, 256), Room(128, 32, 160), []),
        ((9000, 9000), Room(4096, 4712, 8808), []),
    ],
)
def test_the_limit_on_open_files_is_raised_or_else_respected(monkeypatch, limits, fit, raised):
    calls = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", lambda _, pair: calls.append(pair[0]))
    assert (make_room_for(4096), calls) == (fit, raised)


@pytest.mark.parametrize(("loop", "others", "served"), [("asyncio", 0, 128), ("uvloop", 160, 8)])
def test_a_burst_beyond_the_limit_on_open_files_gets_503(tiny_model, tmp_path, loop, others, served):
    """Uvicorn takes uvloop where it is installed. Other files may have taken more than their share of the limit."""
    setup = f"import os, sys\nheld = [os.open(os.devnull, os.O_RDONLY) for _ in range({others})]\n"
    (tmp_path / "sitecustomize.py").write_text(setup + "sys.modules['uvloop'] = None\n" * (loop == "asyncio"))
    command = ("sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *TOKENMILL, "serve")
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with running_server(tiny_model, "--threads", 1, command=command, env=variables) as server:
        with ExitStack() as stack:
            server.process.send_signal(signal.SIGSTOP)  # so that all of them are waiting when it next looks
            try:
                clients = [stack.enter_context(connect(server, HEALTH)) for _ in range(300)]
            finally:
                server.process.send_signal(signal.SIGCONT)
            replies = Counter(reply(client) for client in clients)
            assert replies == {(200, None): served, (503, "too_many_connections"): 300 - served}
            assert server.get("/health").status_code == 503
        wait_for(lambda: server.get("/health").status_code == 200)
        assert server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1}).status_code == 200
        assert server.log().count("Refusing connections") == 1
        assert len(server.log().splitlines()) < 10


def test_accepting_goes_on_after_the_system_had_no_descriptors(server, monkeypatch, caplog):
    accept, failures = socket.socket.accept, [OSError(errno.ENFILE, "Too many open files in system")] * 3

    def fail_at_first(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", fail_at_first)
    assert server.get("/health").status_code == 200
    assert not failures
    assert caplog.text.count("Cannot accept connections: Too many open files in system") == 1


def test_a_short_stated_length_does_not_lift_the_limit_on_a_chunked_body(server):
    head = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n"
    size = body.MAX_BODY_BYTES + 1
    with connect(server, head + b"%x\r\n" % size + b" " * size) as client, http.client.HTTPResponse(client) as response:
        response.begin()
        assert json.load(response)["ret_code"] == "error.too_long_request"
