"""Guesses that do not come from the request's own text: from earlier requests, tool schemas and forced text."""

import numpy as np
import pytest

from support.calling import WEATHER
from support.hosts import hosting
from tokenmill.config.settings import ModelSettings
from tokenmill.engine.speculation.costs import ExpertLoad, StepCosts
from tokenmill.engine.speculation.lookup import BREAK, Lookup, as_text
from tokenmill.llm.conversation import Conversation
from tokenmill.llm.request import Request
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.text.structure.output_constraints import choice_constraint, json_constraint, regex_constraint
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.caller import ANYONE, Caller
from tokenmill.types.sampling import SamplingParams

HI = [{"role": "user", "content": "Hi"}]
SENTENCE = "Unquestionably the quickest brown fox jumps over every lazy dog"


@pytest.fixture(autouse=True)
def always_drafting(monkeypatch):
    """Otherwise the clock would decide what is tested."""
    monkeypatch.setattr(StepCosts, "least_chance", 0.3)
    monkeypatch.setattr(StepCosts, "observe", lambda *_: None)


def answer(model, conversation, caller=ANYONE, client=None):
    """Gives the tokens with their log-probabilities, and how many were accepted drafts."""
    request = Request(model, conversation, SamplingParams(max_tokens=40, seed=1))
    request.caller, request.client = caller, client
    (completion,) = request.completions()
    return (completion.token_ids, completion.logprobs), request.last_choice.accepted_tokens


def test_a_caller_gets_guesses_from_its_own_earlier_answers_alone(tiny_model):
    authors = [(ANYONE, "a"), (ANYONE, "b"), (Caller("sales", cache_salt=b"sales"), "a"), (ANYONE, "a")]
    with hosting(tiny_model, draft="ngram") as model:
        answers, accepted = zip(*(answer(model, Conversation(HI), *each) for each in authors), strict=True)
    assert all(each == answers[0] for each in answers)
    assert accepted[:3] == (0, 0, 0)
    assert accepted[3] > 30


@pytest.mark.parametrize(
    "constraint",
    [
        choice_constraint([SENTENCE, f"Not {SENTENCE}"], "choice"),
        regex_constraint(f"[0-9]{{2}} {SENTENCE}", "regex"),
        json_constraint({"const": {"sentence": SENTENCE}}, "schema"),
    ],
    ids=lambda each: each.param,
)
def test_forced_text_is_drafted_and_the_model_still_chooses_its_tokens(tiny_model, constraint):
    conversation = Conversation(HI, output_constraint=constraint)
    with hosting(tiny_model, draft="none") as plain, hosting(tiny_model, draft="ngram") as drafting:
        (expected, _), (found, accepted) = answer(plain, conversation), answer(drafting, conversation)
    assert found == expected
    assert accepted > 0


def test_a_tools_parameters_are_guessed_once_its_name_is_written(tiny_model):
    with hosting(tiny_model, draft="none") as model:
        _, answer_format = Conversation(HI, parse_tools([WEATHER])).encode(model)
        tokenizer = model.tokenizer
    (example,) = answer_format.example_calls()
    lookup, written = Lookup(as_text(example) + BREAK), tokenizer.encode('<tool_call>\n{"name": "get_weather')
    lookup.follow(written, len(written))
    assert tokenizer.decode(lookup.draft(99, 0)) == '", "arguments": {"city": ""}}\n</tool_call>'


def test_the_cost_of_a_guess_counts_the_experts_that_it_adds(family_model):
    load = ExpertLoad.of(make_blueprint(ModelSettings(source=str(family_model("mixtral")[0]))).graph)
    assert (load.chosen, 0 < load.share < 1) == (0.25, True)

    wide, random = ExpertLoad(share=0.6, chosen=8 / 128), np.random.default_rng(0)

    def weights_read(tokens):
        experts = [len({*np.concatenate([random.permutation(128)[:8] for _ in range(tokens)])}) for _ in range(400)]
        return 0.4 + 0.6 * np.mean(experts) / 8

    for tokens in (1, 4):
        assert wide.cost_of_one_more(tokens) == pytest.approx(
            weights_read(tokens + 1) / weights_read(tokens) - 1, rel=0.06
        )
    assert StepCosts(1, wide)._draft_cost > 2 * StepCosts(1)._draft_cost
