"""Tool calls under the models' own chat templates, from llama.cpp's source tree."""

import json
import re

import pytest

from support.calling import CLOCK, WEATHER, is_allowed, model_with, outputs_of, small_tokenizer
from support.llama_cpp_samples import TEMPLATES, require_samples
from tokenmill.llm.conversation import Conversation
from tokenmill.text.structure.call_formats import call_format_of
from tokenmill.text.structure.reader import AnswerReader, calls_in
from tokenmill.text.structure.tools import parse_tools

CALLS = [("get_weather", {"city": 'Brno "ž"'}), ("get", {})]
FUNCTIONS = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in CALLS]
HISTORY = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [{"id": f"call_{i}", "function": each} for i, each in enumerate(FUNCTIONS)]},
    *({"role": "tool", "tool_call_id": f"call_{i}", "content": text} for i, text in enumerate(["Wet", "Noon"])),
]
CONTROL = re.compile(r"<\|\w+\|>|\[/?[A-Z_]{4,}\]")
TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<|end_of_text|>"]
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in TEMPLATES}
NEED_OWN_VARIABLES = {"CohereForAI-c4ai-command-r-plus-tool_use", "fireworks-ai-llama-3-firefunction-v2"}
# Reka's writes no newline between two calls, and the grammar makes the model write one.
IN_JSON_FORMATS = {
    name for name, source in SOURCES.items() if call_format_of(source).name in ("hermes", "llama3", "mistral")
} - {"Reka-Edge"}


def setup_module():
    require_samples()


def encode(source, messages):
    for end in TURN_ENDS:
        source = source.replace(end, "</s>")
    tokenizer = small_tokenizer(source, sorted(set(CONTROL.findall(source))), end="</s>")
    return Conversation(messages, parse_tools([WEATHER, CLOCK])).encode(model_with(tokenizer))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "hermes"),
        ("Qwen-Qwen3-0.6B", "hermes"),
        ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "hermes"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3"),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama3"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral"),
        ("Qwen3-Coder", "qwen-xml"),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "qwen-xml"),
        ("ibm-granite-granite-4.0", "hermes"),
        ("ByteDance-Seed-OSS", "generic"),
        ("upstage-Solar-Open-100B", "generic"),
        ("MiniMax-M3", "generic"),
    ],
)
def test_the_format_is_recognised(name, family):
    assert call_format_of(SOURCES[name]).name == family


@pytest.mark.parametrize("name", sorted(SOURCES.keys() - NEED_OWN_VARIABLES))
def test_the_prompt_shows_the_tools_the_calls_and_their_results(name):
    prompt, answer_format = encode(SOURCES[name], HISTORY)
    text = answer_format.tokenizer.decode(prompt.ids)
    assert "The weather in a city" in text
    assert text.index("Rain?") < text.index("Brno") < text.index("Wet") < text.index("Noon")


@pytest.mark.parametrize("name", sorted(IN_JSON_FORMATS))
def test_calls_as_the_template_writes_them_are_allowed_and_read_back(name):
    prompt, answer_format = encode(SOURCES[name], HISTORY)
    tokenizer, call_format = answer_format.tokenizer, answer_format.call_format
    text = tokenizer.decode(prompt.ids, keep_special=True)
    start = text.rindex(call_format.openings[0], 0, text.index("Brno"))
    turn = text[start : text.index("</s>", start)] + "</s>"
    ids = tokenizer.encode(
        ("Hm.</think>" if answer_format.reasoning and answer_format.reasoning.state == "open" else "") + turn
    )
    assert is_allowed(answer_format, ids), turn
    reader = AnswerReader(answer_format)
    calls = calls_in(part for output in outputs_of(tokenizer, ids) for part in reader.read(output))
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS[
        : 1 if call_format.name == "llama3" else 2
    ]
    assert reader.finish_reason == "tool_calls"
