"""A real server under strain: clients that leave, full queues and caches, time limits, shutdown and faults."""

import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import httpx
import openai
import psutil
import pytest

from support.models import write_tiny_llama
from support.programs import require
from support.scripted import scripted_server
from support.server import PATIENCE_S, TOKENMILL, Endpoint, environment, run_tokenmill, running_server, wait_for
from tokenmill.config.settings import ServerSettings

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # the client's word on /v1/completions

COMPLETIONS = "/v1/completions"
LONG_CONTEXT = 2**17
SHORT = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "max_tokens": LONG_CONTEXT, "ignore_eos": True}  # minutes long, so it never ends by itself


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=LONG_CONTEXT)


def endless_stream(client):
    return client.completions.create(model="m", prompt="Hi", max_tokens=LONG_CONTEXT, stream=True, extra_body=ENDLESS)


class TestTwoAtATime:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model):
        with running_server(f"m={model}", "--max-concurrent", 2, "--max-queue", 2, "--log-format", "json") as server:
            yield server

    @pytest.fixture(autouse=True)
    def _idle(self, server):
        wait_for(lambda: server.in_engine() == 0, "an idle engine")

    @pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
    def test_work_stops_when_clients_leave_whether_running_or_waiting(self, server, stream):
        before = sum(record["outcome"] == "client_left" for record in server.records())
        with ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(server.send(COMPLETIONS, {**ENDLESS, "stream": stream}))
            wait_for(lambda: server.in_engine() == 4)
        wait_for(lambda: sum(record["outcome"] == "client_left" for record in server.records()) == before + 4)
        assert server.in_engine() == 0

    def test_a_full_server_refuses_at_once_and_stays_healthy(self, server):
        with ExitStack() as clients, server.openai() as client:
            for _ in range(4):
                clients.enter_context(endless_stream(client))
            with ThreadPoolExecutor(8) as pool:
                assert {reply.status_code for reply in pool.map(server.post, [COMPLETIONS] * 50, [SHORT] * 50)} == {429}
            with pytest.raises(openai.RateLimitError) as refusal:
                endless_stream(client)
            assert server.record(refusal.value.request_id)["outcome"] == "overload"
            assert server.get("/health").status_code == 200

    def test_a_stream_and_health_carry_on_while_a_long_prompt_is_read(self, server):
        with server.openai() as client, endless_stream(client) as stream, ThreadPoolExecutor(1) as pool:
            next(stream)
            long = pool.submit(server.post, COMPLETIONS, {"prompt": " word" * 8000, "max_tokens": 1})
            while not long.done():
                assert server.get("/health").status_code == 200
            stream_id = next(stream).id
        # One step for the whole prompt would make the stream's longest gap as long as that prefill.
        assert server.record(stream_id)["max_gap_ms"] < long.result().json()["timings"]["prefill_ms"]


def test_a_request_that_fits_the_context_but_not_the_cache_blocks_nobody(model):
    with running_server(model, "--max-context", 4096, "--kv-cache-tokens", 1024) as server:
        refusal = server.post(COMPLETIONS, {"prompt": [5] * 2000})
        assert refusal.status_code == 400
        assert "--kv-cache-tokens" in refusal.json()["error"]["message"]
        reply = server.post(COMPLETIONS, {**ENDLESS, "prompt": [5] * 1000}).json()
        assert reply["choices"][0]["finish_reason"] == "length"
        assert 1000 < reply["usage"]["total_tokens"] <= 1025
        assert server.post(COMPLETIONS, SHORT).status_code == 200


def test_time_limits_end_waiting_and_running_requests(model):
    limits = ["--max-concurrent", 1, "--queue-timeout", 0.5, "--request-timeout", 3, "--log-format", "json"]
    with running_server(f"m={model}", *limits) as server, server.openai() as client:
        running = endless_stream(client)
        with pytest.raises(openai.InternalServerError, match="--queue-timeout") as refusal:
            endless_stream(client)
        assert refusal.value.status_code == 504
        with pytest.raises(openai.APIError, match="--request-timeout"):
            list(running)
        wait_for(lambda: len(server.records()) == 2)
        assert [record["outcome"] for record in server.records()] == ["timeout", "timeout"]


def test_sigterm_admits_nothing_new_and_lets_accepted_requests_finish(model):
    flags = ["--max-concurrent", 1, "--shutdown-timeout", PATIENCE_S]
    with running_server(f"m={model}", *flags) as server, server.openai() as client, ThreadPoolExecutor(1) as pool:
        with endless_stream(client) as running:
            waiting = pool.submit(server.post, COMPLETIONS, SHORT)
            wait_for(lambda: server.in_engine() == 2)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.get("/health").status_code == 503)
            assert server.post(COMPLETIONS, SHORT).json()["error"]["code"] == "shutting_down"
            assert next(running).choices[0].finish_reason is None
        assert waiting.result().json()["usage"]["completion_tokens"] == 2
        assert server.process.wait(PATIENCE_S) == 0
        assert "Traceback" not in server.log()


