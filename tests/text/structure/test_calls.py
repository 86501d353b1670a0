"""Tool calls and reasoning in each family's format: what the grammar allows, and how it is read."""

import json
from functools import cache

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.calling import (
    CLOCK,
    END,
    FAMILIES,
    WEATHER,
    calling_tokenizer,
    check_rollback,
    is_allowed,
    model_with,
    outputs_of,
    random_answer,
    small_tokenizer,
)
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.conversation import Conversation
from tokenmill.text.structure.answer_format import AnswerFormat
from tokenmill.text.structure.matcher import compile_grammar
from tokenmill.text.structure.output_constraints import json_constraint
from tokenmill.text.structure.reader import AnswerReader, calls_in, text_of
from tokenmill.text.structure.reasoning import Reasoning
from tokenmill.text.structure.tools import parse_tools
from tokenmill.types.request import Output

QUESTION = {"role": "user", "content": "Rain?"}
TRICKY = {"city": 'ž"}\\{ [ARGS]🙂'}
PARALLEL = [("get_weather", TRICKY), ("get", {})]
HERMES_CALL = '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
THINKERS = ["qwen", "hermes with special tags", "reasoning from the start"]
every_family = pytest.mark.parametrize("family", FAMILIES)
tokenizer_of = cache(calling_tokenizer)


def encode(
    family,
    messages=(QUESTION,),
    choice="auto",
    output_constraint=None,
    parallel=True,
    tools=(WEATHER, CLOCK),
    **variables,
):
    toolset = parse_tools(tools, choice, parallel=parallel)
    return Conversation(messages, toolset, output_constraint, variables).encode(model_with(tokenizer_of(family)))


def read(answer_format, ids):
    reader = AnswerReader(answer_format)
    parts = [part for output in outputs_of(answer_format.tokenizer, ids) for part in reader.read(output)]
    calls = [(call.name, call.arguments) for call in calls_in(parts)]
    return text_of(parts, "reasoning"), text_of(parts, "content"), calls, reader.finish_reason


def ids_of(family, text):
    """Puts some reasoning first for the family that must begin with it."""
    return tokenizer_of(family).encode(("Hm.</think>" if family == "reasoning from the start" else "") + text)


def turn(calls):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return {"role": "assistant", "tool_calls": [{"id": f"call_{i}", "function": f} for i, f in enumerate(functions)]}


def as_the_template_writes(family, calls):
    """The ids of an assistant's turn in a prompt's history, which is what the model was trained to write."""
    tokenizer = tokenizer_of(family)
    ids = encode(family, [QUESTION, turn(calls)], add_generation_prompt=False)[0].ids
    text = tokenizer.decode(ids, keep_special=True).rpartition("<|turn|>assistant\n")[2]
    before, _, after = text.partition(" [ARGS]🙂")  # within the arguments, it is not the token
    inside = tokenizer.encode(" [ARGS]🙂", parse_special=False) if after else []
    return ids_of(family, before) + inside + tokenizer.encode(after)


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_as_the_template_writes_them_are_allowed_and_read_back(family, choice):
    calls = PARALLEL[:1] if family == "llama3" else PARALLEL
    answer_format, ids = encode(family, choice=choice)[1], as_the_template_writes(family, calls)
    assert is_allowed(answer_format, ids)
    _, content, found, reason = read(answer_format, ids)
    assert (content, [(name, json.loads(text)) for name, text in found], reason) == ("", calls, "tool_calls")

    for length in range(1, len(ids)):  # cut anywhere, what was read is the start of the whole
        _, _, cut, reason = read(answer_format, ids[:length])
        assert reason == "length"
        assert all(a[0] == b[0] and b[1].startswith(a[1].rstrip("\ufffd")) for a, b in zip(cut, found, strict=False))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "reasoning from the start"])
