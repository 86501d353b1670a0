"""The shipper against a stand-in that misbehaves on cue. test_real_cluster.py has the real thing."""

import base64
import json
import logging
import re
import socket
import ssl
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.programs import require
from support.server import wait_for
from support.telemetry import finished_request
from tokenmill.errors import SettingsError
from tokenmill.telemetry.exporters.opensearch import outbox, shipper
from tokenmill.telemetry.exporters.opensearch.cluster import Cluster, ClusterError
from tokenmill.telemetry.exporters.opensearch.shipper import Shipper


class StandIn(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []  # (method, path, authorization)
        self.stored = {}
        self.template_status = 200
        self.mishaps = []  # one for each of the next bulk calls: "lose the answer", or (status, body)
        self.item_statuses = {}  # request id -> statuses for its next attempts
        self.awake = threading.Event()
        self.awake.set()

    def store(self, action, document):
        if statuses := self.item_statuses.get(document["id"]):
            return {"status": statuses.pop(), "error": {"type": "some_exception"}}
        known = action["_id"] in self.stored
        self.stored[action["_id"]] = document["id"]
        return {"status": 409 if known else 201}


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.read()
        self.answer(self.server.template_status, b"{}")

    def do_POST(self):
        lines = [json.loads(line) for line in self.read().splitlines()]
        self.server.awake.wait()
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if isinstance(mishap, tuple):
            self.answer(*mishap)
            return
        pairs = zip(lines[::2], lines[1::2], strict=True)
        items = [{"create": self.server.store(action["create"], document)} for action, document in pairs]
        if mishap != "lose the answer":
            self.answer(200, json.dumps({"items": items}).encode())

    def read(self):
        self.server.calls.append((self.command, self.path.partition("?")[0], self.headers["Authorization"]))
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, status, body):
        self.send_response_only(status)
        if status == 302:
            self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tokenmill")
    monkeypatch.setattr(shipper, "FLUSH_INTERVAL_S", 0.01)
    monkeypatch.setattr(shipper, "MAX_RETRY_INTERVAL_S", 0.02)


@pytest.fixture
def cluster():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


def send(sink, ids):
    for request_id in ids:
        sink.on_request(finished_request(id=request_id))


def settled(sink):
    wait_for(lambda: not sink.outbox.counts().pending.total(), "an empty outbox")
    return {fate: count for (_, fate), count in sink.outbox.counts().fates.items()}


def ship(url, ids):
    with closing(Shipper(url, 8080)) as sink:
        send(sink, ids)
        return settled(sink)


@pytest.mark.parametrize(
    "mishap",
    ["lose the answer", (503, b""), (429, b""), (401, b""), (302, b""), (200, b"<html>"), (200, b'{"items": [1]}')],
    ids=str,
)
def test_after_a_failed_call_every_document_is_stored_once(cluster, caplog, mishap):
    cluster.mishaps = [mishap] * 3
    assert ship(cluster.url, "abc") == {"indexed": 3}
    assert list(cluster.stored.values()) == ["a", "b", "c"]
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"], "one line down, one line up"
    assert [method for method, _, _ in cluster.calls[:4]] == ["PUT", "POST"] * 2, "it may have come back empty"


def test_busy_items_are_retried_and_bad_ones_counted(cluster, caplog):
    cluster.item_statuses = {"b": [429, 503], "c": [400], "d": [400]}
    assert ship(cluster.url, "abcde") == {"indexed": 3, "rejected": 2}
    assert sorted(cluster.stored.values()) == ["a", "b", "e"]
    assert caplog.text.count("some_exception") == 1


def test_a_batch_that_can_never_succeed_does_not_block_the_next(cluster):
    cluster.mishaps = [(413, b"")]
    with closing(Shipper(cluster.url, 8080)) as sink:
        send(sink, "a")
        settled(sink)
        send(sink, "b")
        assert settled(sink) == {"rejected": 1, "indexed": 1}


def test_a_user_who_may_only_write_still_ships(cluster, caplog):
    cluster.template_status = 403
    assert ship(cluster.url, "a") == {"indexed": 1}
    assert caplog.text.count("may not install the index template") == 1


