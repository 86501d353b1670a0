"""Through the gateway, a client gets what a single server would give, and is never left waiting on a lost replica."""

import asyncio
import json
import logging
import socket

import pytest

from support.gateway import scripted_cluster
from support.scripted import say, scripted_server
from support.server import PATIENCE_S, events, read_until, wait_for
from tokenmill.cluster.gateway import forwarding, registry
from tokenmill.cluster.replica.service import LogForwarder
from tokenmill.server.body import MAX_BODY_BYTES
from tokenmill.telemetry.logs import TextFormatter

COMPLETIONS = "/v1/completions"
STREAM = {"prompt": "Hi", "stream": True}
either_form = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def cluster():
    with scripted_cluster() as cluster:
        yield cluster


def connect(server, head):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
    connection.sendall(head.encode())
    return connection


def test_replies_equal_a_single_servers(cluster):
    calls = [
        ("GET", "/v1/models/mill", {}),
        ("GET", "/v1/models/%C5%BE", {}),
        ("GET", "/health", {}),
        ("DELETE", "/health", {}),
        ("GET", "/", {}),
        ("GET", "/get_stat", {}),
        ("GET", "/nowhere?at=all", {}),
        ("GET", COMPLETIONS, {}),
        ("HEAD", "/v1/models", {}),
        ("POST", COMPLETIONS, {"content": b"{"}),
        ("POST", "/", {"json": {"text": ""}}),
        ("POST", COMPLETIONS, {"content": b" " * (MAX_BODY_BYTES + 1)}),
    ]

    def seen(server, method, path, options):
        reply = server.request(method, path, **options)
        return reply.status_code, reply.text, {**reply.headers, "date": None, "x-request-id": None}

    with scripted_server() as single:
        for call in calls:
            assert seen(cluster, *call) == seen(single, *call)


def test_inferflows_lowercase_method_and_one_object_per_chunk(cluster):
    body = json.dumps({"text": "Hi", "is_streaming_mode": True})
    with connect(cluster, f"post / HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}") as connection:
        request = cluster.replicas[0].model.next_request()
        say(request, "a")
        received = read_until(connection, b"}\n\n\r\n")
        say(request, "b", finish_reason="stop")
        received += read_until(connection, b"0\r\n\r\n")
    chunks = received.split(b"\r\n\r\n")[1].split(b"\r\n")[1::2]
    assert [json.loads(chunk)["text"] for chunk in chunks] == ["a", "b"]


def test_a_replica_sees_the_clients_address_and_headers(cluster):
    scopes = []

    async def spy(scope, receive, send):
        scopes.append(scope)
        await app(scope, receive, send)

    service = cluster.replicas[0].service
    app, service._app = service._app, spy
    with connect(cluster, "GET /v1/models?a=1 HTTP/1.1\r\nHost: mill\r\nOrigin: http://site\r\n\r\n") as connection:
        read_until(connection, b"}]}")
        assert scopes[0]["client"] == connection.getsockname()
    service._app = app
    assert scopes[0]["headers"] == [(b"host", b"mill"), (b"origin", b"http://site")]
    assert scopes[0]["query_string"] == b"a=1"


def test_keys_guard_the_replicas_and_the_figures_before_a_body_is_read():
    with scripted_cluster(replicas=1, api_key="k") as cluster:
        for path in ("/v1/models", "/stats", "/metrics"):
            assert cluster.get(path).status_code == 401
            assert cluster.get(path, headers={"authorization": "Bearer k"}).status_code == 200
        assert cluster.post("/v1/documents", {"text": "The limit is 5."}).status_code == 401
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
        with connect(cluster, head) as connection:
            assert read_until(connection, b"\r\n").startswith(b"HTTP/1.1 401")


@either_form
def test_a_request_that_has_sent_nothing_is_retried_with_its_whole_body(cluster, stream):
    first, second = cluster.replicas
    padding = "x" * 500_000  # far more than the gateway reads ahead
    reply = cluster.begin(COMPLETIONS, {"stream": stream, "padding": padding, "prompt": "the end"})
    first.model.next_request()
    cluster.kill(first)
    request = second.model.next_request()
    say(request, "a", "b", finish_reason="stop")

    response = reply.result()
    assert bytes(request.prompt_ids) == b"the end"
    assert "".join(e["choices"][0]["text"] for e in (events(response.text) if stream else [response.json()])) == "ab"
    (record,) = cluster.records(1)
    assert (record["id"], record["replica"], record["outcome"]) == (response.headers["x-request-id"], "r1", "ok")


