"""The Python API, as a program uses it."""

import gc
import json
import subprocess
import sys
import threading
from typing import Literal

import numpy as np
import pydantic
import pytest

import tokenmill
from support.calling import WEATHER
from support.encoders import FLAN
from support.models import SMOL
from tokenmill import LLM, InvalidRequestError, RequestError, SettingsError

GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL, weights="Q8") as model:
        yield model


def test_one_prompt_gives_one_completion_and_a_list_gives_a_list(llm):
    one = llm.generate("The capital of France is", **GREEDY)
    assert one.text.startswith(" Paris")
    assert (one.prompt_tokens, len(one.token_ids), one.finish_reason, one.logits) == (5, 8, "length", None)
    assert list(one.timings) == ["validation", "queue", "prefill", "decode"]
    both = llm.generate(["Once upon a", [504, 3575, 282, 4649, 314]], **GREEDY)
    assert both[0].text == llm.generate("Once upon a", **GREEDY).text != one.text
    assert both[1].text == one.text
    assert llm.generate([]) == []


def test_chat_ends_by_itself_and_streams_the_same_text(llm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = llm.chat(messages, temperature=0)
    assert ("Paris" in answer.text, answer.finish_reason) == (True, "stop")
    assert "".join(llm.stream_chat(messages, temperature=0)) == answer.text


def test_a_stop_string_is_cut_off(llm):
    assert llm.generate("The capital of France is", stop="ris", **GREEDY).text == " Pa"


def test_logits_come_on_request_and_agree_with_the_logprobs(llm):
    answer = llm.generate("Hello", max_tokens=3, seed=1, ignore_eos=True, return_logits=True)
    logits = answer.logits.astype(np.float64)
    expected = logits[range(3), answer.token_ids] - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose(answer.logprobs, expected, atol=1e-5)


def test_leaving_a_stream_stops_its_work(tiny_model):
    with LLM(tiny_model, max_concurrent=1) as model:
        stream = model.stream("Hello", ignore_eos=True)
        next(stream)
        stream.close()
        model.generate("Hello", max_tokens=1)
        assert model._model.snapshot().generation_tokens_total < 8000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda llm: llm.generate(["fine", ""], max_tokens=2), InvalidRequestError, "empty"),
        (lambda llm: llm.generate("a", top_p=2), InvalidRequestError, "top_p"),
        (lambda llm: llm.generate("a", temperature=float("nan")), InvalidRequestError, "temperature"),
        (lambda llm: llm.generate("a", seed=1.5), InvalidRequestError, "seed"),
        (lambda llm: llm.generate("a", top_k="40"), InvalidRequestError, "top_k"),
        (lambda llm: llm.generate("a", max_new_tokens=2), TypeError, "max_new_tokens.*max_tokens"),
        (lambda llm: llm.generate([{"role": "user", "content": "a"}]), InvalidRequestError, "chat"),
        (lambda llm: llm.generate("a", top_logprobs=True), InvalidRequestError, "top_logprobs"),
        (lambda llm: llm.generate("a", return_logits="yes"), InvalidRequestError, "return_logits"),
        (lambda llm: llm.generate("a", stop=[b"."]), InvalidRequestError, "stop"),
        (lambda llm: llm.generate("a", stop_token_ids=2), InvalidRequestError, "stop_token_ids"),
        (lambda llm: llm.generate({"role": "user", "content": "a"}), InvalidRequestError, "chat"),
        (lambda llm: llm.generate(iter([1, 2])), InvalidRequestError, "list of token ids"),
        (lambda llm: llm.chat(iter([{"role": "user", "content": "a"}])), InvalidRequestError, "list of messages"),
        (lambda llm: llm.chat("Hello"), InvalidRequestError, "list of messages"),
        (lambda llm: LLM(SMOL, weights="Q7"), SettingsError, "Q3H"),
    ],
)
def test_a_mistake_is_named_and_harms_nothing(llm, call, error, message):
    with pytest.raises(error, match=message):
        call(llm)
    assert llm.generate("a", max_tokens=np.int64(1), seed=np.int64(3)).token_ids


def test_an_instruction_set_that_the_processor_lacks_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ISA", "avx1024")
    with pytest.raises(SettingsError, match=r"avx1024.*portable"):
        LLM(tiny_model)


def test_closing_or_dropping_a_model_ends_its_thread(tiny_model):
    before = set(threading.enumerate())
    closed, dropped = LLM(tiny_model), LLM(tiny_model)
    closed.close()
    del dropped
    gc.collect()
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "tokenmill-engine"]
    with pytest.raises(RequestError, match="closed"):
        closed.generate("a")


def test_a_program_needs_no_web_stack_or_torch_and_may_exit_in_mid_answer(tiny_model):
    program = f"""
import sys, tokenmill
stream = tokenmill.LLM({str(tiny_model)!r}).stream("Hello", ignore_eos=True)
next(stream)
print(sorted({{"torch", "starlette", "pydantic", "transformers"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


def test_every_exported_name_exists():
    assert all(hasattr(tokenmill, name) for name in tokenmill.__all__)


def test_an_answer_can_be_held_to_a_pydantic_model_a_pattern_or_choices(llm):
    class Capital(pydantic.BaseModel, extra="forbid"):
        city: Literal["Rome", "Paris"]

    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    assert Capital.model_validate_json(llm.chat(question, json_schema=Capital, temperature=0).text).city == "Paris"
    capitals = llm.generate(
        ["The capital of Italy is", "The capital of France is"], choices=[" Rome", " Paris"], **GREEDY
    )
    assert [each.text for each in capitals] == [" Rome", " Paris"]
    assert "".join(llm.stream("One, two,", regex=" [0-9]", **GREEDY)).strip().isdigit()


def test_a_tool_call_and_its_result_make_a_conversation(llm):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    asked = llm.chat(messages, tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, temperature=0)
    (call,) = asked.tool_calls
    assert (call.name, json.loads(call.arguments), asked.finish_reason) == (
        "get_weather",
        {"city": "Paris"},
        "tool_calls",
    )
    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert (
        llm.chat(messages, tools=[WEATHER], max_tokens=1).prompt_tokens
        > asked.prompt_tokens + len(asked.token_ids) // 2
    )


def test_scoring_an_answer_gives_the_log_probabilities_that_it_was_made_with(llm):
    ids = llm.tokenize("The capital of France is")
    made = llm.generate(ids, top_logprobs=2, **GREEDY)
    assert [next(iter(top.items())) for top in made.top_logprobs] == list(
        zip(made.token_ids, made.logprobs, strict=True)
    )
    scored = llm.generate(ids + made.token_ids, prompt_logprobs=True, max_tokens=0)
    assert (scored.prompt_logprobs[len(ids) - 1 :], scored.text) == (made.logprobs, "")
    assert llm.detokenize(made.token_ids) == made.text


def test_a_form_lets_t5_begin_with_the_whole_word_that_it_would_write_anyway():
    question = "Review: Awful, boring, I hated it. Is this review positive or negative?"
    with LLM(FLAN, threads=1) as t5:
        free, held = t5.generate(question, **GREEDY), t5.generate(question, choices=["positive", "negative"], **GREEDY)
    assert (held.text, held.token_ids) == ("negative", free.token_ids)
