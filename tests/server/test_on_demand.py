"""Models are loaded by their first request, and unloaded when they are idle or in the way."""

import json
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.encoders import MINILM, RERANKER
from support.file_server import file_server, table
from support.keys import bearer
from support.server import PATIENCE_S, environment, wait_for
from tokenmill.config.devices import HOST
from tokenmill.config.keys import hash_of
from tokenmill.errors import ModelError
from tokenmill.llm.loader import _HEADROOM_BYTES
from tokenmill.runner import hardware

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "model_turnover.py"


@pytest.fixture
def lazy(tiny_model):
    return lambda name, **values: table(f"models.{name}", source=tiny_model, **{"load": "on_demand", **values})


def test_a_load_delays_only_the_requests_that_need_it(tmp_path, lazy, monkeypatch):
    loads, may_finish, warm_up = [], threading.Event(), hardware.warm_up

    def slow_warm_up(blueprint, runner):
        loads.append(blueprint.name)
        assert may_finish.wait(PATIENCE_S)
        warm_up(blueprint, runner)

    tables = "worker_threads = 1\n", lazy("ready", load="at_start"), lazy("late")
    with file_server(tmp_path, *tables) as server, ThreadPoolExecutor(3) as clients:
        monkeypatch.setattr(hardware, "warm_up", slow_warm_up)
        described = server.post("/api/show", {"model": "late"}).json()
        assert server.post("/v1/embeddings", {"model": "late", "input": "Hi"}).status_code == 400
        assert (server.listed(), server.loaded(), loads) == (["ready", "late"], ["ready"], [])

        entry = server.host.models.named("late")
        with server.send("/v1/completions", {"model": "late", "prompt": "Hi"}):
            waiting = [clients.submit(server.complete, "late") for _ in range(3)]
            wait_for(lambda: entry.num_holders == 4 and loads, "the requests to wait")
        wait_for(lambda: entry.num_holders == 3, "the client that left to be noticed")
        undelayed = server.complete("ready")
        may_finish.set()

        replies = [each.result() for each in waiting]
        assert {each.json()["choices"][0]["text"] for each in replies} == {undelayed.json()["choices"][0]["text"]}
        assert (loads, server.loaded()) == (["late"], ["ready", "late"])
        assert server.post("/api/show", {"model": "late"}).json() == described
        assert server.record(replies[0])["load_ms"] > 0
        assert server.record(undelayed)["load_ms"] == 0


@pytest.mark.parametrize("devices", ["cpu", pytest.param("cpu:0;cpu:1", marks=pytest.mark.slow)])
def test_an_idle_model_is_freed_and_comes_back(tmp_path, lazy, devices):
    with file_server(tmp_path, lazy("a", load="at_start", idle_unload_s=1000, devices=devices)) as server:
        before, runner = server.text("a"), weakref.ref(server.host.models["a"].batcher._runner)
        assert server.ollama().ps().models[0].expires_at.year < 2999
        server.reload(lazy("a", load="at_start", idle_unload_s=0.01, devices=devices)).raise_for_status()
        wait_for(lambda: runner() is None, "the model to be freed")
        assert (server.listed(), server.loaded()) == (["a"], [])
        assert server.get("/health").status_code == server.get("/metrics").status_code == 200
        assert server.ollama().generate("a", "Hi", options={"num_predict": 1}).load_duration > 0
        assert server.text("a") == before


