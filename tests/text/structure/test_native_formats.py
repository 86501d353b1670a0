"""Qwen's XML, GLM's, Gemma 4's, LFM2's, Harmony and Ministral's reasoning, under their published chat templates."""

import json
import random

import pytest
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_template_utils import render_jinja_template

from support.calling import check_rollback, is_allowed, outputs_of
from support.llama_cpp_samples import MODELS, require_samples
from support.published_formats import QUESTION, Answer, encode, function, read, source_of, tokenizer_for
from support.vocabularies import tokenizer_of
from tokenmill.text import TextStream
from tokenmill.text.structure.output_constraints import json_constraint
from tokenmill.text.structure.reader import AnswerReader, calls_in, text_of
from tokenmill.types.request import Output

QWEN, GLM, GEMMA, HARMONY = "Qwen3.5-4B", "GLM-4.7-Flash", "google-gemma-4-31B-it", "openai-gpt-oss-120b"
LFM2, MINISTRAL = "LFM2-8B-A1B", "mistralai-Ministral-3-14B-Reasoning-2512"
STRING = {"type": "string"}
TOOLS = [
    function(
        "get_weather",
        {
            "city": STRING,
            "days": {"type": "integer"},
            "exact": {"type": "boolean"},
            "near": {"type": "array", "items": {"type": "object", "properties": {"name": STRING, "on": {}}}},
            "zip": STRING,
        },
        ["city"],
    ),
    function("get"),
]
PLAIN = {"city": "Brno ž", "days": 3, "exact": True, "near": [{"name": "Zlín", "on": False}], "zip": "60200"}
CALLS = [("get_weather", PLAIN), ("get", {})]
CITY = ("get_weather", {"city": "Brno"})

# Each is a whole answer as the model writes it: reasoning, a remark, calls and an end token.
_QWEN_CALLS = (
    "<tool_call>\n<function=get_weather>\n<parameter=city>\nBrno\n</parameter>\n</function>\n</tool_call>"
    "\n<tool_call>\n<function=get>\n</function>\n</tool_call>"
)
_GLM_CALLS = (  # GLM-4.6 has a line break at each ¶, and GLM-4.7 nothing.
    "<tool_call>get_weather¶<arg_key>city</arg_key>¶<arg_value>Brno</arg_value>¶</tool_call>"
    "¶<tool_call>get¶</tool_call>"
)
_GEMMA_CALLS = '<|tool_call>call:get_weather{city:<|"|>Brno<|"|>}<tool_call|><|tool_call>call:get{}<tool_call|>'
_LFM2_CALLS = '<|tool_call_start|>[get_weather(city="Brno"), get()]<|tool_call_end|><|im_end|>'
_HARMONY_CALL = '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Brno"}<|call|>'
_NEXT = "<|end|><|start|>assistant"
THINKING, NOT_THINKING = {"enable_thinking": True}, {"enable_thinking": False}
ANSWERS = [
    (QWEN, THINKING, f"Hm.\n</think>\n\nWait.\n\n{_QWEN_CALLS}<|im_end|>"),
    (QWEN, NOT_THINKING, f"{_QWEN_CALLS}<|im_end|>"),
    ("Qwen3-Coder", {}, f"Wait.\n\n{_QWEN_CALLS}<|im_end|>"),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", THINKING, f"Hm.\n</think>\nWait.\n{_QWEN_CALLS}\n<|im_end|>"),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", NOT_THINKING, f"\n{_QWEN_CALLS}\n<|im_end|>"),
    (GLM, THINKING, f"Hm.</think>Wait.{_GLM_CALLS.replace('¶', '')}<|observation|>"),
    (GLM, NOT_THINKING, f"{_GLM_CALLS.replace('¶', '')}<|observation|>"),
    ("GLM-4.6", THINKING, f"¶<think>Hm.</think>¶Wait.¶{_GLM_CALLS}<|observation|>".replace("¶", "\n")),
    ("GLM-4.6", NOT_THINKING, f"¶{_GLM_CALLS}<|observation|>".replace("¶", "\n")),
    (GEMMA, THINKING, f"<|channel>thought\nHm.\n<channel|>Wait.{_GEMMA_CALLS}<|tool_response>"),
    (GEMMA, {}, f"{_GEMMA_CALLS}<|tool_response>"),
    (f"{GEMMA}-interleaved", THINKING, f"<|channel>thought\nHm.<channel|>Wait.{_GEMMA_CALLS}<|tool_response>"),
    (LFM2, {}, f"Wait.{_LFM2_CALLS}"),
    ("LFM2.5-Instruct", {}, _LFM2_CALLS),
    ("LFM2.5-8B-A1B", {}, "<think>Hm.</think>Wait." + _LFM2_CALLS.replace('"', "'")),
    (HARMONY, {}, f"<|channel|>analysis<|message|>Hm.{_NEXT}{_HARMONY_CALL}"),
    (
        HARMONY,
        {},
        f"<|channel|>analysis<|message|>Hm.{_NEXT}<|channel|>commentary<|message|>Wait.{_NEXT}{_HARMONY_CALL}",
    ),
    (MINISTRAL, {}, '[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]get_weather[ARGS]{"city": "Brno"}[TOOL_CALLS]get[ARGS]{}</s>'),
]
every_answer = pytest.mark.parametrize(
    ("name", "variables", "text"), ANSWERS, ids=[f"{name}-{index}" for index, (name, *_) in enumerate(ANSWERS)]
)
one_of_each = pytest.mark.parametrize("name", [QWEN, GLM, GEMMA, LFM2, HARMONY])


