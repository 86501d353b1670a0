import asyncio
import contextlib
import ssl
import subprocess

import pytest

from support.programs import require
from tokenmill.bench.client.http import Connections, Reply, TransportError
from tokenmill.bench.client.target import Target

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


def fetch(answer, *, times=1, hang_up=True, tls=None, sink=None):
    """The replies to requests sent in turn, and how many connections they took."""
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(answer)
                if hang_up:
                    break
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
            url = f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
            with contextlib.closing(Connections(Target(url))) as connections:
                replies = [Reply(sink) for _ in range(times)]
                for reply in replies:
                    await connections.request(url, None, reply)
        return [(reply.status, bytes(reply.body)) for reply in replies], len(writers)

    return asyncio.run(main())


@pytest.mark.parametrize(
    "answer",
    [
        OK,
        b"HTTP/1.0 200 OK\r\n\r\nhi",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK,
    ],
)
def test_every_way_to_end_a_body(answer):
    assert fetch(answer, times=3) == ([(200, b"hi")] * 3, 3)


def test_a_connection_is_used_again():
    assert fetch(OK, times=3, hang_up=False) == ([(200, b"hi")] * 3, 1)


def test_a_stream_left_open_after_its_closing_event_is_let_go():
    assert fetch(b"HTTP/1.1 200 OK\r\n\r\nhi", hang_up=False, sink=lambda data, arrived: True) == ([(200, b"")], 1)


@pytest.mark.parametrize(
    ("answer", "words"),
    [(b"", "before the answer"), (OK[:-1], "middle of the stream"), (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP")],
)
def test_a_broken_reply_is_named(answer, words):
    with pytest.raises(TransportError, match=words):
        fetch(answer)


def test_tls_is_verified(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([require("openssl"), *request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with pytest.raises(TransportError, match="not trusted"):
        fetch(OK, tls=tls)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert fetch(OK, times=2, hang_up=False, tls=tls) == ([(200, b"hi")] * 2, 1)