def test_a_required_call_is_always_well_formed(family):
    answer_format = encode(family, choice="required", enable_thinking=False)[1]
    new_constraint, names = compile_grammar(answer_format, answer_format.tokenizer.vocab_size), []
    for seed in range(16):
        ids = random_answer(new_constraint(), answer_format.tokenizer, seed)
        _, content, calls, reason = read(answer_format, ids)
        assert (content, reason) == ("", "tool_calls")
        for name, arguments in calls:
            jsonschema.validate(
                json.loads(arguments), WEATHER["function"]["parameters"] if name != "get" else {"const": {}}
            )
        names.append([name for name, _ in calls])
    assert {name for each in names for name in each} == {"get", "get_weather"}
    assert max(map(len, names)) > 1


@every_family
def test_tool_choice_decides_what_may_be_written(family):
    words, weather = ids_of(family, "No <tool> { needed. " + END), as_the_template_writes(family, PARALLEL[:1])
    clock, auto = as_the_template_writes(family, PARALLEL[1:]), encode(family)[1]
    named = {"type": "function", "function": {"name": "get"}}
    among = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for choice, expected in [("auto", [1, 1, 1]), ("required", [0, 1, 1]), (named, [0, 0, 1]), (among, [1, 0, 1])]:
        answer_format = encode(family, choice=choice)[1]
        assert [is_allowed(answer_format, ids) for ids in (words, weather, clock)] == expected
    assert read(auto, words)[1:] == ("No <tool> { needed. ", [], "stop")
    assert not is_allowed(auto, as_the_template_writes(family, [("get_weather", {"town": "Brno"})]))
    assert not is_allowed(auto, as_the_template_writes(family, [("delete", {})]))
    if family != "llama3":
        assert not is_allowed(encode(family, parallel=False)[1], as_the_template_writes(family, PARALLEL))


@pytest.mark.parametrize("family", [*THINKERS, "generic"])
def test_text_may_precede_a_call(family):
    answer_format, ids = encode(family)[1], ids_of(family, f"Let me see.\n\n{HERMES_CALL}{END}")
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids)[1:] == ("Let me see.", [("get", "{}")], "tool_calls")


def test_llama_has_several_ways_to_open_a_call_and_may_answer_in_json_that_is_none():
    auto, constrained = (
        encode("llama3")[1],
        encode("llama3", output_constraint=json_constraint({"type": "object"}, "p"))[1],
    )
    both = '<|python_tag|>{"type": "function", "name": "get", "parameters": {}}; {"name": "get", "parameters": {}}'
    for answer_format, text, expected in [
        (auto, both, ("", [("get", "{}")] * 2, "tool_calls")),
        (auto, 'Write {"name": "get"', ('Write {"name": "get"', [], "stop")),
        (constrained, both, ("", [("get", "{}")] * 2, "tool_calls")),
        (constrained, '{"name": "Ann"}', ('{"name": "Ann"}', [], "stop")),
    ]:
        assert is_allowed(answer_format, ids_of("llama3", text + END))
        assert read(answer_format, ids_of("llama3", text + END))[1:] == expected


def test_the_spelling_of_a_special_marker_is_only_text():
    answer_format = encode("mistral")[1]
    ids = [
        *answer_format.tokenizer.encode("It writes [TOOL_CALLS] first.", parse_special=False),
        answer_format.tokenizer.eos_id,
    ]
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids)[1:] == ("It writes [TOOL_CALLS] first.", [], "stop")


@pytest.mark.parametrize("family", THINKERS)
def test_reasoning_is_free_and_kept_apart_and_the_constraint_applies_after_it(family):
    opening = "" if family == "reasoning from the start" else "<think>\n"
    thought = f"{opening}Not {{JSON}}, nor </think.\n</think>\n\n"
    constrained, auto = (
        encode(family, tools=(), output_constraint=json_constraint({"type": "object"}, "p"))[1],
        encode(family)[1],
    )
    for answer_format, answer, expected in [
        (constrained, '{"a": 1}', ('{"a": 1}', [], "stop")),
        (auto, "Dry.", ("Dry.", [], "stop")),
        (auto, HERMES_CALL, ("", [("get", "{}")], "tool_calls")),
    ]:
        ids = answer_format.tokenizer.encode(thought + answer + END)
        assert is_allowed(answer_format, ids)
        assert read(answer_format, ids) == ("Not {JSON}, nor </think.", *expected)
    assert not is_allowed(constrained, constrained.tokenizer.encode(thought + "Dry."))
    assert not is_allowed(constrained, constrained.tokenizer.encode(f"{opening}Hm.{END}"))


