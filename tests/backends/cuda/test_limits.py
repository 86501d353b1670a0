"""What a GPU cannot compute is refused from the config alone."""

import json

import pytest

from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import ModelError
from tokenmill.llm.plan import plan


def plan_for_heads(folder, head_dim, **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "vocab_size": 64, "max_position_embeddings": 64, "head_dim": head_dim} | sizes
    (folder / "config.json").write_text(json.dumps(config))
    return plan(Settings(models=(ModelSettings(source=str(folder), **settings),), devices="0"), memory_bytes=8 << 30)


@pytest.mark.parametrize("settings", [{"weights": "F32"}, {"weights": "BF16", "kv_cache": "F32"}])
def test_the_widest_heads_need_sixteen_bits(tmp_path, settings):
    assert plan_for_heads(tmp_path, 512, **settings).fits
    assert plan_for_heads(tmp_path, 576, weights="BF16").fits
    with pytest.raises(ModelError, match="heads of size 576 in F32"):
        plan_for_heads(tmp_path, 576, **settings)


def test_heads_past_the_limit_are_refused(tmp_path):
    with pytest.raises(ModelError, match="576"):
        plan_for_heads(tmp_path, 640, weights="BF16")
