"""Families with states, shared caches or latents give the bits of a cold run, whatever happens to a request."""

import numpy as np
import pytest

from support import families
from support.hosts import hosting, run_together

NAMES = [
    *("qwen3.5-moe", "qwen3-next", "gemma4-small", "gemma4-moe", "gpt-oss-mxfp4", "lfm2-moe"),
    *("granite-hybrid-moe", "nemotron3", "glm4-moe", "glm4-flash", "ministral3"),
]
END = 2  # This token closes a message.
RANDOM = np.random.default_rng(0)


def words(count):
    return RANDOM.integers(3, families.VOCABULARY, count).tolist()


def job(prompt, max_tokens=40):
    return prompt, {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0.7, "seed": 1}


SHARED = words(100)
JOBS = [*map(job, (words(200), SHARED, [*SHARED, 5, 6, 7], [9, 8, 7] * 9))]


def results(answers):
    return [(answer.token_ids, answer.logprobs) for answer in answers]


def cold(folder, jobs):
    found = []
    for each in jobs:
        with hosting(folder, draft="none") as model:
            found += results(run_together(model, [each]))
    return found


@pytest.fixture(scope="module", params=NAMES)
def family(request, tmp_path_factory):
    """Gives a model's folder, and the answers to JOBS."""
    folder = tmp_path_factory.mktemp("family")
    families.build(request.param, folder, {"max_position_embeddings": 2048})
    families.add_tokenizer(folder)
    return folder, cold(folder, JOBS)


def test_in_a_batch_and_from_the_prefix_cache_in_memory_and_on_disk(family, tmp_path):
    folder, expected = family
    with hosting(folder, threads=3, cache_dir=tmp_path) as model:
        assert results(run_together(model, JOBS)) == expected
        from_memory = run_together(model, JOBS)
    with hosting(folder, cache_dir=tmp_path) as model:
        from_disk = run_together(model, JOBS)
    for answers in (from_memory, from_disk):
        assert results(answers) == expected
        assert [answer.progress.cached_tokens for answer in answers] == [192, 96, 96, 16]


@pytest.mark.parametrize("swap_tokens", [0, 1024])
def test_when_preempted(family, monkeypatch, swap_tokens):
    folder, expected = family
    monkeypatch.setattr("tokenmill.scheduler.PrefillPacer.budget", lambda *_: 37)
    with hosting(folder, kv_cache_tokens=384, swap_tokens=swap_tokens, draft="none") as model:
        assert results(run_together(model, JOBS)) == expected
        snapshot = model.snapshot()
    assert snapshot.preemptions_total > 0
    assert (snapshot.swap_outs_total > 0) == (swap_tokens > 0)


def test_with_drafts_of_which_some_are_rejected(family, monkeypatch):
    """The model drafts for itself. It guesses its likeliest token, and often samples another."""
    folder, expected = family
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.least_chance", 0.0)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.token_s", 1e3)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.observe", lambda *_: None)
    monkeypatch.setattr("tokenmill.engine.speculation.speculator._MAX_CREDIT_S", 1e9)
    with hosting(folder, draft=str(folder)) as model:
        answers = run_together(model, JOBS)
    assert results(answers) == expected
    assert 0 < sum(a.progress.accepted_tokens for a in answers) < sum(a.progress.drafted_tokens for a in answers)


def test_a_conversation_resumes_near_its_first_changed_message(family):
    folder, _ = family
    system, question, opening = [*words(400), END], [*words(350), END], words(3)
    turns = [
        ([*system, *question, *words(60), END, *words(20), END, *opening], len(system + question)),  # a shorter answer
        ([*system, *words(300), END, *opening], len(system)),  # an edited question
        ([*system, *words(30), END, *words(300), END, *opening], len(system)),  # another conversation
    ]
    with hosting(folder) as model:
        run_together(model, [job([*system, *question, *opening], max_tokens=150)])
        answers = [run_together(model, [job(prompt, 4)])[0] for prompt, _ in turns]
    assert results(answers) == cold(folder, [job(prompt, 4) for prompt, _ in turns])
    for answer, (_, unchanged) in zip(answers, turns, strict=True):
        assert 0 <= unchanged - answer.progress.cached_tokens <= 256
