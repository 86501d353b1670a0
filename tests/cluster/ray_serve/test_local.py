"""The command with a Ray of its own. None of this is in CI, for the time it takes."""

import signal
import socket
from contextlib import ExitStack

import psutil
import pytest

from support.postgres import postgres_server
from support.ray_nodes import is_alive, replica_processes
from support.server import PATIENCE_S, run_tokenmill, running_server, wait_for

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True, "stream": True}

# Every Python process below the server notes the hosts that it looks up or connects to, and is kept to loopback.
_WITNESS = """
import os, sys

def note(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        if isinstance(address, tuple):
            with open(os.environ["HOSTS_FILE"], "a") as file:
                print(address[0], file=file)
            if address[0] not in ("127.0.0.1", "localhost"):
                raise OSError("only loopback may be reached")

sys.addaudithook(note)
"""


def replica_names(server):
    return {model["replica"] for model in server.get("/stats").json()["models"]}


def test_a_local_ray_stays_on_loopback_and_ends_with_a_killed_server(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_WITNESS)
    variables = {"PYTHONPATH": str(tmp_path), "HOSTS_FILE": str(tmp_path / "hosts")}
    with running_server(tiny_model, "--replicas", 1, "--routing", "balanced", env=variables) as server:
        assert server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 2}).status_code == 200
        family = psutil.Process(server.process.pid).children(recursive=True)
        for process in family:
            assert "dashboard.py" not in " ".join(process.cmdline())
            assert all(connection.laddr.ip.endswith("127.0.0.1") for connection in process.net_connections())
        server.process.kill()
        wait_for(lambda: not any(map(is_alive, family)), "Ray to end")
    assert {"127.0.0.1"} <= set((tmp_path / "hosts").read_text().split()) <= {"127.0.0.1", "localhost"}


def test_a_queue_brings_a_second_replica_and_a_frozen_one_is_replaced(tiny_model):
    with running_server(tiny_model, "--replicas", "1:2", "--max-concurrent", 1) as server:
        assert len(replica_names(server)) == 1
        (first,) = replica_processes(psutil.Process(server.process.pid))
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(server.send(COMPLETIONS, ENDLESS))
            wait_for(lambda: len(replica_names(server)) == 2, "a second replica")
        wait_for(lambda: server.in_engine() == 0, "the queue to empty")

        names = replica_names(server)
        first.suspend()
        for _ in range(4):
            assert server.post(COMPLETIONS, {"prompt": "Hi", "max_tokens": 2}).status_code == 200
        wait_for(lambda: len(replica_names(server) - names) == 1, "a replacement")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_S) == 0


def test_every_replica_answers_from_the_documents_that_any_has_stored(tiny_model):
    question = {
        "content": "What is the limit?",
        "task": "generate",
        "max_tokens": 1,
        "sources": [{"documentId": "a.txt"}],
    }
    with (
        postgres_server() as postgres,
        running_server(tiny_model, "--replicas", 2, "--store", postgres.new_database()) as server,
    ):
        for text in ("The limit is 5.", "The limit is 9."):
            server.request("POST", "/v1/documents", files={"file": ("a.txt", text.encode())}).raise_for_status()
            answered_by = set()
            while len(answered_by) < 2:
                reply = server.post("/generate", question)
                assert [chunk["text"] for chunk in reply.json()["chunksUsed"]] == [text]
                path = f"/stats/requests/{reply.headers['x-request-id']}"
                answered_by.add(wait_for(lambda path=path: server.get(path).json().get("replica")))
        assert server.get("/v1/documents", headers={"origin": "http://elsewhere.test"}).status_code == 403


def test_a_model_that_cannot_load_ends_the_command_with_the_reason(tmp_path):
    alone, replicated = (run_tokenmill("serve", tmp_path, "--port", 0, *flags) for flags in ([], ["--replicas", 1]))
    assert replicated.returncode == alone.returncode != 0
    assert replicated.stderr.endswith(alone.stderr)
    assert "Traceback" not in replicated.stderr


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "ray://127.0.0.1:{port}", "head"])
def test_a_cluster_that_is_not_there_is_refused(address):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = address.format(port=not_listening.getsockname()[1])
        result = run_tokenmill("serve", "any", "--port", 0, "--replicas", 1, "--ray-address", address)
    assert result.returncode != 0
    assert f"Cannot join the Ray cluster at {address}" in result.stderr