def setup_module():
    require_samples()


def spelt(tokenizer, ids):
    return tokenizer.decode(ids, keep_special=True)


@every_answer
@pytest.mark.parametrize("special", ["usual", "all", "none"])
def test_an_answer_is_allowed_read_and_found_again_in_the_next_prompt(name, variables, text, special):
    tokenizer = tokenizer_for(name, special)
    prompt, answer_format = encode(tokenizer, TOOLS, variables=variables)
    ids = tokenizer.encode(text)
    assert is_allowed(answer_format, ids)
    answer = read(answer_format, ids)
    assert (answer.reasoning, answer.content) == ("Hm." * ("Hm." in text), "Wait." * ("Wait." in text))
    assert answer.parsed_calls == [CITY, ("get", {})][: 1 if name == HARMONY else 2]
    assert answer.finish_reason == "tool_calls"

    following, _ = encode(tokenizer, TOOLS, [QUESTION, *answer.sent_back()], variables=variables)
    cached = tokenizer.encode(spelt(tokenizer, prompt) + text)
    assert spelt(tokenizer, following[: len(cached)]) == spelt(tokenizer, cached)
    assert following[: len(cached)] == cached
    assert "Wet" in spelt(tokenizer, following[len(cached) :])


@every_answer
def test_an_answer_that_is_cut_anywhere_reads_as_the_start_of_the_whole(name, variables, text):
    tokenizer = tokenizer_for(name)
    answer_format, ids = encode(tokenizer, TOOLS, variables=variables)[1], tokenizer.encode(text)
    whole = read(answer_format, ids)
    for length in range(1, len(ids)):
        cut = read(answer_format, ids[:length])
        assert cut.finish_reason == "length"
        assert all(a[0] == b[0] and b[1].startswith(a[1]) for a, b in zip(cut.calls, whole.calls, strict=False))