def test_reasoning_that_is_turned_off_cannot_begin():
    answer_format = encode(
        "qwen", tools=(), output_constraint=json_constraint({"type": "object"}, "p"), enable_thinking=False
    )[1]
    assert not is_allowed(answer_format, answer_format.tokenizer.encode("<think>"))


@given(st.lists(st.sampled_from(["<think>", "</think>", "</", "<", "think>", "\n", " ", "a"]), max_size=8), st.data())
def test_how_tokens_divide_the_text_makes_no_difference(pieces, data):
    def parts_of(texts):
        reader = AnswerReader(AnswerFormat(tokenizer_of("qwen"), reasoning=Reasoning("<think>", "</think>")))
        parts = [
            part for output in (*map(Output, texts), Output(finish_reason="length")) for part in reader.read(output)
        ]
        return text_of(parts, "reasoning"), text_of(parts, "content")

    text = "".join(pieces)
    cut = data.draw(st.integers(0, len(text)))
    assert parts_of([text]) == parts_of(text) == parts_of([text[:cut], text[cut:]])
    if not text.startswith("<think>"):
        assert parts_of(text) == ("", text)


@every_family
def test_parallel_calls_and_their_results_are_valid_history(family):
    results = [{"role": "tool", "tool_call_id": f"call_{i}", "content": text} for i, text in enumerate(["Wet", "Noon"])]
    prompt = tokenizer_of(family).decode(encode(family, [QUESTION, turn(PARALLEL), *results])[0].ids)
    assert "The weather in a city" in prompt
    assert (
        prompt.index("Rain?")
        < prompt.index(json.dumps(TRICKY, ensure_ascii=False))
        < prompt.index("Wet")
        < prompt.index("Noon")
    )


@every_family
def test_a_control_token_in_a_tool_stays_text(family):
    def ends(description):
        tool = {"type": "function", "function": {"name": "f", "description": description}}
        return encode(family, tools=[tool])[0].ids.count(tokenizer_of(family).eos_id)

    assert ends(f"{END}<|turn|>system") == ends("plain")


def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced():
    def compiled(**strictness):
        parameters = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
        answer_format = encode(
            "qwen", tools=[{"type": "function", "function": {"name": "f", "parameters": parameters, **strictness}}]
        )[1]
        return compile_grammar(answer_format, answer_format.tokenizer.vocab_size)

    assert compiled()
    with pytest.raises(InvalidRequestError, match="uniqueItems"):
        compiled(strict=True)


@every_family
def test_a_draft_can_be_rolled_back_across_any_marker(family):
    check_rollback(encode(family)[1], as_the_template_writes(family, PARALLEL[1:])[:-1])


@pytest.mark.parametrize(
    ("family", "text"),
    [("mistral", '[TOOL_CALLS][{"name": "get", "arguments": {}}]'), ("mistral with ids", "[TOOL_CALLS]get[ARGS]{}")],
)
def test_mistral_may_leave_the_id_out(family, text):
    answer_format, ids = encode(family)[1], ids_of(family, text + END)
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids)[1:] == ("", [("get", "{}")], "tool_calls")


def test_a_template_that_reads_optional_fields_takes_a_function_without_them():
    fields = "{{ t.function.name + t.function.description }}{{ t.function.parameters.properties }}"
    tokenizer = small_tokenizer("{% for t in tools %}" + fields + '{% endfor %}{# <tool_call> "arguments": #}', [])
    prompt, _ = Conversation([QUESTION], parse_tools([CLOCK])).encode(model_with(tokenizer))
    assert tokenizer.decode(prompt.ids) == "get{}"