def test_answers_that_outlast_the_shutdown_limit_end_with_an_error_and_a_record(model):
    flags = ["--shutdown-timeout", 0.2, "--log-format", "json"]
    with running_server(f"m={model}", *flags) as server, server.openai() as client:
        running = endless_stream(client)
        with server.send(COMPLETIONS, SHORT, missing_bytes=1):
            assert server.in_engine() == 1
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(running)
            assert server.process.wait(PATIENCE_S) == 0
        assert [record["error_code"] for record in server.records()] == ["shutting_down"] * 2
        assert "Traceback" not in server.log()


def test_after_a_fatal_fault_health_gives_the_reason_and_the_exit_status_is_1(tiny_model):
    broken = f"""
from tokenmill.cli import main
from tokenmill.engine.batcher import Batcher
from tokenmill.server import lifecycle
Batcher.step = lambda *_, **__: 1 / 0
lifecycle.FAULT_NOTICE_S = {PATIENCE_S}
main()
"""
    command = (sys.executable, "-c", broken, "serve")
    with running_server(tiny_model, "--shutdown-timeout", PATIENCE_S, command=command) as server:
        assert server.post(COMPLETIONS, SHORT).status_code == 500
        health = server.get("/health")
        assert (health.status_code, health.json()["error"]["code"]) == (503, "unhealthy")
        wait_for(lambda: server.post(COMPLETIONS, SHORT).status_code == 503)
    assert server.process.returncode == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_server_whose_output_goes_to_a_full_disk_serves_all_the_same(tiny_model):
    with Path("/dev/full").open("w") as full:
        command = [*TOKENMILL, "serve", tiny_model, "--port", "0", "--threads", "1"]
        process = psutil.Popen(command, stdout=full, stderr=full, env=environment())

    def listening():
        assert process.poll() is None
        return [each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN]

    with process:
        try:
            server = Endpoint()
            (server.port,) = wait_for(listening, "the port")
            assert server.post(COMPLETIONS, SHORT).status_code == 200
        finally:
            process.terminate()
        assert process.wait(PATIENCE_S) == 0


class TestTls:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("tls")
        request = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        for files in ("-nodes -out cert -keyout key", "-passout pass:secret -out other -keyout locked"):
            subprocess.run([require("openssl"), *request.split(), *files.split()], cwd=folder, check=True)
        return folder

    def test_a_client_that_trusts_the_certificate_gets_its_stream(self, folder, tiny_model):
        with running_server(tiny_model, "--tls-cert", "cert", "--tls-key", "key", cwd=folder) as server:
            url = f"https://127.0.0.1:{server.port}"
            assert f"Ready at {url}" in server.log()
            with pytest.raises(httpx.TransportError):
                server.get("/health")  # in plain HTTP
            trust = ssl.create_default_context(cafile=folder / "cert")
            with httpx.Client(verify=trust, timeout=PATIENCE_S, trust_env=False) as client:
                assert client.post(url + COMPLETIONS, json={**SHORT, "stream": True}).text.endswith("[DONE]\n\n")

    def test_past_the_limit_a_client_gets_503_and_a_silent_one_is_dropped(self, folder):
        settings = ServerSettings(tls_cert=folder / "cert", tls_key=folder / "key", max_connections=1)
        options = {"verify": ssl.create_default_context(cafile=folder / "cert"), "timeout": PATIENCE_S}
        with scripted_server(server_settings=settings) as server, httpx.Client(trust_env=False, **options) as first:
            url = f"https://127.0.0.1:{server.port}/health"
            assert first.get(url).status_code == 200
            assert httpx.get(url, trust_env=False, **options).json()["error"]["code"] == "too_many_connections"
            with (
                patch("tokenmill.server.acceptor.HEAD_TIMEOUT_S", 2 * PATIENCE_S),
                socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as silent,
            ):
                assert silent.recv(1) == b""
            assert first.get(url).status_code == 200

    @pytest.mark.parametrize(
        ("flags", "words"),
        [
            ("--tls-cert absent", "No such file"),
            ("--tls-cert other --tls-key key", "its own key"),
            ("--tls-cert other --tls-key locked", "without a passphrase"),
            ("--opensearch localhost:9200", "--opensearch must look like"),
        ],
    )
    def test_what_cannot_be_used_is_refused_before_any_model_is_looked_for(self, folder, flags, words):
        result = run_tokenmill("serve", "./no-such-model", "--port", 0, *flags.split(), cwd=folder)
        assert result.returncode == 1
        assert words in result.stderr