@pytest.mark.parametrize(
    ("path", "body", "last_words"),
    [
        (COMPLETIONS, STREAM, b'"code": "replica_lost"}}\n\ndata: [DONE]\n\n'),
        ("/", {"text": "Hi", "is_streaming_mode": True}, b'Send it again.","is_end":1}\n\n'),
    ],
    ids=["openai", "inferflow"],
)
def test_a_stream_whose_replica_is_lost_ends_with_its_protocols_error(cluster, path, body, last_words):
    with cluster.send(path, body) as connection:
        say(cluster.replicas[0].model.next_request(), "first")
        head = read_until(connection, b"first")
        cluster.kill(cluster.replicas[0])
        assert read_until(connection, b"\r\n0\r\n\r\n").endswith(last_words + b"\r\n0\r\n\r\n")
    (record,) = cluster.records(1)
    assert record["id"].encode() in head
    assert (record["replica"], record["model_name"], record["route"]) == ("r0", "mill", path)
    assert (record["status"], record["error_code"]) == (502, "replica_lost")


def test_a_request_takes_down_no_more_than_three_replicas():
    with scripted_cluster(replicas=4) as cluster:
        reply = cluster.begin(COMPLETIONS, STREAM)
        for replica in cluster.replicas[:3]:
            replica.model.next_request()
            cluster.kill(replica)
        assert (reply.result().status_code, reply.result().json()["error"]["code"]) == (502, "replica_lost")


def test_a_silent_replica_is_cut_off_and_its_request_retried(cluster, monkeypatch):
    first, second = cluster.replicas
    reply = cluster.begin(COMPLETIONS, STREAM)
    first.model.next_request()
    peer = cluster.gateway.registry.replicas[first.name]
    receive = peer.link.receive
    monkeypatch.setattr(peer.link, "receive", lambda timeout_s: receive(timeout_s / registry.SILENCE_S / 100))
    say(second.model.next_request(), "a", finish_reason="stop")
    assert events(reply.result().text)[0]["choices"][0]["text"] == "a"
    wait_for(lambda: first.is_cut_off, "the replica to notice")


def test_a_request_that_nobody_claims_is_offered_again_and_answered_once(cluster, monkeypatch):
    monkeypatch.setattr(forwarding, "OFFER_AGAIN_S", 0.01)
    cluster.offers_to_lose = 2
    reply = cluster.begin(COMPLETIONS, STREAM)
    request = cluster.replicas[0].model.next_request()
    for replica in cluster.replicas:
        cluster.run(replica.service.answer(0))
    say(request, "a", finish_reason="stop")
    assert [event["choices"][0]["text"] for event in events(reply.result().text)] == ["a"]


def test_without_a_replica_health_fails_and_a_request_waits_for_one():
    with scripted_cluster(replicas=0) as cluster:
        assert cluster.get("/health").status_code == 503
        reply = cluster.begin(COMPLETIONS, {"prompt": "Hi"})
        wait_for(lambda: cluster.waiting_ids)
        say(cluster.add_replica().model.next_request(), "a", finish_reason="stop")
        assert reply.result().status_code == cluster.get("/health").status_code == 200


def test_the_wait_for_a_replica_ends_and_a_late_claim_is_turned_down(monkeypatch):
    monkeypatch.setattr(forwarding, "CLAIM_TIMEOUT_S", 0.01)
    with scripted_cluster(replicas=0) as cluster:
        refusal = cluster.post(COMPLETIONS, STREAM)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "no_replica")
        assert cluster.post("/", {"text": "Hi"}).json()["ret_code"] == "error.busy"
        request_id = cluster.waiting_ids.pop()
        cluster.run(cluster.add_replica().service.answer(request_id))
        assert [record["error_code"] for record in cluster.records(2)] == ["no_replica"] * 2


def test_a_client_that_leaves_while_no_replica_is_ready_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(forwarding, "OFFER_AGAIN_S", 0.01)
    with scripted_cluster(replicas=0) as cluster:
        with cluster.send(COMPLETIONS, STREAM):
            wait_for(lambda: cluster.waiting_ids)
        (record,) = cluster.records(1)
        assert (record["status"], record["outcome"], record["error_code"]) == (499, "client_left", None)


