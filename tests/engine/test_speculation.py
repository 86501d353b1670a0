"""Neither drafts nor steps in flight change a token or a log-probability. Nothing here has a tolerance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.hosts import hosting, run_together
from support.models import SMOL
from support.overlap import defer_steps
from tokenmill.engine.speculation.costs import StepCosts
from tokenmill.engine.speculation.lookup import Lookup
from tokenmill.types.strategy import Strategy

RANDOM = np.random.default_rng(0)
FEW = {"logit_bias": {5: 30, 6: 30, 7: 30}}  # so that even a random model repeats itself, though not always
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "max_tokens": 7, "prompt_logprobs": True, "top_logprobs": 3},
    {"temperature": 0.05, "seed": 1, "top_logprobs": 2, **FEW},
    {"seed": 2, "frequency_penalty": 0.3, "presence_penalty": 0.5, "repetition_penalty": 1.1, **FEW},
    {"seed": 3, "min_tokens": 20, "stop_token_ids": (7,), **FEW},
    {"seed": 4, "strategy": Strategy("mirostat"), **FEW},
]
JOBS = [
    (RANDOM.integers(4, 9, length).tolist(), {"max_tokens": 50, "ignore_eos": True, **options})
    for length, options in zip((40, 150, 15, 33, 70, 9), OPTIONS, strict=True)
]
TIGHT = {"kv_cache_tokens": 176}


def outputs(answers):
    return [answer.outputs for answer in answers]


@pytest.fixture(scope="module")
def expected(tiny_model):
    with hosting(tiny_model, draft="none") as model:
        answers = [run_together(model, [job])[0] for job in JOBS]
        assert model.snapshot().drafted_tokens_total == 0
    assert all(answer.finish_reason in ("stop", "length") for answer in answers)
    return outputs(answers)


@pytest.fixture
def always_drafting(monkeypatch):
    """Otherwise the clock would decide what is tested."""
    monkeypatch.setattr(StepCosts, "least_chance", 0.02)
    monkeypatch.setattr(StepCosts, "token_s", 1e3)
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)
    monkeypatch.setattr("tokenmill.engine.speculation.speculator._MAX_CREDIT_S", 1e3)


@pytest.mark.usefixtures("always_drafting")
@pytest.mark.parametrize("settings", [{}, TIGHT, {**TIGHT, "swap_tokens": 256}], ids=["roomy", "tight", "swapping"])
@pytest.mark.parametrize("draft", ["none", "ngram"])
@pytest.mark.parametrize(("depth", "carries"), [(1, False), (2, True), (3, False)], ids=["cpu", "gpu", "pipeline"])
@pytest.mark.usefixtures("steady_pace")
def test_the_outputs_are_those_of_plain_steps(tiny_model, expected, monkeypatch, settings, draft, depth, carries):
    runners = defer_steps(monkeypatch, depth, carries)
    with hosting(tiny_model, draft=draft, **settings) as model:
        assert outputs(answers := run_together(model, JOBS)) == expected
        assert outputs(run_together(model, [JOBS[2], JOBS[4]])) == [expected[2], expected[4]]
        snapshot = model.snapshot()
    assert (snapshot.kv_usage, snapshot.swap_usage, snapshot.running) == (0, 0, 0)
    assert (snapshot.preemptions_total > 0) == bool(settings)
    assert runners[0].most_in_flight == depth
    assert (runners[0].carried > 0) == carries
    if draft == "ngram":
        assert 0 < snapshot.accepted_tokens_total < snapshot.drafted_tokens_total
        assert all(0 < each.progress.accepted_tokens < each.progress.drafted_tokens for each in answers[2:])


@pytest.mark.usefixtures("always_drafting")
def test_a_model_that_drafts_for_itself_is_always_right_sampled_or_not(tiny_model, expected, monkeypatch):
    monkeypatch.setattr(Lookup, "draft", lambda *_: [])
    jobs = [JOBS[0], (list(range(100, 300)), {"seed": 5, "top_p": 0.9, "max_tokens": 40})]
    with hosting(tiny_model, draft="none") as model:
        plain = outputs(run_together(model, jobs))
    with hosting(tiny_model, draft=str(tiny_model)) as model:
        assert outputs(answers := run_together(model, jobs)) == plain
        assert all(20 < each.progress.accepted_tokens == each.progress.drafted_tokens for each in answers)
        assert outputs(run_together(model, JOBS)) == expected  # it knows nothing of bias, and is then mostly wrong


@pytest.mark.usefixtures("always_drafting")
def test_a_real_model_that_quotes_its_prompt_needs_few_steps_and_stops_at_the_same_place():
    text = "The ferry leaves the northern pier at a quarter past seven, unless the wind is from the east."
    found = {}
    for draft in ("none", "ngram"):
        with hosting(SMOL, draft=draft) as model:
            prompt = model.tokenizer.encode(f"{text}\n{text}\nThe ferry")
            found[draft] = run_together(model, [(prompt, {"temperature": 0, "stop": ("d is",), "max_tokens": 40})])[0]
    assert found["ngram"].outputs == found["none"].outputs
    assert "".join(each.text for each in found["ngram"].outputs).endswith("unless the win")
    assert found["ngram"].progress.accepted_tokens > 10


TEXTS = st.lists(st.sampled_from([0, 1, 2, 0xD800, 250_000]), min_size=1, max_size=60)


@given(TEXTS)
def test_the_first_guess_follows_the_longest_earlier_match(tokens):
    lookup = Lookup()
    lookup.follow(tokens, len(tokens))
    matches = [
        (length, tokens[end])
        for end in range(1, len(tokens))
        for length in range(1, min(end, 16) + 1)
        if tokens[end - length : end] == tokens[-length:]
    ]
    best = {(token,) for length, token in matches if length == max(matches)[0]}
    assert tuple(lookup.draft(1, 0)) in (best or {()})


@given(TEXTS, st.integers(1, 60))
def test_a_draft_is_always_a_piece_of_the_text_that_it_continues(tokens, prompt_length):
    lookup = Lookup()
    for known in range(min(prompt_length, len(tokens)), len(tokens) + 1):
        lookup.follow(tokens, known)
        draft = lookup.draft(3, 0)
        assert any((tokens[:known] + draft)[start : start + len(draft)] == draft for start in range(known))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [("X", "hi"), ("XYg", "hi"), ("i", "jk")],
    ids=["replaced", "inserted", "deleted"],
)
def test_a_copy_goes_on_after_an_edit(edit, expected):
    prompt = "abcdefghijk gz iz:"  # the latest g and i would mislead
    lookup, tokens = Lookup(), [*map(ord, f"{prompt}abcdef{edit}")]
    for known in range(len(prompt), len(tokens) + 1):
        lookup.follow(tokens, known)
    assert "".join(map(chr, lookup.draft(2, 0.2))) == expected


def test_a_loop_is_continued_past_the_end_of_the_text():
    lookup = Lookup()
    lookup.follow([9, 1, 2, 1, 2], 5)
    assert lookup.draft(5, 0) == [1, 2, 1, 2, 1]