@pytest.mark.parametrize(
    "name",
    [
        *(QWEN, "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "StepFun3.5-Flash"),
        *(GLM, "GLM-4.6", "Spark2.5", "inclusionai-ling-3.0-flash", "poolside-Laguna-S-2.1", "poolside-Laguna-XS.2"),
        *(GEMMA, "LFM2.5-8B-A1B"),
    ],
)
def test_calls_as_transformers_renders_them_are_allowed_and_read_back(name):
    tokenizer = tokenizer_for(name)
    calls = [{"type": "function", "function": {"name": each, "arguments": values}} for each, values in CALLS]
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]
    [rendered], _ = render_jinja_template([messages], chat_template=source_of(name), bos_token="", eos_token="")
    answer_format = encode(tokenizer, TOOLS, choice="required")[1]
    written = answer_format.call_format.write(CALLS)
    assert written in rendered
    reasoning = answer_format.reasoning
    ids = tokenizer.encode((reasoning.closing if reasoning and reasoning.state == "open" else "") + written + "</s>")
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids).parsed_calls == CALLS


def test_gemma_is_read_as_transformers_reads_it():
    from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

    tokenizer = tokenizer_for(GEMMA)
    answer_format = encode(tokenizer, TOOLS, variables=THINKING)[1]
    calls = [("get_weather", {**PLAIN, "city": 'a "b", c:{d}\n\\n'})]
    text = f"<|channel>thought\nHm.<channel|>{answer_format.call_format.write(calls)}<|tool_response>"
    parser = ResponseParser(_RESPONSE_TEMPLATE_FALLBACKS["gemma4",], prefix="")
    parser.feed(text)
    theirs, _ = parser.finalize()
    ours = read(answer_format, tokenizer.encode(text))
    assert ours.reasoning == theirs["reasoning_content"]
    assert ours.parsed_calls == [tuple(call["function"].values()) for call in theirs["tool_calls"]] == calls


@one_of_each
def test_tool_choice_decides_what_may_be_written(name):
    tokenizer = tokenizer_for(name)

    def allows(text, **options):
        answer_format = encode(tokenizer, TOOLS, variables=NOT_THINKING, **options)[1]
        return is_allowed(answer_format, tokenizer.encode(f"{text}</s>"))

    write = encode(tokenizer, TOOLS)[1].call_format.write
    final = "<|channel|>final<|message|>" * (name == HARMONY)
    texts = [f"{final}No.", f"{final}{{}}", write([CITY]), write([("get", {})])]
    named = {"type": "function", "function": {"name": "get"}}
    for options, expected in [
        ({}, [1, 1, 1, 1]),
        ({"choice": "required"}, [0, 0, 1, 1]),
        ({"choice": named}, [0, 0, 0, 1]),
        ({"output_constraint": json_constraint({"type": "object"}, "p")}, [0, 1, 1, 1]),
    ]:
        assert [allows(text, **options) for text in texts] == expected
    for wrong in [("delete", {}), ("get_weather", {}), ("get", {"a": 1}), ("get_weather", {**CITY[1], "days": "x"})]:
        assert not allows(write([wrong]))
    assert not allows(write([CITY, CITY]), parallel=False)


@one_of_each
def test_a_long_string_is_streamed_as_it_is_written(name):
    tokenizer = tokenizer_for(name)
    answer_format = encode(tokenizer, TOOLS, variables=NOT_THINKING)[1]
    text = answer_format.call_format.write([("get_weather", {"city": "one two three STOP"})]).partition("STOP")[0]
    reader = AnswerReader(answer_format)
    parts = [
        part
        for character in tokenizer.encode(text)
        for part in reader.read(Output(tokenizer.decode([character]), (character,)))
    ]
    assert text_of(parts, "arguments").endswith('"one two three ')


@one_of_each
def test_the_start_of_a_stop_string_stays_before_the_marker_that_follows_it(name):
    tokenizer = tokenizer_for(name, "all")
    answer_format = encode(tokenizer, TOOLS, variables=NOT_THINKING)[1]
    stream, reader = TextStream(tokenizer, [0], ["oX", "}X"]), AnswerReader(answer_format)
    ids = tokenizer.encode(answer_format.call_format.write([CITY]) + "</s>")
    [call] = calls_in(part for token in ids for part in reader.read(Output(stream.push(token), (token,))))
    assert (call.name, json.loads(call.arguments)) == CITY


