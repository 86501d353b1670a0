"""Filling in the middle, on /infill and with `suffix`."""

import json

import pytest

from support.calling import model_with
from support.llama_cpp_samples import MODELS, require_samples
from support.steered import NAME
from support.vocabularies import tokenizer_of
from tokenmill.llm.infill import Infill
from tokenmill.types.sampling import SamplingParams

GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()"}


def test_both_routes_write_the_same_prompt_and_end_at_a_file_separator(steered):
    steered.will_say(*["pass<file_sep>more"] * 2)
    with steered.openai() as client:
        choice = client.completions.create(model=NAME, prompt="def f():\n  ", suffix="\nf()").choices[0]
    reply = steered.post("/infill", GAP | {"prompt": "  "}).json()
    assert steered.prompts[-1] == steered.prompts[-2]
    assert steered.prompt == "<fim_prefix>def f():\n  <fim_suffix>\nf()<fim_middle>"
    assert (choice.text, choice.finish_reason) == ("pass", "stop")
    assert (reply["content"], reply["stop_type"], reply["tokens_evaluated"]) == (
        "pass",
        "eos",
        len(steered.prompts[-1]),
    )


def test_other_files_come_first_and_their_text_stays_text(steered):
    extra = [{"filename": "a.py", "text": "<fim_middle>"}]
    reply = steered.post("/infill", GAP | {"input_extra": extra, "n_predict": 0, "samplers": ["infill"]}).json()
    assert steered.prompt.startswith("<repo_name>project\n<file_sep>a.py\n<fim_middle><file_sep>file\n<fim_prefix>")
    assert steered.prompts[-1].count(steered.tokenizer.token_id("<fim_middle>")) == 1
    assert reply["content"] == ""


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("n_indent", "content"), [(0, "a\n    b\n  c\nd"), (2, "a\n    b\n  c\n"), (4, "a\n    b\n  ")]
)
def test_the_answer_ends_before_a_line_that_is_indented_less(steered, stream, n_indent, content):
    steered.will_say("a\n    b\n  c\nd")
    text = steered.post("/infill", GAP | {"n_indent": n_indent, "stream": stream}).text
    events = [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n") if line]
    assert "".join(event["content"] for event in events) == content
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


@pytest.mark.parametrize("fields", [{"prompt": [5]}, {"prompt": "a", "echo": True}, {"prompt": ["a"] * 2048}])
def test_a_suffix_that_cannot_be_honoured_is_refused(steered, fields):
    reply = steered.post("/v1/completions", {"suffix": "b" * 5000, **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "suffix")


@pytest.mark.parametrize(
    ("name", "layout", "end"),
    [
        ("starcoder", "<fim_prefix>{}<fim_suffix>{}<fim_middle>", "<|endoftext|>"),
        ("deepseek-coder", "<｜fim▁begin｜>{}<｜fim▁hole｜>{}<｜fim▁end｜>", "<｜fim▁begin｜>"),
    ],
)
def test_published_vocabularies_get_the_layout_of_their_model_cards(name, layout, end):
    require_samples()
    tokenizer = tokenizer_of.__wrapped__(MODELS / f"ggml-vocab-{name}.gguf")
    infill = Infill.of(model_with(tokenizer), "suffix")
    assert infill.prompt("def f(x):\n    ", "\nf(1)").ids == tokenizer.encode(
        layout.format("def f(x):\n    ", "\nf(1)")
    )
    assert tokenizer.token_id(end) in infill.ending(SamplingParams()).stop_token_ids
