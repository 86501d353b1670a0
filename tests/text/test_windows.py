"""A long text, encoded in windows, has the ids that the library gives for it in one call."""

import random
from functools import cache

import pytest

from support.encoders import FLAN, MINILM
from support.models import GPT2, SMOL
from tokenmill.checkpoint import open_checkpoint
from tokenmill.text import load_tokenizer, windows
from tokenmill.text.vocabulary import algorithms
from tokenmill.text.vocabulary.splitters import splitter_named

PARTS = [
    *("The quick brown fox. ", "naïve café ", "ﬁ½", "中文，汉字", "😀", "👩‍👩‍👧", "\r\n", "\n\n", "\t", " ", "é"),
    *("1", "1234567", "3.14,", "a", "ab", "=", "it's ", "<|endoftext|>", "</s>", "[SEP]", "\x00"),
]


@cache
def backend_of(name):
    if name == "three digits":  # Llama 3 groups digits from the start of their run.
        backend = load_tokenizer(open_checkpoint(GPT2, weights=False))._backend
        backend.pre_tokenizer = splitter_named("llama3").pre_tokenizer()
        return backend
    if name == "sentencepiece":  # Llama 2 reads a whole text as one word, and puts a space before it.
        tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "aa", "aaaa", "▁a", "ab", "▁▁", *"ab▁"]
        scores = [-float(index) for index in range(len(tokens))]
        return algorithms.scored_bpe(tokens, scores, [2, *[6] * 256, *[1] * 8], algorithms.SpaceRules())
    return load_tokenizer(open_checkpoint(name, weights=False))._backend


@pytest.mark.parametrize("name", [SMOL, GPT2, MINILM, FLAN, "three digits", "sentencepiece"])
@pytest.mark.parametrize("longest_run", [1, 300, 9000])
def test_windows_give_the_same_ids(monkeypatch, name, longest_run):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 5000)
    chance, backend = random.Random(longest_run), backend_of(name)
    texts = ["", "short", *("short " * 500 for _ in range(3))]
    for length in (5001, 20_000, 60_000):
        text = ""
        while len(text) < length:
            part = chance.choice(PARTS)
            text += part * (1 + chance.randrange(longest_run) // len(part))
        texts.insert(chance.randrange(len(texts)), text[:length])
    expected = [backend.encode(text, add_special_tokens=False).ids for text in texts]
    assert list(windows.encode_all(backend, texts)) == expected
