"""Inferflow's predefined model specifications, each on a tiny checkpoint of its family."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from support import families
from support.family_gguf import write_family_gguf
from support.inferflow import SHIPPED
from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import ModelError

MODELS = SHIPPED.parent / "data" / "models"
SPECS = sorted(MODELS.glob("*/model_spec*.json"))

# By the start of a spec's folder: the case to run it on, and where the spec says something else than the family's file.
# The other specs describe a plain Llama.
TANH = {"activation": "gelu_tanh"}
DESCRIBED = {
    "baichuan2_13b": ("baichuan-13b", {}),
    "baichuan2_7b": ("baichuan2-7b", {}),
    "bert": ("bert-masked-lm", TANH | {"head_activation": "gelu_tanh"}),
    "bloomz": ("bloom", {}),
    "chatglm2": ("chatglm", {}),
    "deepseek": ("deepseek-moe", {}),
    "facebook_m2m100": ("m2m100", {"positions": "sinusoidal_even", "position_offset": 0}),
    "falcon_40b": ("falcon-40b", TANH),
    "falcon_7b": ("falcon-7b", TANH),
    "gemma": ("gemma", {}),
    "minicpm": (
        "minicpm",
        {"attention_output_scale": 0.25, "feed_forward_output_scale": 0.25, "logit_scale": 0.111111},
    ),
    "mistral": ("mistral", {}),
    "mixtral": ("mixtral", {}),
    "opt_350m": ("opt-350m", {}),
    "opt": ("opt", {}),
    "orion": ("orion", {"norm": "rms"}),
    "phi_2": ("phi2", {}),
    "qwen": ("qwen2", {}),
}
# Sizes that a spec states, as they are in the tiny model.
RESIZED = {
    "chatglm": {"rope_dim": 8},
    "deepseek-moe": {"expert_count": 4, "using_expert_count": 4, "moe_top_k": 2},
}


def described(path):
    return next((found for start, found in DESCRIBED.items() if path.parent.name.startswith(start)), ("llama", {}))


def write_spec(path, structure):
    path.write_text("# A comment\n" + json.dumps({"network_structure": structure}))
    return path


def structure_of(path):
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return json.loads("".join(line for line in lines if not line.startswith("#")))["network_structure"]


def of_no_family(checkpoint):
    return replace(checkpoint, architecture="novel")


@pytest.mark.skipif(not SPECS, reason="Inferflow's model specifications are not here")
@pytest.mark.parametrize("path", SPECS or [Path()], ids=lambda path: f"{path.parent.name}/{path.name}")
def test_predefined_spec(family_model, tmp_path, path):
    name, differences = described(path)
    folder = family_model(name)[0]
    if path.parent.name in ("llama2.c", "llama2_7b_chat.gguf"):
        folder = write_family_gguf(folder, tmp_path / "model.gguf")
    checkpoint = open_checkpoint(str(folder))
    if name == "opt":  # the checkpoints that these specs were written for have an older name for the last norm
        tensors = {key.replace("decoder.final_", "decoder."): tensor for key, tensor in checkpoint.tensors.items()}
        checkpoint = replace(checkpoint, tensors=tensors)
    own = families.spec_of(checkpoint)
    assert families.spec_of(checkpoint, path) == own

    resized = write_spec(tmp_path / "spec.json", structure_of(path) | RESIZED.get(name, {}))
    if checkpoint.convention == "gguf":
        config = {key.replace("llama.", "novel."): value for key, value in checkpoint.config.items()}
        checkpoint = replace(checkpoint, config=config)
    translated = families.spec_of(of_no_family(checkpoint), resized)
    expected = families.run(replace(own, config=replace(own.config, **differences)), checkpoint)
    families.assert_same(families.run(translated, checkpoint), expected)


def test_a_known_family_overrules_a_spec_that_misdescribes_it(family_model, tmp_path):
    folder, expected = family_model("orion")
    checkpoint = open_checkpoint(str(folder))
    spec = families.spec_of(checkpoint, write_spec(tmp_path / "spec.json", {"type": "llama"}))
    families.assert_same(families.run(spec, checkpoint), expected)


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3", "qwen2-yarn"])
def test_settings_that_inferflow_ignores_are_honoured(family_model, tmp_path, name):
    folder, expected = family_model(name)
    checkpoint = of_no_family(open_checkpoint(str(folder)))
    spec = families.spec_of(checkpoint, write_spec(tmp_path / "spec.json", {"type": "llama", "qk_column_order": 2}))
    families.assert_same(families.run(spec, checkpoint), expected)


@pytest.mark.parametrize(
    ("structure", "message"),
    [
        (None, "network_structure must be an object"),
        ({}, r"network_structure.type = '' .*transformer.decoder_only"),
        ({"type": "llama", "activation_function": "elu"}, r"activation_function = 'elu' .*\"silu\", \"glu_silu\""),
        ({"type": "llama", "rope_theta": "big"}, "rope_theta = 'big' .*a number"),
        ({"type": "llama", "attn_pre_norm_base": 1}, "must be all 0 or all 1"),
        ({"type": "llama", "expert_count": 8, "using_expert_count": 4}, "must equal expert_count"),
        ({"type": "llama", "tensor_name_mapping": {"a": "dec.wq"}}, "'dec.wq', which is no standard name"),
        ({"type": "llama", "out_scale": -1}, "logit_scale = -1 "),
    ],
)
def test_a_wrong_spec_is_refused(family_model, tmp_path, structure, message):
    checkpoint = of_no_family(open_checkpoint(str(family_model("llama")[0])))
    with pytest.raises(ModelError, match=message) as refusal:
        families.spec_of(checkpoint, write_spec(tmp_path / "spec.json", structure))
    assert str(tmp_path / "spec.json") in str(refusal.value)
