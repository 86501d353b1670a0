import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx
import pytest

from support.retrieval import filler
from support.server import run_tokenmill, running_server, wait_for

API, ADMIN = ({"authorization": f"Bearer {key}"} for key in ("reader", "writer"))


def text_of(name):
    return f"{filler(2, name)}\n\nIt ends with {name}."


def ingest_until_killed(server, round_, num_acknowledged):
    acknowledged, lock = [], threading.Lock()

    def send(worker):
        with suppress(httpx.TransportError):
            for number in count():
                name = f"r{round_}w{worker}n{number}"
                reply = server.post("/v1/documents", {"id": name, "text": text_of(name)}).raise_for_status().json()
                with lock:
                    acknowledged.append(reply["id"])
                    if len(acknowledged) == num_acknowledged:
                        server.process.kill()

    with ThreadPoolExecutor(3) as clients:
        list(clients.map(send, range(3)))
    return acknowledged


def assert_whole(server, acknowledged):
    stored = server.get("/v1/documents?limit=1000").json()["data"]
    assert {each["id"] for each in stored} >= set(acknowledged)
    for each in stored:
        name = each["id"]
        assert server.get(f"/v1/documents/{name}").json()["text"] == text_of(name)
        for mode in ("keyword", "vector"):
            found = server.post("/v1/search", {"query": name, "mode": mode, "document_ids": [name], "num_hits": 99})
            texts = [hit["text"] for hit in sorted(found.json()["hits"], key=lambda hit: hit["start"])]
            assert len(texts) == each["chunks"]
            assert texts[-1].endswith(f"It ends with {name}.")


@pytest.mark.slow
def test_a_killed_server_keeps_every_acknowledged_document_whole(tiny_model, tmp_path):
    """Killed while it embeds. test_durability.py kills it while it writes."""
    rounds, acknowledged = 10, []
    for round_ in range(rounds + 1):
        with running_server(tiny_model, "--data-dir", tmp_path, "--threads", 1) as server:
            if round_ == rounds:
                assert len(acknowledged) >= 2 * rounds
                assert_whole(server, acknowledged)
            else:
                acknowledged += ingest_until_killed(server, round_, 2 + round_)


def test_keys_and_a_server_without_a_data_dir(tiny_model, tmp_path):
    (file := tmp_path / "a.txt").write_text("Soup is at noon.")
    with running_server(tiny_model, "--api-key", "reader", "--admin-key", "writer", "--threads", 1) as server:
        empty = server.post("/generate", {"content": "Soup?", "max_tokens": 1}, headers=API).json()
        assert (empty["chunksUsed"], empty["warnings"][0][:22]) == ([], "There are no documents")
        assert len(server.get("/v1/models", headers=API).json()["data"]) == 1
        assert server.post("/v1/documents", {"text": "a"}, headers=API).status_code == 403
        assert server.post("/v1/search", {"query": "soup"}).status_code == 401

        stored = run_tokenmill("ingest", file, "--url", server.url, env={"TOKENMILL_ADMIN_KEY": "writer"})
        assert (stored.returncode, stored.stdout) == (0, "1 document in 1 chunk: 1 created.\n")
        assert "in memory only" in stored.stderr
        wait_for(lambda: "in memory only" in server.log(), "the warning")
        assert server.post("/v1/search", {"query": "soup"}, headers=API).json()["hits"]
        assert server.request("DELETE", f"/v1/documents/{file}", headers=API).status_code == 403
        assert server.request("DELETE", f"/v1/documents/{file}", headers=ADMIN).status_code == 200


def test_a_missing_embedder_harms_only_the_requests_that_need_it(tiny_model, tmp_path):
    with running_server(tiny_model, "--embedder", tmp_path / "absent", "--threads", 1) as server:
        reply = server.post("/v1/documents", {"text": "Soup."})
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_unavailable")
        assert "absent" in reply.json()["error"]["message"]
        own = server.post("/generate", {"content": "Soup?", "sources": [{"rawText": "No."}], "max_tokens": 1})
        assert own.status_code == 200