def test_the_idle_model_used_longest_ago_gives_way_or_else_the_answer_is_503(tmp_path, lazy, monkeypatch):
    # The pools are most of each model, and stay all but untouched, so the system goes on counting them as free.
    tables = [lazy(name, kv_cache_tokens=2**19) for name in "abc"]
    with file_server(tmp_path, lazy("pinned", load="at_start", kv_cache_tokens=2**19), *tables) as server:
        loader = server.host._loader
        (first,) = loader._residents
        total = _HEADROOM_BYTES + 3.5 * first.taken[HOST]

        def memory():
            touched = sum(each.taken[HOST] - each.promised_bytes for each in loader._residents)
            return SimpleNamespace(available=int(total - touched))

        monkeypatch.setattr("tokenmill.config.machine.psutil", SimpleNamespace(virtual_memory=memory))
        for name in "abac":
            server.text(name)
        assert server.loaded() == ["pinned", "a", "c"]

        busy = [server.host.models.named(name) for name in "ac"]
        for entry in busy:
            entry.hold()
        refusal = server.complete("b")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "insufficient_memory")
        assert "Not enough memory" in refusal.text
        busy[1].release()
        server.text("b")
        assert server.loaded() == ["pinned", "a", "b"]

        server.reload(server.path.read_text().partition('"none"\n')[2], lazy("huge", kv_cache_tokens=2**22))
        assert server.complete("huge").status_code == 503
        assert server.loaded() == ["pinned", "a", "b"]  # Nothing gives way in vain.


def test_a_failed_load_is_reported_and_tried_again(tmp_path, lazy, monkeypatch):
    def fail(*_):
        raise ModelError("The weights are damaged.")

    with file_server(tmp_path, lazy("a")) as server:
        with monkeypatch.context() as patched:
            patched.setattr(hardware, "warm_up", fail)
            reply = server.complete("a")
        assert (reply.status_code, reply.json()["error"]["code"]) == (503, "model_load_failed")
        assert "The weights are damaged." in reply.text
        assert server.post("/tokenize", {"model": "a", "prompt": "Hi"}).json()["count"] == 1
        assert server.host.models.named("a").num_holders == 0


def test_a_key_that_is_over_its_limit_starts_no_load(tmp_path, lazy):
    key, sales = table("keys.sales", sha256=hash_of(b"sales"), tokens_per_minute=20), bearer("sales")
    with file_server(tmp_path, lazy("a"), lazy("b"), key) as server:
        assert server.complete("a", sales, max_tokens=20, ignore_eos=True).status_code == 200
        for reply in (
            server.complete("b", sales),
            server.post("/tokenize", {"model": "b", "prompt": "a"}, headers=sales),
        ):
            assert (reply.status_code, reply.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
            assert int(reply.headers["retry-after"]) > 1
        assert server.loaded(headers=sales) == ["a"]
        assert server.post("/tokenize", {"model": "a", "prompt": "a"}, headers=sales).status_code == 200


def test_the_request_timeout_covers_the_wait_for_a_load(tmp_path, lazy, monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(hardware, "warm_up", lambda *_: may_finish.wait(PATIENCE_S))
    with file_server(tmp_path, lazy("a", request_timeout=0.01)) as server:
        reply = server.complete("a")
        may_finish.set()
        assert (reply.status_code, "a was still loading" in reply.text) == (504, True)
        wait_for(lambda: server.loaded() == ["a"], "the load to go on without the request")


def test_the_stores_encoders_answer_on_their_own_routes_with_the_stores_copy(tmp_path, lazy):
    with file_server(tmp_path, f'reranker = "{RERANKER}"\n', lazy("chat", aliases=["*"])) as server:
        assert len(server.openai().embeddings.create(model=MINILM, input="A mill").data[0].embedding) == 384
        ranking = {"query": "What grinds corn?", "documents": ["The sky is blue.", "A mill grinds corn."]}
        assert server.post("/v1/rerank", ranking).json()["results"][0]["index"] == 1
        assert server.post("/v1/documents", {"id": "a", "text": "A mill grinds corn."}).is_success
        assert len(server.host._loader._residents) == 2
        assert (server.listed(), server.loaded()) == (["chat", "chat+documents"], [])


@pytest.mark.slow
def test_a_hundred_loads_leave_resident_memory_where_the_first_did(tiny_model):
    command = [sys.executable, BENCHMARK, tiny_model, "--runs", "1", "--rounds", "100"]
    run = json.loads(subprocess.run(command, capture_output=True, check=True, env=environment()).stdout)
    assert run["unloaded_mib"]["last"] <= 1.05 * run["unloaded_mib"]["first"]
    assert run["loaded_mib"]["last"] <= 1.05 * run["loaded_mib"]["first"]
