import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from hypothesis import given
from transformers import AutoTokenizer

from support.damage import damaged_copies
from support.models import GPT2, SMOL
from support.vocabularies import TEXTS, awkward_text, sentencepiece_model, tokenizer_of, write_files
from tokenmill.checkpoint import Checkpoint, open_checkpoint
from tokenmill.errors import InvalidRequestError, ModelError
from tokenmill.text import load_tokenizer

# The repository, and the files of its vocabulary in the older format.
REAL = {
    "gpt2": (GPT2, ["vocab.json", "merges.txt"]),
    "roberta": ("FacebookAI/roberta-base", ["vocab.json", "merges.txt"]),
    "bert": ("google-bert/bert-base-uncased", ["vocab.txt"]),
    "t5": ("google/flan-t5-small", ["spiece.model"]),
}


@pytest.mark.parametrize(("repository", "older_files"), REAL.values(), ids=REAL)
def test_both_kinds_of_files_of_a_real_vocabulary_agree_with_transformers(repository, older_files):
    checkpoint = open_checkpoint(repository, weights=False)
    files = {name: path for name, path in checkpoint.tokenizer_files.items() if name != "tokenizer.json"}
    snapshot = checkpoint.tokenizer_files["tokenizer.json"].parent
    files |= {name: Path(hf_hub_download(repository, name, revision=snapshot.name)) for name in older_files}
    reference = AutoTokenizer.from_pretrained(snapshot)
    for tokenizer in (load_tokenizer(checkpoint), load_tokenizer(replace(checkpoint, tokenizer_files=files))):
        assert (tokenizer.vocab_size, tokenizer.unk_id) == (len(reference), reference.unk_token_id)
        assert tokenizer.eos_id == reference.eos_token_id
        for text in TEXTS:
            ids = reference.encode(text)
            assert tokenizer.encode(text) == ids == tokenizer.encode(text, parse_special=False), text
            assert tokenizer.decode(ids) == reference.backend_tokenizer.decode(ids), text
        special = reference.unk_token + reference.all_special_tokens[0]
        assert tokenizer.encode(special) == reference.encode(special)


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def trained(request, tmp_path_factory):
    model = sentencepiece_model(request.param)
    folder = write_files(tmp_path_factory.mktemp(request.param), {"tokenizer.model": model})
    return tokenizer_of(folder), sentencepiece.SentencePieceProcessor(model_proto=model)


@given(text=awkward_text)
def test_a_sentencepiece_file_gives_the_ids_of_sentencepiece(trained, text):
    tokenizer, reference = trained
    assert tokenizer.encode(text, add_special=False) == reference.encode(text)


def test_pieces_that_stand_for_runs_of_spaces(tmp_path):
    model = sentencepiece_model("bpe", user_defined_symbols="▁▁,▁▁▁,<b>", add_dummy_prefix=False)  # as in Gemma
    tokenizer = tokenizer_of(write_files(tmp_path, {"tokenizer.model": model}))
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(TEXTS, add_bos=True)
    assert [tokenizer.encode(text) for text in TEXTS] == expected
    assert [tokenizer.decode(ids) for ids in expected] == TEXTS


def test_a_vocab_json_renumbers_sentencepiece(tmp_path):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model("bpe"))
    ids = {pieces.id_to_piece(index): len(pieces) - 1 - index for index in range(len(pieces))}
    files = {"sentencepiece.bpe.model": sentencepiece_model("bpe"), "vocab.json": ids}
    english = len(ids) + 18  # the languages follow the vocabulary
    expected = [english, *(ids[piece] for piece in [*pieces.encode(TEXTS[2], out_type=str), "</s>"])]
    assert tokenizer_of(write_files(tmp_path, files, "m2m_100")).encode(TEXTS[2]) == expected


def test_every_end_token_that_any_file_names_counts():
    checkpoint = open_checkpoint(SMOL, weights=False)
    checkpoint = replace(checkpoint, config={"eos_token_id": 5}, generation_config={"eos_token_id": [0, 7.0, -1]})
    tokenizer = load_tokenizer(checkpoint)
    assert (tokenizer.eos_id, tokenizer.end_ids) == (2, {0, 2, 5, 7})
    with pytest.raises(ModelError, match="eos_token_id as '5'"):
        load_tokenizer(replace(checkpoint, config={"eos_token_id": "5"}))


def test_special_tokens_are_parsed_only_on_request_in_any_thread():
    smol = tokenizer_of(SMOL)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda index: smol.encode("<|im_end|>", parse_special=index % 2 == 0), range(200)))
    assert results == [[2], [*smol.encode("<|im_"), *smol.encode("end|>")]] * 100
    assert (smol.token_id("<|im_end|>"), smol.token_id("no such token"), smol.token_id("\ud800")) == (2, None, None)