def test_a_stalled_cluster_blocks_neither_requests_nor_closing_and_the_oldest_are_dropped(cluster, monkeypatch, caplog):
    monkeypatch.setattr(outbox, "MAX_WAITING_BYTES", 20_000)
    monkeypatch.setattr(outbox, "MAX_BATCH_BYTES", 5_000)
    monkeypatch.setattr(shipper, "CLOSE_TIMEOUT_S", 0.01)
    cluster.awake.clear()
    sink = Shipper(cluster.url, 8080)
    send(sink, ["in flight"])
    wait_for(lambda: len(cluster.calls) == 2)
    send(sink, map(str, range(500)))
    sink.close()

    counts = sink.outbox.counts()
    kept, dropped = counts.pending["mill"], counts.fates["mill", "dropped"]
    assert 15 < kept < 25, "a document takes about 1,000 bytes"
    assert kept + dropped == 501
    assert f"Stopping with {kept} documents" in caplog.text
    assert not cluster.stored

    cluster.awake.set()
    assert settled(sink) == {"indexed": kept, "dropped": dropped}
    assert list(cluster.stored.values()) == ["in flight", *map(str, range(dropped, 500))]


def test_closing_sends_what_is_waiting(cluster, monkeypatch):
    monkeypatch.setattr(shipper, "FLUSH_INTERVAL_S", 3600)
    monkeypatch.setattr(shipper, "CLOSE_TIMEOUT_S", 60)
    with closing(Shipper(cluster.url, 8080)) as sink:
        send(sink, "ab")
    assert list(cluster.stored.values()) == ["a", "b"]


def test_a_dead_cluster_is_named_in_the_log_without_its_credentials(caplog):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        with closing(Shipper(f"http://writer:hunter2@{address}", 8080)):
            wait_for(lambda: caplog.records)
    assert re.search(f"at http://{address}: .*Connection refused", caplog.text)
    assert "hunter2" not in caplog.text
    assert "writer" not in caplog.text


def test_credentials_and_a_path_prefix_reach_the_cluster(cluster):
    ship(cluster.url.replace("//", "//me:p%2Fa@ss:ž@") + "/search/", "a")
    authorization = "Basic " + base64.b64encode("me:p/a@ss:ž".encode()).decode()
    assert cluster.calls == [
        ("PUT", "/search/_index_template/tokenmill-v1", authorization),
        ("POST", "/search/_bulk", authorization),
    ]


def test_the_password_goes_to_no_proxy_and_follows_no_redirect(cluster, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        cluster.template_status = 302
        with closing(Cluster(cluster.url)) as client, pytest.raises(ClusterError, match="with HTTP 302"):
            client.install_template()
    assert len(cluster.calls) == 1


def test_a_certificate_is_refused_until_ssl_cert_file_names_its_authority(tmp_path, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert"
    request += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require("openssl"), *request.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with StandIn() as server, closing(Cluster(server.url.replace("http", "https"))) as client:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(ClusterError, match="CERTIFICATE_VERIFY_FAILED"):
                client.install_template()
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
            assert client.install_template()
        finally:
            server.shutdown()


def test_a_reply_is_read_only_up_to_the_limit(cluster, monkeypatch):
    reply = b'{"items": [{"create": {"status": 201}}]' + b" " * 300_000 + b"}"
    cluster.mishaps = [(200, reply)] * 2
    with closing(Cluster(cluster.url)) as client:
        assert client.bulk([b"{}\n{}\n"])[0].stored
        monkeypatch.setattr("tokenmill.telemetry.exporters.opensearch.cluster.MAX_REPLY_BYTES", 100_000)
        with pytest.raises(ClusterError, match="not OpenSearch's"):
            client.bulk([b"{}\n{}\n"])


@pytest.mark.parametrize(
    "url",
    [
        "localhost:9200",
        "ftp://me:hunter2@localhost",
        "http://",
        "http://me:hunter2",
        "http://me:hunter2@localhost:99999",
        "http://me:12/hunter2@localhost",
        "http://me:12?hunter2@localhost",
        "http://me:12#hunter2@localhost",
        "http://me:[hunter2@localhost",
        "http://local host",
        "http://localhost/a\nb",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(SettingsError, match="--opensearch must look like") as refusal:
        Cluster(url)
    assert "hunter2" not in str(refusal.value)


@given(st.text("1a:/?#@[]%\\ ", max_size=8))
def test_no_password_ends_up_in_the_address(password):
    with suppress(SettingsError):
        assert Cluster(f"https://me:{password}@localhost:9200").address == "https://localhost:9200"
