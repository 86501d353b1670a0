import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from support.vocabularies import sentencepiece_model, write_files
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.inferflow import read_specification
from tokenmill.errors import ModelError
from tokenmill.text import load_tokenizer

SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "inferflow" / "data" / "models"
FILES = {
    "sizes.json": {"model_type": "opt"},
    "first.weights": save({"a": np.ones(2, np.float32)}),
    "second.weights": save({"b": np.ones(2, np.float32)}),
    "pieces.spm": sentencepiece_model("bpe"),
    "tokenizer.json": "not the file that is named",
    "tokenizer_config.json": {"chat_template": "{{ messages[0].content + eos_token }}"},
    "sampling.json": {"eos_token_id": [7, 8]},
}
FIELDS = {
    "config_file": "sizes.json",
    "model_files": ["first.weights", "second.weights"],
    "model_file_format": "safetensors",
    "tokenizer_file": "pieces.spm",
    "generation_config": "sampling.json",
    "bos_token": "",
}


def opened(folder, model_dir=None, **changes):
    text = "\ufeff# A comment\r\n" + json.dumps(FIELDS | changes)
    return open_checkpoint(str(write_files(folder, {"model_spec.json": text}) / "model_spec.json"), model_dir=model_dir)


@pytest.mark.parametrize("apart", [False, True])
def test_the_specification_chooses_the_files(tmp_path, apart):
    folder = write_files(tmp_path / "opt_350m", FILES)
    checkpoint = opened(tmp_path / "specifications", folder) if apart else opened(folder)
    assert (checkpoint.name, checkpoint.architecture, sorted(checkpoint.tensors)) == ("opt_350m", "opt", ["a", "b"])
    tokenizer = load_tokenizer(checkpoint)
    assert (tokenizer.bos_id, tokenizer.end_ids, tokenizer.has_chat_template) == (1, {2, 7, 8}, True)


def test_its_tokens_overrule_the_files(tmp_path):
    tokenizer = load_tokenizer(opened(write_files(tmp_path, FILES), eos_token="<unk>"))
    assert (tokenizer.eos_id, tokenizer.encode_chat([{"role": "user", "content": ""}])) == (0, [0])
    assert 0 in tokenizer.end_ids
    with pytest.raises(ModelError, match="'<end>' is not in the vocabulary"):
        load_tokenizer(opened(tmp_path, eos_token="<end>"))


def test_a_flat_vocabulary_takes_the_merges_beside_it(tmp_path):
    write_files(tmp_path, FILES | {"words.json": {"a": 0, "b": 1, "ab": 2}})
    with pytest.raises(ModelError, match=r"merges\.txt"):
        opened(tmp_path, tokenizer_files=["words.json"])
    write_files(tmp_path, {"merges.txt": "a b\n"})
    assert load_tokenizer(opened(tmp_path, tokenizer_files=["words.json"])).encode("aab", add_special=False) == [0, 2]


def test_every_fault_is_listed_at_once(tmp_path):
    with pytest.raises(ModelError, match=r"model_files must be a list.*'ggml'.*token_remap_file is not supported"):
        opened(tmp_path, model_files="a.bin", model_file_format="ggml", token_remap_file="map.pkl")


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="Inferflow's own specifications are not here")
def test_inferflows_own_specifications_lack_only_their_downloads(tmp_path):
    paths = list(SAMPLES.glob("*/model_spec*.json"))
    assert len(paths) == 35
    for path in paths:
        fields = read_specification(path)
        with pytest.raises(ModelError, match=f"{tmp_path}/{fields['config_file'] or fields['model_files'][0]} is miss"):
            open_checkpoint(str(path), model_dir=tmp_path)
