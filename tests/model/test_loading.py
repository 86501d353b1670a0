"""Position settings, GGUF files, the choice of data types, and checkpoints that must be refused."""

import numpy as np
import pytest

from support.gguf_files import write_gguf
from support.models import SMOL, edit_tensors, logits_of, write_tiny_llama
from tokenmill import LLM, ModelError
from tokenmill.config.settings import ModelSettings, RetrievalSettings
from tokenmill.runner.blueprint import make_blueprint

IDS = np.random.default_rng(0).integers(0, 300, 1200).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    "positions",
    [
        {"rope_theta": 500000.0},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "llama3", "rope_theta": 777.0, **LLAMA3}},
    ],
)
def test_position_settings_hold_past_1000_tokens(tmp_path, positions):
    import torch
    from transformers import AutoModelForCausalLM

    folder = write_tiny_llama(tmp_path, vocab_size=300, **positions)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS[:-1]])).logits[0].numpy()
    assert np.abs(logits_of(folder, IDS) - expected).max() < 1e-3


def test_a_gguf_file_of_floats_is_the_same_model_as_its_folder(tiny_model, tmp_path):
    file = write_gguf(tiny_model, tmp_path / "tiny.gguf", "F32")
    np.testing.assert_allclose(logits_of(file, IDS[:40]), logits_of(tiny_model, IDS[:40]), atol=1e-4)


@pytest.mark.parametrize(("dtype", "head"), [("Q8_0", None), ("Q4_0", "Q6_K"), ("BF16", "F16")])
def test_a_gguf_file_runs_on_its_own_values(tmp_path, dtype, head):
    folder = write_tiny_llama(tmp_path / "wide", hidden_size=256, num_attention_heads=4, vocab_size=300)
    file = write_gguf(folder, tmp_path / "wide.gguf", dtype, head)
    exact = logits_of(file, IDS[:40], devices="reference")
    np.testing.assert_allclose(logits_of(file, IDS[:40]), exact, atol=1e-4)
    # On the packed blocks, only the rounding of activations to 8 bits separates the two.
    packed = logits_of(file, IDS[:40], weights="auto")
    assert np.linalg.norm(packed - exact) < 0.06 * np.linalg.norm(exact)


def test_a_quantised_file_is_never_rounded_again(tiny_model, tmp_path):
    file = write_gguf(tiny_model, tmp_path / "tiny.gguf", "Q4_0", "Q8_0")
    for weights in ("auto", "Q8", "Q2", "F16"):
        precision = make_blueprint(ModelSettings(source=str(file), weights=weights)).precision
        assert precision.label == "Q4_0"
        assert all(encoding.dtype == matrix.stored.dtype for matrix, encoding in precision.encodings.items())


@pytest.mark.parametrize(
    ("weights", "budget"), [("Q8", 8.5), ("Q6", 6.5), ("Q5", 5.5), ("Q4", 5), ("Q3H", 4), ("Q3", 4), ("Q2", 3)]
)
def test_each_type_uses_its_budget_of_bits_and_no_more(weights, budget):
    blueprint = make_blueprint(ModelSettings(source=SMOL, weights=weights), weights=False)
    assert budget - 0.01 < blueprint.bits_per_weight <= budget
    tables = [each.dtype for matrix, each in blueprint.precision.encodings.items() if matrix.layer is None]
    assert tables == ["Q8"], "the tied embedding and head are held once, as Q8"


@pytest.mark.parametrize(("weights", "label", "types"), [("auto", "Q8+F16", {"Q8", "F16"}), ("Q8", "Q8", {"Q8"})])
def test_an_embedders_label_names_every_type_that_auto_chose(weights, label, types):
    precision = make_blueprint(ModelSettings(source=RetrievalSettings.embedder, weights=weights)).precision
    assert precision.label == label
    assert {each.dtype for matrix, each in precision.encodings.items() if matrix.layer is not None} == types


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps = 'small'"),
        ({"num_key_value_heads": 4}, "cannot share 4 KV heads"),
        ({"max_position_embeddings": -1}, "max_position_embeddings = -1"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tmp_path, config, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_tiny_llama(tmp_path, vocab_size=300, **config))


def test_missing_misshapen_integer_and_surplus_tensors_are_listed_in_one_message(tmp_path):
    def damage(tensors):
        del tensors["model.layers.0.mlp.up_proj.weight"]
        tensors["model.norm.weight"] = np.ones(5, np.float32)
        tensors["model.layers.1.self_attn.q_norm.weight"] = np.ones(16, np.float32)
        tensors["model.layers.1.mlp.up_proj.weight"] = np.ones((160, 96), np.int8)

    with pytest.raises(ModelError) as caught:
        LLM(edit_tensors(write_tiny_llama(tmp_path, vocab_size=300), damage))
    for expected in (
        "layers.0.mlp.up_proj.weight is missing",
        "norm.weight has the shape [5], not [96]",
        "q_norm",
        "layers.1.mlp.up_proj.weight is stored as I8",
    ):
        assert expected in str(caught.value)


def test_too_little_memory_is_refused_before_loading_with_the_remedy(tiny_model, monkeypatch):
    monkeypatch.setattr("tokenmill.runner.devices.available_memory", lambda: 3 << 20)
    with pytest.raises(ModelError, match=r"Not enough memory: .*tiny has .* only 3 MiB .* --weights"):
        LLM(tiny_model)