def test_a_claim_that_crosses_the_end_of_its_attempt_is_turned_down(cluster):
    """Or Serve would count that request against the replica for ever, and never let it go."""

    async def cross():
        with cluster.gateway.registry.attempt() as attempt:
            answer = asyncio.create_task(cluster.replicas[0].service.answer(attempt.request_id))
            await attempt.events.get()
        await answer

    cluster.run(cross())


def test_a_dismissed_replica_holds_on_to_no_request(cluster):
    """Serve would wait for them before it lets the command exit."""
    service = cluster.replicas[0].service

    async def dismiss():
        with cluster.gateway.registry.attempt() as attempt:
            answer = asyncio.create_task(service.answer(attempt.request_id))
            await attempt.events.get()
            await cluster.gateway.registry.close()
            await answer
            await service.answer(attempt.request_id + 1)

    cluster.run(dismiss())


def test_shutdown_without_a_replica_refuses_newcomers_at_once():
    with scripted_cluster(replicas=0) as cluster:
        cluster.gateway.traffic.draining = True
        refusal = cluster.post(COMPLETIONS, STREAM)
        assert refusal.json()["error"]["code"] == "shutting_down"
        assert refusal.headers["x-request-id"] == cluster.records(1)[0]["id"]


def test_a_stalled_upload_leaves_no_traceback_at_shutdown(cluster, caplog, monkeypatch):
    monkeypatch.setattr(forwarding, "_BODY_PATIENCE_S", 0)
    with cluster.send(COMPLETIONS, STREAM, missing_bytes=1):
        wait_for(lambda: cluster.replicas[0].service._traffic.in_flight)
        cluster.stopping = True
        cluster.thread.join(PATIENCE_S)
    assert "Traceback" not in caplog.text


@either_form
def test_a_client_that_leaves_stops_its_generation(cluster, stream):
    with cluster.send(COMPLETIONS, {"prompt": "Hi", "stream": stream}):
        cluster.replicas[0].model.next_request()
    (record,) = cluster.records(1)
    assert (record["outcome"], record["finish_reason"]) == ("client_left", "abort")


def test_shutdown_refuses_newcomers_lets_answers_finish_and_keeps_their_records(cluster, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    reply = cluster.begin(COMPLETIONS, STREAM)
    request = cluster.replicas[0].model.next_request()
    cluster.gateway.traffic.draining = True

    assert cluster.get("/health").status_code == 503
    assert cluster.post(COMPLETIONS, STREAM).json()["error"]["code"] == "shutting_down"
    assert cluster.post("/", {"text": "Hi"}).json()["ret_code"] == "error.busy"
    say(request, "a", finish_reason="stop")
    assert events(reply.result().text)[-1]["choices"][0]["finish_reason"] == "stop"
    cluster.stopping = True
    cluster.thread.join(PATIENCE_S)
    assert [line.fields["status"] for line in caplog.records if line.name == "tokenmill.requests"] == [503, 503, 200]


def test_when_the_time_for_shutting_down_runs_out_streams_are_told(cluster):
    reply = cluster.begin(COMPLETIONS, STREAM)
    say(cluster.replicas[0].model.next_request(), "a")
    cluster.stopping = True
    assert events(reply.result().text)[-1]["error"]["code"] == "shutting_down"


def test_documents_are_refused_rather_than_kept_in_one_replica(cluster):
    refusal = cluster.post("/v1/documents", {"text": "The limit is 5."})
    assert refusal.status_code == 501
    assert "--store postgresql://" in refusal.json()["error"]["message"]


def test_a_link_without_the_secret_is_closed_unread(cluster):
    invitation = cluster.gateway.registry.invitation
    with socket.create_connection((invitation.host, invitation.port), PATIENCE_S) as connection:
        connection.sendall(bytes(len(invitation.secret)))
        assert connection.recv(1) == b""
    assert list(cluster.gateway.registry.replicas) == ["r0", "r1"]


def test_a_replicas_log_lines_reach_the_gateways_log_with_their_traceback(cluster, caplog):
    try:
        raise ValueError(lambda: "no pickle can hold this")
    except ValueError as error:
        exc_info = (ValueError, error, error.__traceback__)
    line = logging.LogRecord("tokenmill.engine", logging.ERROR, "", 0, "Step %d failed", (7,), exc_info)
    LogForwarder("r0", cluster.replicas[0].link).handle(line)
    text = TextFormatter().format(wait_for(lambda: caplog.records)[0])
    assert "ERROR Replica r0: Step 7 failed\n" in text
    assert "raise ValueError(lambda" in text
