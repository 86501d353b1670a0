"""A model that would reason for ever is made to close its reasoning, and then answers as usual."""

import json
import shutil

import jsonschema
import pytest

from support.calling import allowed_tokens, is_allowed
from support.llama_cpp_samples import require_samples
from support.published_formats import QUESTION, encode, function, read, source_of, tokenizer_for
from support.vocabularies import tokenizer_of
from tokenmill import LLM
from tokenmill.errors import InvalidRequestError
from tokenmill.text.structure.matcher import compile_grammar

# Each model has the text that opens its reasoning, the closing that is forced on it, and what leads on to its answer.
MODELS = {
    "Qwen3.5-4B": ("", "\n</think>", "\n\n"),
    "Qwen-Qwen3-0.6B": ("<think>", "\n</think>", "\n\n"),
    "GLM-4.6": ("\n<think>", "</think>", "\n"),
    "google-gemma-4-31B-it": ("<|channel>thought", "\n<channel|>", ""),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[THINK]", "[/THINK]", ""),
    "openai-gpt-oss-120b": (
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
}
THINKING = {"enable_thinking": True}


def setup_module():
    require_samples()


def started(name, budget, special="usual"):
    tokenizer = tokenizer_for(name, special)
    answer_format = encode(tokenizer, variables=THINKING, reasoning_budget=budget)[1]
    constraint, ids = compile_grammar(answer_format, tokenizer.vocab_size)(), tokenizer.encode(MODELS[name][0])
    for token in ids:
        constraint.advance(token)
    return tokenizer, answer_format, constraint, ids


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("special", ["usual", "all"])
@pytest.mark.parametrize("budget", [0, 5])
def test_reasoning_ends_with_its_budget_and_the_answer_is_free(name, special, budget):
    tokenizer, answer_format, constraint, ids = started(name, budget, special)
    _, closing, lead = MODELS[name]
    [word] = tokenizer.encode("z")
    for expected in [word] * budget + tokenizer.encode(closing):
        allowed = allowed_tokens(constraint, tokenizer.vocab_size).tolist()
        assert (word in allowed) if expected == word else (allowed == [expected])
        constraint.advance(expected)
        ids.append(expected)
    ids += tokenizer.encode(f"{lead}A longer answer.</s>")
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids) == ("z" * budget, "A longer answer.", [], "stop")


@pytest.mark.parametrize("name", MODELS)
def test_reasoning_that_ends_in_time_is_left_alone(name):
    tokenizer, answer_format, _, ids = started(name, 6)
    _, closing, lead = MODELS[name]
    assert is_allowed(answer_format, ids + tokenizer.encode(f"z{closing}{lead}A longer answer.</s>"))


def test_a_character_is_finished_first_and_a_draft_is_taken_back():
    tokenizer, _, constraint, _ = started("Qwen3.5-4B", 1)
    first, second = tokenizer.encode("ž")
    constraint.advance(first)
    assert second in allowed_tokens(constraint, tokenizer.vocab_size)
    constraint.advance(second)
    assert allowed_tokens(constraint, tokenizer.vocab_size).tolist() == tokenizer.encode("\n")
    constraint.rollback(2)
    assert first in allowed_tokens(constraint, tokenizer.vocab_size)


def test_the_budget_does_not_reach_into_a_call_or_an_answer_without_reasoning():
    qwen = tokenizer_for("Qwen3.5-4B")
    answer_format = encode(qwen, [function("get")], reasoning_budget=4)[1]
    assert is_allowed(answer_format, qwen.encode("z<tool_call>\n<function=get>\n</function>\n</tool_call></s>"))
    tokenizer, answer_format, _, _ = started("Qwen-Qwen3-0.6B", 0)
    assert is_allowed(answer_format, tokenizer.encode("It writes <think> first.</s>"))
    assert not encode(qwen, variables={"enable_thinking": False}, reasoning_budget=4)[1].is_constrained


def test_a_model_reasons_within_its_budget_and_then_calls_a_tool(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(source_of("Qwen3.5-4B"))
    tools = [function("paint", {"colour": {"enum": ["red", "12"]}, "dry": {"type": "boolean"}}, ["colour", "dry"])]
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    with LLM(str(tmp_path)) as llm:
        answer = llm.chat([QUESTION], reasoning_budget_tokens=3, max_tokens=200, **options)
        [call] = answer.tool_calls
        jsonschema.validate(json.loads(call.arguments), tools[0]["function"]["parameters"])
        assert answer.finish_reason == "tool_calls"
        assert answer.reasoning == tokenizer_of(tiny_model).decode(answer.token_ids[:3]).strip()
        for budget in (-1, 1.5, True):
            with pytest.raises(InvalidRequestError, match="reasoning_budget_tokens"):
                llm.chat([QUESTION], reasoning_budget_tokens=budget)
