import asyncio
from random import Random
from statistics import fmean

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support.load_tests import load_test, warnings
from support.models import SMOL
from support.scripted_server import scripted_server
from tokenmill.bench.workload.lengths import Lengths
from tokenmill.bench.workload.synthetic import SyntheticPrompts, measure_words
from tokenmill.errors import SettingsError


def shared(rows):
    return next(index for index, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1)


def splits_some_words(text):
    return sum(2 if word in ("king", "ship", "time") else 1 for word in text.split())


@pytest.mark.parametrize(
    ("protocol", "script", "source"),
    [
        ("chat", {}, "synthetic text"),
        ("chat", {"count_tokens": splits_some_words}, "synthetic text"),
        ("chat", {"count_tokens": len}, "synthetic text"),
        ("completions", {}, "synthetic token ids"),
        ("completions", {"takes_ids": False}, "synthetic text"),
    ],
)
def test_the_server_counts_exactly_the_asked_length(protocol, script, source):
    with scripted_server(**script) as server:
        results = load_test(server.url, protocol=protocol, input_tokens="uniform:60:300", requests=8)
    (level,) = results.levels
    asked = [record.asked_input_tokens for record in level.raw_requests]
    assert [served.prompt_tokens for served in server.load] == asked
    assert len(set(asked)) > 1
    assert results.workload.prompts == source
    assert "input_lengths" not in warnings(level)


@pytest.mark.parametrize("model", [SMOL, "openai-community/gpt2"])
def test_lengths_and_shared_prefix_are_exact_with_real_tokenizers(model):
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))

    def encode(text):
        return tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n").ids

    async def count(text):
        return len(encode(text))

    ruler = asyncio.run(measure_words(count))
    prompts = SyntheticPrompts(ruler, Lengths("uniform", 200, 900), Lengths("exact", 1), prefix_tokens=150, seed=1)
    made = [prompts.next() for _ in range(20)]
    encoded = [encode(prompt.content) for prompt in made]
    assert [len(ids) for ids in encoded] == [prompt.input_tokens for prompt in made]
    # The template's closing tokens are shared too, but lie after the fresh words.
    assert shared(encoded) + shared([ids[::-1] for ids in encoded]) == 150


def test_distributions():
    random = Random(1)
    assert {Lengths.parse("3-5", "--x").draw(random) for _ in range(100)} == {3, 4, 5}
    assert fmean(Lengths.parse("normal:100:10", "--x").draw(random) for _ in range(2000)) == pytest.approx(100, abs=1)
    assert min(Lengths.parse("normal:2:50", "--x").draw(random) for _ in range(100)) == 1


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "uniform:9:3", "zipf:1:2", "999999999"])
def test_a_wrong_length_is_refused(text):
    with pytest.raises(SettingsError, match="--input-tokens"):
        Lengths.parse(text, "--input-tokens")
