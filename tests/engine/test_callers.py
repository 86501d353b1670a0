"""Several callers on one engine: the same bits as alone, nothing shared between salts, and fair queues and turns."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.encoders import MINILM
from support.hosts import Answer, hosting, run_together
from support.models import write_windowed_llama
from support.overlap import defer_steps
from support.server import wait_for
from tokenmill.engine.admission import Admission
from tokenmill.engine.encoder_batcher import EncoderWork
from tokenmill.engine.turns import Turns
from tokenmill.llm.request import EncoderRequest
from tokenmill.types.caller import Caller
from tokenmill.types.request import EncoderTask

CHAT, OTHER, BATCH = Caller("chat", cache_salt=b"1"), Caller("other", cache_salt=b"2"), Caller("nightly", "batch")
PROMPTS = np.random.default_rng(0).integers(3, 500, (6, 50)).tolist()
OPTIONS = {"max_tokens": 30, "ignore_eos": True, "seed": 1, "temperature": 0.8}


def bits(answer):
    return answer.wait().token_ids, answer.logprobs


@pytest.fixture(scope="module")
def alone(tiny_model):
    with hosting(tiny_model) as model:
        return [bits(Answer(model, prompt, **OPTIONS)) for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("pools", "overlap"),
    [
        ({"max_concurrent": 3}, None),
        ({"kv_cache_tokens": 288}, None),
        ({"kv_cache_tokens": 288, "swap_tokens": 512}, None),
        ({"max_concurrent": 3}, (2, True)),
        ({"max_concurrent": 3, "swap_tokens": 512}, (3, False)),
    ],
    ids=["places", "recomputed", "swapped", "carried tokens", "pipeline"],
)
def test_batch_work_that_chats_preempt_has_the_same_bits_as_alone(tiny_model, alone, monkeypatch, pools, overlap):
    if overlap:
        defer_steps(monkeypatch, *overlap)
    with hosting(tiny_model, **pools) as model:
        jobs, chats = [], []

        def send_chats(_):
            chats.extend(Answer(model, prompt, caller=CHAT, **OPTIONS) for prompt in PROMPTS[3:])

        def send_jobs(_):
            for prompt, on_first in zip(PROMPTS[:3], (None, None, send_chats), strict=True):
                jobs.append(Answer(model, prompt, on_first, caller=BATCH, **OPTIONS))

        Answer(model, [1], send_jobs, max_tokens=1).wait()
        assert [*map(bits, jobs), *map(bits, chats)] == alone
    assert all(job.progress.preemptions for job in jobs[1:])
    assert all(answer.progress.engine_s > 0 for answer in (*jobs, *chats))


def test_a_prefix_is_found_in_memory_and_on_disk_only_with_the_same_salt(tmp_path):
    def cached(model, *callers):
        answers = (Answer(model, PROMPTS[0], caller=caller, max_tokens=1).wait() for caller in callers)
        return [answer.progress.cached_tokens for answer in answers]

    source = {**write_windowed_llama(tmp_path / "model"), "cache_dir": tmp_path / "cache"}
    colleague = Caller("colleague", "batch", CHAT.cache_salt)
    with hosting(**source) as model:
        assert cached(model, CHAT, OTHER, CHAT, colleague) == [0, 0, 48, 48]
    with hosting(**source) as model:
        assert cached(model, BATCH, Caller("chat", cache_salt=b"3"), colleague) == [0, 0, 48]
        assert model.snapshot().prefix_hits_by_tier == {"memory": 0, "disk": 48}


def test_a_full_queue_of_batch_work_refuses_no_chat(tiny_model):
    with hosting(tiny_model, max_concurrent=1, max_queue=1) as model:
        jobs = [(PROMPTS[0], {"caller": caller, "max_tokens": 1}) for caller in (BATCH, BATCH, CHAT, CHAT)]
        first_tokens = [answer.progress.timeline.tokens[0] for answer in run_together(model, jobs)]
    assert np.argsort(first_tokens).tolist() == [2, 3, 0, 1]


@settings(max_examples=25)
@given(st.integers(1, 12), st.lists(st.tuples(st.sampled_from([CHAT, OTHER, BATCH]), st.booleans()), min_size=40))
def test_a_request_is_refused_only_if_its_priority_is_full_and_its_caller_has_its_part(capacity, events):
    admission, held = Admission(capacity), {CHAT: [], OTHER: [], BATCH: []}
    for number, (caller, leaves) in enumerate(events):
        equals = [groups for each, groups in held.items() if each.priority == caller.priority]
        if leaves and held[caller] and number % 2:
            admission.remove(caller, held[caller].pop())
        elif admission.has_room(caller, number):
            admission.add(caller, number)
            held[caller].append(number)
        else:
            assert sum(map(len, equals)) >= capacity
            assert len(held[caller]) >= capacity // len(equals)
        assert len(held[BATCH]) <= capacity
        assert len(held[CHAT]) + len(held[OTHER]) <= 1.5 * capacity
        assert admission.has_interactive == bool(held[CHAT] or held[OTHER])


def test_an_encoder_shares_its_tokens_by_priority_and_by_caller_not_by_request():
    served, requests = [], []

    def submit(caller, num_inputs, length):
        inputs = model.encoder("embed").embedding([[2000] * length] * num_inputs).inputs
        request = EncoderRequest(model, EncoderTask(inputs, lambda _: served.extend([caller] * length)))
        request.caller = caller
        request.submit()
        requests.append(request)

    def submit_all(_):
        submit(BATCH, 50, 10)
        for _ in range(10):
            submit(CHAT, 7, 20)
        submit(OTHER, 280, 5)

    with hosting(MINILM, max_concurrent=4) as model:
        model.submit(EncoderWork(model.encoder("embed").embedding([[1]]), submit_all))
        wait_for(lambda: len(requests) == 12, "the engine's thread to submit them all between two steps")
        for request in requests:
            list(request.events())
    assert len(served) == 3300
    early = Counter(served[:1100])
    assert early[BATCH] == 0
    assert abs(early[CHAT] - early[OTHER]) <= 40
    assert BATCH in served[:2500]


class Model:
    def __init__(self, has_interactive_work, step_s):
        self.has_interactive_work, self.step_s = has_interactive_work, step_s


def test_busy_models_get_equal_time_and_those_with_only_batch_work_a_tenth_between_them():
    fast, slow, *batch = models = [Model(True, 0.01), Model(True, 0.07), Model(False, 0.02), Model(False, 0.4)]
    turns = Turns()
    for model in models:
        turns.add(model)

    def parts(ready):
        seconds = Counter()
        while seconds.total() < 100:
            chosen = turns.choose(ready)
            turns.charge(chosen, chosen.step_s)
            seconds[chosen] += chosen.step_s
        return [seconds[model] / 100 for model in models]

    assert parts([fast]) == pytest.approx([1, 0, 0, 0], abs=0.01)
    assert parts(models) == pytest.approx([0.45, 0.45, 0.05, 0.05], abs=0.01)
    assert parts([slow, *batch]) == pytest.approx([0, 0.9, 0.05, 0.05], abs=0.01)
    batch[0].has_interactive_work = True
    assert parts([slow, batch[0]]) == pytest.approx([0, 0.5, 0.5, 0], abs=0.01)
    assert parts([batch[1]]) == pytest.approx([0, 0, 0, 1], abs=0.01)
