"""Real worker processes, joined by gloo."""

import os
import shutil
import signal
from contextlib import closing

import httpx
import numpy as np
import psutil
import pytest

from support.hosts import Answer, run_together
from support.models import write_tiny_llama
from support.server import PATIENCE_S, running_server, wait_for
from tokenmill.config.machine import usable_cores
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import ModelError
from tokenmill.llm.host import ModelHost
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.worker_groups import WorkerGroups

BY_LAYER, BY_TENSOR, BOTH = "cpu:0;cpu:1", "cpu:0&cpu:1", "cpu:0&cpu:1;cpu:2&cpu:3"
EXACT = {"weights": "F32", "kv_cache": "F32", "draft": "none"}
PROMPTS = [np.random.default_rng(length).integers(3, 99, length).tolist() for length in (1, 17, 40, 48, 33)]


def workers_of(pid):
    return [child for child in psutil.Process(pid).children() if "tokenmill.runner.worker" in child.cmdline()]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("three-layers"), vocab_size=500, num_hidden_layers=3)


@pytest.fixture(scope="module")
def host(folder):
    """Later models join its four workers."""
    with closing(ModelHost(Settings(models=(ModelSettings(source=str(folder)),), devices=BOTH))) as host:
        workers = workers_of(os.getpid())
        yield host
        assert workers_of(os.getpid()) == workers
    assert not any(worker.is_running() for worker in workers)
    assert not host.has_failed


@pytest.fixture(scope="module")
def load(host, folder):
    return lambda devices, **settings: host.add(ModelSettings(source=str(folder), devices=devices, **settings))


def assert_same_logits(*models):
    options = {"max_tokens": 6, "ignore_eos": True, "temperature": 0, "return_logits": True}
    ours, expected = (run_together(model, [(prompt, options) for prompt in PROMPTS]) for model in models)
    for answer, alone in zip(ours, expected, strict=True):
        assert answer.token_ids == alone.token_ids
        logits, wanted = ([output.logits for output in each.outputs] for each in (answer, alone))
        np.testing.assert_allclose(logits, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("devices", [BY_LAYER, BY_TENSOR, BOTH, "cpu:0;cpu:1;cpu:2", "cpu:1&cpu:2&cpu:3"])
def test_logits_are_those_of_one_device(load, devices):
    assert_same_logits(load(devices, **EXACT), load("cpu", **EXACT))


@pytest.mark.parametrize("name", ["mixtral", "flan-t5"])
def test_experts_and_encoders(host, folder, family_model, tmp_path, name):
    source = shutil.copytree(family_model(name)[0], tmp_path / name)
    shutil.copy(folder / "tokenizer.json", source)
    assert_same_logits(*(host.add(ModelSettings(source=str(source), devices=each, **EXACT)) for each in (BOTH, "cpu")))


@pytest.mark.parametrize("devices", [BY_LAYER, "cpu:0&cpu:1&cpu:2"])
@pytest.mark.usefixtures("steady_pace")
def test_an_answer_is_the_same_batched_cached_and_swapped(load, devices):
    """Three requests start with two blocks each, and outgrow a pool of eight."""
    options = {"seed": 7, "logit_bias": {5: 3.0}, "repetition_penalty": 1.3, "max_tokens": 12, "ignore_eos": True}
    jobs = [(range(first, first + 30), options) for first in (3, 40, 80)]
    roomy = load(devices, weights="Q4")
    cramped = load(devices, weights="Q4", kv_cache_tokens=128, swap_tokens=128, draft="none")
    alone = [Answer(roomy, prompt, **options).wait() for prompt, _ in jobs]
    for model in (roomy, cramped):
        together = run_together(model, jobs)
        assert [(each.token_ids, each.logprobs) for each in together] == [(a.token_ids, a.logprobs) for a in alone]
    assert roomy.snapshot().prefix_hits_total == 3 * 16
    assert cramped.snapshot().swap_outs_total > 0


def test_each_worker_holds_what_the_plan_gives_it(load, folder):
    for devices in (BY_LAYER, BY_TENSOR):
        planned = make_blueprint(ModelSettings(source=str(folder)), devices)
        info = load(devices).info
        assert (info.weight_bytes, info.device) == (planned.weight_bytes, devices)
        assert info.kv_bytes_per_token == load("cpu").info.kv_bytes_per_token


def test_workers_are_pinned_to_their_own_cores_or_shard_too_few(host):
    pinned = [frozenset(worker.cpu_affinity()) for worker in workers_of(os.getpid())]
    assert len(pinned) == 4
    assert set().union(*pinned) <= os.sched_getaffinity(0)
    assert all(first == second or first.isdisjoint(second) for first in pinned for second in pinned)
    assert len(set(pinned)) >= min(4, usable_cores())


def test_workers_listen_on_loopback_only(host):
    addresses = {each.laddr.ip for worker in workers_of(os.getpid()) for each in worker.net_connections("tcp")}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}


def test_a_model_that_the_workers_cannot_load_harms_no_other(host, tmp_path, monkeypatch):
    vanishing, load = write_tiny_llama(tmp_path, vocab_size=500), WorkerGroups.load
    monkeypatch.setattr(WorkerGroups, "load", lambda *given: (vanishing / "model.safetensors").unlink() or load(*given))
    with pytest.raises(ModelError, match=tmp_path.name):
        host.add(ModelSettings(source=str(vanishing), devices=BY_TENSOR))
    assert host.health() is None
    assert Answer(*host.models.values(), [1, 2], max_tokens=2, ignore_eos=True).wait().finish_reason == "length"


def test_a_dead_worker_fails_the_requests_and_the_health_check_and_ends_the_others(folder):
    body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
    with running_server(folder, "--devices", BY_TENSOR) as server:
        workers = workers_of(server.process.pid)
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=PATIENCE_S) as stream:
            lines = stream.iter_lines()
            next(lines)
            workers[1].kill()
            assert '"error"' in "".join(lines)
        health = server.get("/health")
        assert health.status_code == 503
        assert "The worker on cpu:1 was killed" in health.text
        wait_for(lambda: not any(worker.is_running() for worker in workers), "the other worker to end")
    assert server.process.returncode != 0


def test_a_killed_parent_leaves_nothing_behind_even_while_a_worker_waits_for_its_peer(folder, tmp_path):
    with running_server(folder, "--devices", BY_LAYER, env={"TMPDIR": str(tmp_path)}) as server:
        first, second = workers_of(server.process.pid)
        first.send_signal(signal.SIGSTOP)
        try:
            with server.send("/v1/completions", {"prompt": [5]}):
                wait_for(server.in_engine)
                server.process.kill()
            wait_for(lambda: is_gone(second), "the waiting worker to end")
        finally:
            first.send_signal(signal.SIGCONT)
        wait_for(lambda: is_gone(first), "the other worker to end")
    assert not list(tmp_path.glob("tokenmill-*"))
