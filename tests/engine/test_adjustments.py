"""Penalties, bias, constraints and scored prompts, against transformers and their definitions."""

from collections import Counter

import numpy as np
import pytest

from support.hosts import Answer, hosting, run_together
from tokenmill.errors import InvalidRequestError
from tokenmill.types.strategy import Strategy

PROMPT = [5, 6, 7, 8, 5, 6, 900]


@pytest.fixture(scope="module")
def model(tiny_model):
    with hosting(tiny_model, weights="F32", kv_cache="F32") as served:
        yield served


@pytest.fixture(scope="module")
def oracle(tiny_model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model).float()


class Cycle:
    """Allows 5, 6 and 7 in turn, or 8 in place of any."""

    def __init__(self, fail_at=None):
        self.taken, self._fail_at = [], fail_at

    def fill_mask(self, mask):
        if len(self.taken) == self._fail_at:
            raise InvalidRequestError("Too complex.")
        mask[:] = 0
        mask[0] = 1 << 5 + len(self.taken) % 3 | 1 << 8

    def advance(self, token):
        assert token in (5 + len(self.taken) % 3, 8)
        self.taken.append(token)

    def rollback(self, count):
        del self.taken[-count:]


def test_the_repetition_penalty_is_that_of_transformers(model, oracle):
    import torch

    options = {"max_tokens": 24, "temperature": 0, "ignore_eos": True}
    ours = Answer(model, PROMPT, repetition_penalty=0.4, **options).wait().token_ids
    theirs = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=24, do_sample=False, repetition_penalty=0.4)
    assert ours == theirs[0, len(PROMPT) :].tolist() != Answer(model, PROMPT, **options).wait().token_ids


def test_presence_and_frequency_count_the_answer_alone(model):
    bias = {5: 9, 6: 8, 900: 7}
    options = {"logit_bias": bias, "presence_penalty": 1.5, "frequency_penalty": 0.75, "return_logits": True}
    answer, counts = Answer(model, PROMPT, max_tokens=40, temperature=0, ignore_eos=True, **options).wait(), Counter()
    for output in answer.outputs:
        logits = output.logits[0].copy()
        for token in {*bias, *counts}:
            logits[token] += bias.get(token, 0) - 0.75 * counts[token] - 1.5 * (counts[token] > 0)
        assert output.token_ids == (logits.argmax(),)
        counts.update(output.token_ids)
    assert counts[5] > 2 < len(counts)


def test_min_tokens_holds_off_end_tokens_and_stop_strings(model):
    [end, *_], word = model.tokenizer.end_ids, model.tokenizer.encode(" tree")[0]
    ended = Answer(model, PROMPT, min_tokens=4, max_tokens=9, temperature=0, logit_bias={end: 100}).wait()
    assert (len(ended.token_ids), ended.token_ids.index(end), ended.finish_reason) == (5, 4, "stop")
    stopped = Answer(model, PROMPT, min_tokens=3, max_tokens=9, stop=("tree",), logit_bias={word: 100}).wait()
    assert "".join(output.text for output in stopped.outputs) == " tree tree tree "


def test_a_prompt_is_scored_as_transformers_scores_it_even_when_it_is_cached(model, oracle):
    import torch

    prompt = np.random.default_rng(0).integers(100, 40000, 150).tolist()
    expected = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1).detach()
    Answer(model, prompt, max_tokens=1).wait()
    for answer in run_together(
        model, [(prompt, {"max_tokens": n, "prompt_logprobs": True, "top_logprobs": 2}) for n in (0, 2)]
    ):
        scores = answer.outputs[0].prompt_logprobs
        np.testing.assert_allclose(scores.logprobs, expected[range(149), prompt[1:]], atol=1e-4)
        np.testing.assert_allclose(np.array(scores.top_logprobs)[..., 1], expected.topk(2).values, atol=1e-4)
        assert (len(answer.token_ids), answer.finish_reason) == (answer.generation.params.max_tokens, "length")
    assert Answer(model, [5], max_tokens=0, prompt_logprobs=True).wait().outputs[0].prompt_logprobs.logprobs == []


@pytest.mark.parametrize("strategy", [None, Strategy("mirostat")])
def test_a_constraint_is_obeyed_through_drafts_that_break_it(model, monkeypatch, strategy):
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.least_chance", 0.02)
    monkeypatch.setattr("tokenmill.engine.speculation.costs.StepCosts.observe", lambda *_: None)
    cycle = Cycle()
    answer = Answer(model, PROMPT, constraint=cycle, max_tokens=60, seed=1, strategy=strategy).wait()
    assert cycle.taken == answer.token_ids[:59]
    assert answer.progress.accepted_tokens > 0


def test_a_constraint_that_fails_ends_only_its_own_request(model):
    failed, other = run_together(
        model, [(PROMPT, {"constraint": Cycle(fail_at=3), "max_tokens": 9}), (PROMPT, {"max_tokens": 9, "seed": 1})]
    )
    assert (str(failed.error), len(other.token_ids)) == ("Too complex.", 9)


@pytest.mark.parametrize(
    "options", [{"logit_bias": {10**6: 1}}, {"stop_token_ids": (-1,)}, {"logit_bias": {1: np.nan}}]
)
def test_tokens_and_values_out_of_range_are_refused(model, options):
    with pytest.raises(InvalidRequestError) as refusal:
        Answer(model, PROMPT, **options)
    assert refusal.value.param in options
