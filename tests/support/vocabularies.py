"""Tokenizers for tests, and texts that tell a wrong one from a right one."""

import io
import json
from functools import cache

import sentencepiece
from hypothesis import strategies as st

from tokenmill.checkpoint import open_checkpoint
from tokenmill.text import load_tokenizer

TEXTS = [
    "",
    " ",
    "Hello, world! It's 2024; we'd pay $1,234.56.",
    "  two leading spaces,   three inside and one after ",
    "line\n\n\tindented\r\nend\n",
    "Žluťoučký kůň, naïve café, 你好世界, Привет 🙂👨‍👩‍👧",
    "def f(x):\n        return x ** 2  # <b>[ok]</b>",
]
# SmolLM2 has no tokens for the bytes of some control characters and of the highest planes, and drops them.
_CHARACTERS = st.characters(codec="utf-8", min_codepoint=0x20, max_codepoint=0x2FFFF, exclude_characters="▁")
awkward_text = st.lists(
    st.sampled_from([" ", "  ", "\n", "the", "The", "ing", "'s", "12", ".", "ž", "🙂"])
    | st.text(_CHARACTERS, max_size=3),
    max_size=12,
).map("".join)

_CORPUS = ["the red green blue thing is in the ring", "The user is 12, it's the end.", "hello there world"] * 5


@cache
def tokenizer_of(source):
    return load_tokenizer(open_checkpoint(str(source), weights=False))


def write_files(folder, files, model_type="llama"):
    """A model's folder without weights. Each of `files` is bytes, text, or data to write as JSON."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {"config.json": {"model_type": model_type}, **files}.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@cache
def sentencepiece_model(algorithm, vocab_size=340, **options):
    """A small model that the sentencepiece library trained: `bpe` with Llama's settings, or `unigram` with T5's."""
    llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*_CORPUS, "<s/>"]),
        model_writer=model,
        model_type=algorithm,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **(llama if algorithm == "bpe" else {}),
        **options,
    )
    return model.getvalue()
