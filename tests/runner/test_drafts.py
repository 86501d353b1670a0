"""Which models `--draft` refuses."""

import json

import pytest

from support.hosts import hosting
from support.models import write_tiny_llama
from tokenmill.errors import SettingsError


def test_a_draft_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    file = write_tiny_llama(tmp_path, vocab_size=64) / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(SettingsError, match="their vocabularies differ"), hosting(tiny_model, draft=str(tmp_path)):
        pass


def test_a_partitioned_model_takes_no_draft_model(tiny_model):
    refusal = pytest.raises(SettingsError, match=r"runs on several devices.*Use ngram or none")
    with refusal, hosting(tiny_model, draft=str(tiny_model), devices="cpu:0;cpu:1"):
        pass
