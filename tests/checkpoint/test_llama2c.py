import struct

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from support.damage import damaged_copies, read_every_tensor
from support.vocabularies import TEXTS, sentencepiece_model, write_files
from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.text import load_tokenizer

PIECES = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model("bpe"))
WIDTH, INNER, LAYERS, HEADS, KV_HEADS, VOCABULARY, CONTEXT = 8, 12, 2, 2, 1, len(PIECES), 16
SHAPES = {
    "token_embd": (VOCABULARY, WIDTH),
    "output": (VOCABULARY, WIDTH),
    "output_norm": (WIDTH,),
    "cos": (CONTEXT, 2),
    "sin": (CONTEXT, 2),
    "attn_norm": (LAYERS, WIDTH),
    "ffn_norm": (LAYERS, WIDTH),
    "attn_q": (LAYERS, WIDTH, WIDTH),
    "attn_k": (LAYERS, 4, WIDTH),
    "attn_v": (LAYERS, 4, WIDTH),
    "attn_output": (LAYERS, WIDTH, WIDTH),
    "ffn_gate": (LAYERS, INNER, WIDTH),
    "ffn_down": (LAYERS, WIDTH, INNER),
    "ffn_up": (LAYERS, INNER, WIDTH),
}
WEIGHTS = {name: np.random.default_rng(seed).random(SHAPES[name], np.float32) for seed, name in enumerate(SHAPES)}


def exported(version, tied=True):
    """The layouts of llama2.c's export.py."""
    vocabulary = VOCABULARY if tied or version else -VOCABULARY
    header = struct.pack("<7i", WIDTH, INNER, LAYERS, HEADS, KV_HEADS, vocabulary, CONTEXT)
    order = (
        "token_embd attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_gate ffn_down ffn_up output_norm cos sin"
    )
    if version:
        header = (struct.pack("<Ii", 0x616B3432, version) + header + bytes([tied])).ljust(256, b"\0")
        order = "attn_norm ffn_norm output_norm token_embd attn_q attn_k attn_v attn_output ffn_gate ffn_down ffn_up"
    return header + b"".join(WEIGHTS[name].tobytes() for name in order.split() + ([] if tied else ["output"]))


def tokenizer_bin():
    spellings = [PIECES.id_to_piece(token_id).replace("▁", " ").encode() for token_id in range(VOCABULARY)]
    spellings[1:3] = [b"\n<s>\n", b"\n</s>\n"]
    records = (struct.pack("<fI", PIECES.get_score(index), len(text)) + text for index, text in enumerate(spellings))
    return struct.pack("<I", max(map(len, spellings))) + b"".join(records)


FILES = {"stories.bin": exported(0), "tokenizer.bin": tokenizer_bin()}


def opened(folder, changes=()):
    return open_checkpoint(str(write_files(folder, FILES | dict(changes)) / "stories.bin"))


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("tied", [True, False])
def test_tensors_have_the_names_of_gguf(tmp_path, version, tied):
    checkpoint = opened(tmp_path, {"stories.bin": exported(version, tied)})
    assert (checkpoint.name, checkpoint.convention, checkpoint.architecture) == ("stories", "gguf", "llama")
    assert (checkpoint.config["llama.attention.head_count_kv"], checkpoint.config["llama.block_count"]) == (1, 2)
    assert len(checkpoint.tensors) == 9 * LAYERS + (2 if tied else 3)
    for name, tensor in checkpoint.tensors.items():
        *layer, kind, _ = name.split(".")
        expected = WEIGHTS[kind][int(layer[1])] if layer else WEIGHTS[kind]
        assert tensor.shape == expected.shape
        assert tensor.read_rows(0, expected.size // expected.shape[-1]).tobytes() == expected.tobytes()


def test_the_tokenizer_gives_the_ids_of_sentencepiece(tmp_path):
    tokenizer = load_tokenizer(opened(tmp_path))
    assert [tokenizer.encode(text) for text in TEXTS] == PIECES.encode(TEXTS, add_bos=True)
    assert tokenizer.end_ids == {1, 2}


def test_an_inferflow_specification_chooses_the_tokenizer(tmp_path):
    fields = {"model_files": ["stories.bin"], "model_file_format": "llama2.c", "tokenizer_file": "words.bin"}
    write_files(tmp_path, {"stories.bin": exported(0), "words.bin": tokenizer_bin(), "model_spec_15m.json": fields})
    assert load_tokenizer(open_checkpoint(str(tmp_path / "model_spec_15m.json"))).vocab_size == VOCABULARY
    with pytest.raises(ModelError, match=r"tokenizer\.bin is missing"):
        open_checkpoint(str(tmp_path / "stories.bin"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stories.bin": exported(0)[:-4]}, "but it has"),
        ({"stories.bin": exported(2)}, "version 2"),
        ({"tokenizer.bin": tokenizer_bin()[:-1]}, f"the model's {VOCABULARY} tokens"),
        ({"tokenizer.bin": tokenizer_bin() + bytes(8)}, f"the model's {VOCABULARY} tokens"),
    ],
)
def test_bad_files(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        opened(tmp_path, changes)


@given(model=damaged_copies(exported(0), 28) | damaged_copies(exported(1), 40), data=st.data())
def test_damage_gives_a_model_error_or_a_usable_model(tmp_path_factory, model, data):
    changes = data.draw(st.sampled_from([{"stories.bin": model}, {}]))
    changes = changes or {"tokenizer.bin": data.draw(damaged_copies(FILES["tokenizer.bin"]))}
    try:
        checkpoint = opened(tmp_path_factory.getbasetemp() / "fuzzed-llama2c", changes)
        tokenizer = load_tokenizer(checkpoint)
    except ModelError:
        return
    read_every_tensor(checkpoint)
    assert tokenizer.encode("the")[0] == 1
