"""Every family against transformers."""

import json
import shutil

import numpy as np
import pytest

from support import families, graphs
from tokenmill.checkpoint import open_checkpoint
from tokenmill.config.settings import ModelSettings
from tokenmill.model.forward import record_forward
from tokenmill.model.precision import choose_precision
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Attention
from tokenmill.spec.files import known_architectures


@pytest.mark.parametrize("target", ["reference", "cpu", "cuda"])
@pytest.mark.parametrize("name", families.CASES)
def test_logits_match_transformers(family_model, name, target):
    folder, expected = family_model(name)
    checkpoint = open_checkpoint(str(folder))
    ours = families.run(families.spec_of(checkpoint), checkpoint, graphs.backend_for(target))
    families.assert_same(ours, expected)


def test_every_family_has_a_case(family_model):
    checked = {families.spec_of(open_checkpoint(str(family_model(name)[0]))).family for name in families.CASES}
    assert checked == {file.stem for file in known_architectures("hf").values()}


@pytest.mark.parametrize(
    "name",
    [
        *("llama-linear", "mixtral", "qwen2-yarn", "qwen3-moe", "smollm3", "gemma", "gemma2", "gemma3-older-config"),
        *("phi2", "phi3", "phi4-longrope", "falcon-40b", "bloom", "gpt-neox", "flan-t5", "bert"),
    ],
)
def test_gguf_logits_match_transformers(family_model, tmp_path, name):
    folder, expected = family_model(name)
    from support.family_gguf import write_family_gguf  # scripts/check-gpu runs this file without the gguf package.

    checkpoint = open_checkpoint(str(write_family_gguf(folder, tmp_path / "model.gguf")))
    families.assert_same(families.run(families.spec_of(checkpoint), checkpoint, graphs.cpu()), expected)


def test_longrope_takes_the_short_factors_for_a_short_context(family_model):
    spec = families.spec_of(open_checkpoint(str(family_model("phi4-longrope")[0])))

    def frequencies(context):
        graph = record_forward(spec, TensorFinder(spec.tensors, {}), context)
        return next(op.scoring.rotary.frequencies for op in graph.ops if isinstance(op, Attention))

    ratios = np.divide(spec.config.rope_long_factors, spec.config.rope_short_factors)
    np.testing.assert_allclose(frequencies(16) / frequencies(17), ratios, rtol=1e-6)


def test_experts_are_quantised_but_routers_and_small_tables_are_not(family_model):
    def types(name):
        spec = families.spec_of(open_checkpoint(str(family_model(name)[0])))
        graph = record_forward(spec, TensorFinder(spec.tensors, {}))
        precision = choose_precision(graph, ModelSettings(source=name, quant_threshold=0), "Q8")
        return {(weight.role, encoding.dtype) for weight, encoding in precision.encodings.items()}

    assert {pair for pair in types("deepseek-moe") if pair[1] != "Q8"} == {("router", "F32")}
    tables = {("position_embedding", "F16"), ("token_type_embedding", "F16"), ("pooler", "F16"), ("classifier", "F32")}
    assert {pair for pair in types("bert-classifier") if pair[1] != "Q8"} == tables


@pytest.mark.parametrize("model_type", [{}, {"model_type": "llama"}], ids=["as published", "with Llama's type added"])
def test_minicpm_is_known_by_its_class(family_model, tmp_path, model_type):
    original, expected = family_model("minicpm")
    folder = shutil.copytree(original, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["MiniCPMForCausalLM"]}
    del config["model_type"]
    (folder / "config.json").write_text(json.dumps(config | model_type))
    checkpoint = open_checkpoint(str(folder))
    families.assert_same(families.run(families.spec_of(checkpoint), checkpoint), expected)