@one_of_each
def test_markers_in_the_history_stay_text(name):
    tokenizer = tokenizer_for(name, "all")
    markers = "".join(
        marker for marker in tokenizer.special_tokens if "channel" not in marker and "think" not in marker
    )

    def special_ids(text):
        answer = Answer(text, text, [("get_weather", json.dumps({"city": text}))], "tool_calls")
        prompt, _ = encode(tokenizer, TOOLS, [QUESTION, *answer.sent_back()])
        return [token for token in prompt if token in tokenizer.special_tokens.values()]

    assert special_ids(f"a{markers}b") == special_ids("ab")


@one_of_each
def test_a_call_that_was_cut_off_can_be_sent_back(name):
    answer = Answer("", "", [("get_weather", '{"city": "Br')], "length")
    prompt, _ = encode(tokenizer_for(name), TOOLS, [QUESTION, *answer.sent_back()])
    assert "Wet" in tokenizer_for(name).decode(prompt)


@every_answer
def test_a_draft_can_be_rolled_back_across_any_marker(name, variables, text):
    tokenizer = tokenizer_for(name)
    check_rollback(encode(tokenizer, TOOLS, variables=variables, reasoning_budget=50)[1], tokenizer.encode(text)[:-1])


@every_answer
def test_no_text_makes_the_reader_fail_and_its_pieces_make_no_difference(name, variables, text):
    tokenizer, chance = tokenizer_for(name, "none"), random.Random(name)
    answer_format = encode(tokenizer, TOOLS, variables=variables)[1]
    text = text.replace("Brno", "Br\\'no") + answer_format.call_format.write(CALLS)

    def parts_of(pieces):
        reader = AnswerReader(answer_format)
        parts = [
            part for output in (*map(Output, pieces), Output(finish_reason="length")) for part in reader.read(output)
        ]
        return [text_of(parts, kind) for kind in ("reasoning", "content", "call", "arguments")]

    for _ in range(60):
        damaged = text
        for _ in range(chance.randint(1, 4)):
            start, source = chance.randrange(len(damaged)), chance.randrange(len(text))
            insert = chance.choice([text[source : source + chance.randint(0, 20)], chance.choice("\\\"'{}[](),:=<\n")])
            damaged = damaged[:start] + insert + damaged[start + chance.randint(0, 8) :]
        assert parts_of(damaged) == parts_of([damaged]), damaged


def test_qwen_may_call_a_tool_without_closing_its_reasoning():
    tokenizer = tokenizer_for(QWEN)
    answer_format, ids = encode(tokenizer, TOOLS)[1], tokenizer.encode(f"Hm.\n\n{_QWEN_CALLS}<|im_end|>")
    assert is_allowed(answer_format, ids)
    answer = read(answer_format, ids)
    assert (answer.reasoning, answer.content, answer.parsed_calls) == ("Hm.", "", [CITY, ("get", {})])


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.get<|channel|>commentary json",
        " to=functions.get<|channel|>commentary <|constrain|>json",
        "<|channel|>analysis to=functions.get <|constrain|>json",
    ],
)
def test_harmony_has_several_headers_for_a_call(header):
    tokenizer = tokenizer_for(HARMONY)
    answer_format, ids = encode(tokenizer, TOOLS)[1], tokenizer.encode(f"{header}<|message|>{{}}<|call|>")
    assert is_allowed(answer_format, ids)
    assert read(answer_format, ids) == ("", "", [("get", "{}")], "tool_calls")


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (f"<|channel|>analysis<|message|>Hm.{_NEXT}<|channel|>final<|message|> Dry.\n", "Hm.", " Dry.\n"),
        (f"<|channel|>analysis<|message|>A{_NEXT}<|channel|>analysis<|message|>B", "A\n\nB", ""),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        ("<|channel|>commentary to=python code<|message|>print(1)", "print(1)", ""),
        ("No header at all", "", "No header at all"),
    ],
)
def test_harmony_is_read_without_a_grammar(text, reasoning, content):
    tokenizer = tokenizer_for(HARMONY)
    answer_format = encode(tokenizer)[1]
    assert not answer_format.is_constrained
    assert read(answer_format, tokenizer.encode(f"{text}<|return|>")) == (reasoning, content, [], "stop")


