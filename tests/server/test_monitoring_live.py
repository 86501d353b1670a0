"""Telemetry on the real server and engine: each diagnosis is provoked, and a request is followed through a restart."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from support.server import PATIENCE_S, running_server, wait_for
from tokenmill.config.settings import ModelSettings, ServerSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.telemetry import Telemetry
from tokenmill.telemetry.reports import Scope
from tokenmill.types.request import Prompt
from tokenmill.types.sampling import SamplingParams
from tokenmill.types.timeline import STAGES

_first_tokens = itertools.count(100)


@pytest.fixture(scope="module")
def server(tiny_model):
    """One name for each condition, which keeps their histories apart."""
    models = [f"{name}={tiny_model}" for name in ("calm", "crowded", "queued", "reader", "writer")]
    limits = ("--kv-cache-tokens", 512, "--swap-tokens", 2048, "--max-concurrent", 2, "--threads", 1)
    with running_server(*models, *limits) as server:
        yield server


def complete(server, model, prompt_tokens, max_tokens, *, copies=1):
    """Sends the copies all at once. No two share a prefix."""

    def send(_):
        prompt = [next(_first_tokens)] * prompt_tokens
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 0}
        return client.post("/v1/completions", json=body).raise_for_status()

    with httpx.Client(base_url=server.url, timeout=PATIENCE_S) as client, ThreadPoolExecutor(copies) as pool:
        return list(pool.map(send, range(copies)))


def stats(server, model):
    return httpx.get(f"{server.url}/stats", params={"model_name": model}, timeout=PATIENCE_S).json()


def provoke(server, model, condition, **traffic):
    """Repeats the traffic, whose requests need not overlap on a busy machine. Gives each finding's advice."""

    def diagnosed():
        complete(server, model, **traffic)
        advice = {finding["condition"]: finding["advice"] for finding in stats(server, model)["diagnosis"]}
        return condition in advice and advice

    return wait_for(diagnosed, f"the diagnosis {condition}")


def test_answers_that_outgrow_the_cache_fill_it_and_swap(server):
    advice = provoke(server, "crowded", "swapping", prompt_tokens=200, max_tokens=100, copies=2)
    assert "--kv-cache-tokens above 512" in advice["cache_full"]
    assert "--max-concurrent from 2" in advice["swapping"]


def test_more_clients_than_places_make_a_queue(server):
    advice = provoke(server, "queued", "queue_growing", prompt_tokens=8, max_tokens=40, copies=12)
    assert "--max-concurrent above 2" in advice["queue_growing"]
    assert "cache_full" not in advice


def test_long_prompts_dominate(server):
    advice = provoke(server, "reader", "long_prompts", prompt_tokens=480, max_tokens=1)
    assert "--max-context" in advice["long_prompts"]
    assert "long_answers" not in advice


def test_answers_are_too_long(server):
    advice = provoke(server, "writer", "long_answers", prompt_tokens=2, max_tokens=300)
    assert "max_tokens" in advice["long_answers"]
    assert "long_prompts" not in advice


def test_a_short_request_is_counted_and_provokes_nothing_in_the_engine(server):
    complete(server, "calm", 8, 5)
    calm = stats(server, "calm")
    assert (calm["latency_ms"]["ttft"]["count"], calm["latency_ms"]["inter_token"]["count"]) == (1, 4)
    assert not {finding["condition"] for finding in calm["diagnosis"]} & {
        "cache_full",
        "swapping",
        "long_prompts",
        "long_answers",
    }


def test_decode_meets_the_bandwidth_of_a_slow_memory_but_not_that_of_a_fast_one(tiny_model):
    """No test can choose the machine's memory, so the real engine's counters are held against two stated speeds."""
    with closing(ModelHost(Settings(models=(ModelSettings(source=str(tiny_model)),)))) as host:
        (model,) = host.models.values()
        views = [
            SimpleNamespace(info=replace(model.info, name=name, read_bytes_per_s=speed), snapshot=model.snapshot)
            for name, speed in (("slow", 1e3), ("fast", 1e15))
        ]
        with closing(Telemetry(views, ServerSettings())) as telemetry:

            def limited_after_another_answer():
                outputs = []
                model.submit(
                    model.new_generation(Prompt([100]), SamplingParams(max_tokens=100, ignore_eos=True), outputs.append)
                )
                wait_for(lambda: outputs and outputs[-1].finish_reason, "the answer")
                return telemetry.reports.stats(Scope())["diagnosis"]

            found = wait_for(limited_after_another_answer, "a diagnosis")
    assert [(finding["model_name"], finding["condition"]) for finding in found] == [("slow", "bandwidth_limit")]


def test_one_id_ties_reply_log_and_record_together_across_a_restart(tiny_model, tmp_path):
    arguments = (f"mill={tiny_model}", "--data-dir", tmp_path, "--log-format", "json")
    with running_server(*arguments) as first:
        body = {"model": "mill", "messages": [{"role": "user", "content": "a secret recipe"}], "max_tokens": 6}
        reply = httpx.post(f"{first.url}/v1/chat/completions", json=body | {"ignore_eos": True}, timeout=PATIENCE_S)
        request_id = reply.json()["id"]
        (line,) = wait_for(lambda: [line for line in first.log().splitlines() if request_id in line], "the log line")
        assert "secret" not in first.log()
    with running_server(*arguments) as second:
        record = httpx.get(f"{second.url}/stats/requests/{request_id}", timeout=PATIENCE_S).json()
        assert stats(second, "mill")["requests"]["ok"] == 1

    logged = json.loads(line)
    assert {key for key in record if logged.get(key) != record[key]} == {"gaps_ms", "gap_profile_ms"}
    assert sum(record[f"{stage}_ms"] for stage in STAGES) == pytest.approx(record["end_to_end_ms"], abs=0.004)
    assert sum(record["gaps_ms"]) == pytest.approx(record["decode_ms"], abs=0.01)
    assert (record["prompt_tokens"], len(record["gaps_ms"])) == (reply.json()["usage"]["prompt_tokens"], 5)
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())