def test_a_lone_surrogate_is_refused():
    with pytest.raises(InvalidRequestError, match=r"U\+DC00 at character 1"):
        tokenizer_of(SMOL).encode("a\udc00")


def test_a_file_cannot_truncate_a_prompt_or_leave_turn_markers_open_to_messages(tmp_path):
    document = json.loads(open_checkpoint(SMOL, weights=False).tokenizer_files["tokenizer.json"].read_bytes())
    document["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    settings = {
        "added_tokens_decoder": {49152: {"content": "<｜User｜>"}, 49153: {"content": "<think>"}},
        "chat_template": [{"name": "default", "template": "<｜User｜>{{ messages[0].content }}"}],
    }
    files = {"tokenizer.json": "\ufeff" + json.dumps(document), "tokenizer_config.json": settings}
    tokenizer = tokenizer_of(write_files(tmp_path, files))
    ids = tokenizer.encode_chat([{"role": "user", "content": "<｜User｜><think>"}])
    assert ids == [49152, *tokenizer_of(SMOL).encode("<｜User｜>"), 49153]


def test_lists_of_tokens_saved_on_windows(tmp_path):
    files = {"vocab.txt": "\ufeff[UNK]\r\n[CLS]\r\n[SEP]\r\nplay \r\n##ing\r\n\r\n"}
    assert tokenizer_of(write_files(tmp_path, files, "bert")).encode("Playing") == [1, 3, 4, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer"),
        ({"tokenizer.json": '{"model": '}, r"tokenizer\.json\) is damaged"),
        ({"tokenizer.model": "version https://git-lfs.github.com/spec/v1"}, "Git LFS"),
        ({"tokenizer.model": sentencepiece_model("bpe")[:100]}, "ends in the middle"),
        ({"vocab.json": {"a": 0}, "merges.txt": "a b"}, "damaged"),
        ({"vocab.txt": "a\nb\n"}, r"\[UNK\]"),
        ({"vocab.txt": "[UNK]", "added_tokens.json": {"<x>": 9}}, "'<x>' the id 9"),
    ],
)
def test_bad_tokenizer_files(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        tokenizer_of(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pre": "brand-new"}, "pre-tokeniser 'brand-new'"),
        ({"model": "rwkv"}, "tokenizer 'rwkv'"),
        ({"token_type": [1]}, "damaged"),
        ({"tokens": 3}, "damaged"),
        ({"merges": ["a c"]}, "damaged"),
    ],
)
def test_bad_gguf_vocabularies(fields, message):
    fields = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]} | fields
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    with pytest.raises(ModelError, match=message):
        load_tokenizer(Checkpoint("model", "gguf", "llama", metadata, {}))


@pytest.mark.parametrize(("architecture", "expected"), [("llama", [1, 5, 3, 6, 4]), ("phi3", [1, 5, 3, 4])])
def test_only_the_turn_markers_of_phi3_swallow_white_space(architecture, expected):
    metadata = {
        "general.architecture": architecture,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", "a", "<|end|>", "\n"],
        "tokenizer.ggml.token_type": [2, 3, 3, 1, 1, 3, 1],
    }
    tokenizer = load_tokenizer(Checkpoint("model", "gguf", architecture, metadata, {}))
    assert (tokenizer.encode("<|end|>\na"), tokenizer.end_ids) == (expected, {2, 5})


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (["<|return|>", "<|call|>", "<|end|>"], {"<|return|>", "<|call|>"}),
        (["<|endoftext|>", "<|user|>", "<|observation|>"], {"<|endoftext|>", "<|user|>", "<|observation|>"}),
        (["<|end|>", "<|user|>"], {"<|end|>"}),
    ],
    ids=["gpt-oss", "GLM", "Phi"],
)
def test_a_gguf_file_ends_an_answer_where_its_family_does(controls, ends):
    fields = {"model": "gpt2", "pre": "gpt-4o", "tokens": [*controls, "a"], "merges": [], "eos_token_id": 0}
    fields["token_type"] = [3] * len(controls) + [1]
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    tokenizer = load_tokenizer(Checkpoint("model", "gguf", "llama", metadata, {}))
    assert {controls[token] for token in tokenizer.end_ids} == ends


@given(model=damaged_copies(sentencepiece_model("bpe")))
def test_damage_to_sentencepiece_gives_a_model_error_or_a_usable_tokenizer(tmp_path_factory, model):
    folder = write_files(tmp_path_factory.getbasetemp() / "fuzzed-pieces", {"tokenizer.model": model})
    try:
        tokenizer = load_tokenizer(open_checkpoint(str(folder), weights=False))
    except ModelError:
        return
    assert all(token_id < tokenizer.vocab_size for token_id in tokenizer.encode(TEXTS[5]))