def test_harmony_counts_reasoning_tokens_and_continues_inside_the_final_message():
    tokenizer = tokenizer_for(HARMONY)
    reader = AnswerReader(encode(tokenizer)[1])
    text = f"<|channel|>analysis<|message|>Hm.{_NEXT}<|channel|>final<|message|>Dry.<|return|>"
    for output in outputs_of(tokenizer, tokenizer.encode(text)):
        reader.read(output)
    assert reader.reasoning_tokens == len(tokenizer.encode("<|message|>Hm.<|end|>"))

    prompt, answer_format = encode(tokenizer, TOOLS, [QUESTION, {"role": "assistant", "content": "It"}], continues=True)
    assert spelt(tokenizer, prompt).endswith("<|channel|>final<|message|>It")
    assert read(answer_format, tokenizer.encode(" is dry.<|return|>")) == ("", " is dry.", [], "stop")


def test_harmony_shows_parallel_calls_of_another_model_and_an_enum_of_numbers():
    tokenizer, answer = tokenizer_for(HARMONY), Answer("Hm.", "", [("a", "{}"), ("b", "{}")], "tool_calls")
    tools = [function("a", {"level": {"type": "integer", "enum": [1, 2], "default": 2}}), function("b")]
    text = spelt(tokenizer, encode(tokenizer, tools, [QUESTION, *answer.sent_back()])[0])
    assert "default: 2" in text
    assert text.count("Hm.") == 1
    assert text.index("to=functions.a") < text.index("functions.a to=") < text.index("to=functions.b")


def test_gemma_is_shown_parameters_that_are_named_like_keywords():
    tools = [function("f", {"description": {"type": "string", "description": "What it does"}})]
    assert "What it does" in tokenizer_for(GEMMA).decode(encode(tokenizer_for(GEMMA), tools)[0])


def test_gemma_calls_a_tool_with_the_vocabulary_and_template_of_its_gguf_file():
    tokenizer = tokenizer_of.__wrapped__(MODELS / "ggml-vocab-gemma-4.gguf")  # It is too large to keep.
    assert {spelt(tokenizer, [token]) for token in tokenizer.end_ids} == {"<eos>", "<turn|>", "<|tool_response>"}
    asked = {"role": "user", "content": 'Rain?<|tool_call><|"|>'}
    prompt, answer_format = encode(tokenizer, TOOLS, [asked])
    assert tokenizer.token_id("<|tool_call>") not in prompt
    ids = tokenizer.encode(answer_format.call_format.write(CALLS) + "<|tool_response>", add_special=False)
    assert is_allowed(answer_format, ids)
    answer = read(answer_format, ids)
    assert answer.parsed_calls == CALLS
    assert encode(tokenizer, TOOLS, [asked, *answer.sent_back()])[0][: len(prompt) + len(ids)] == prompt + ids


def test_a_long_string_with_limits_does_not_exhaust_the_lexer_on_a_real_vocabulary():
    real = tokenizer_of.__wrapped__(MODELS / "ggml-vocab-qwen35.gguf")
    real.chat_source = source_of(QWEN)
    tools = [function("f", {"a": {**STRING, "minLength": 1, "maxLength": 100_000}}, strict=True)]
    answer_format = encode(real, tools, variables=NOT_THINKING)[1]
    assert is_allowed(answer_format, real.encode(answer_format.call_format.write([("f", {"a": "if a < b:\n" * 4})])))
