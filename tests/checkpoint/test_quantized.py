"""Quantised safetensors checkpoints, from their values to the logits of a model that is loaded from one."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import pairwise

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from support.blocks import random_blocks
from support.gguf_files import finish
from support.graphs import MemoryTensor
from support.models import edit_tensors, logits_of, write_tiny_llama
from support.quantized import CASES, pack_words, quantize_folder
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.folder import open_folder
from tokenmill.checkpoint.quantized import join_quantized_tensors
from tokenmill.checkpoint.quantized.joined import WhileLoading
from tokenmill.config.settings import ModelSettings, Settings
from tokenmill.errors import ModelError
from tokenmill.llm.host import ModelHost
from tokenmill.llm.plan import plan
from tokenmill.quant import dequantize
from tokenmill.runner.blueprint import make_blueprint

IDS = list(range(3, 43))
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "vocab_size": 64}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("floats"), num_hidden_layers=1, **SIZES)


@pytest.fixture(scope="module")
def quantized(floats, tmp_path_factory):
    @cache
    def built(case):
        folder = tmp_path_factory.mktemp(case) / "model"
        return folder, quantize_folder(floats, folder, case)

    return built


def values_of(tensor, cuts=()):
    borders = [0, *cuts, np.prod(tensor.shape[:-1])]
    slices = [tensor.read_rows(start, stop) for start, stop in pairwise(borders)]
    return dequantize(np.vstack(slices), tensor.dtype).reshape(tensor.shape)


def rewritten(folder, target, settings=None, tensors=None):
    """Copies a model with some keys of its quantization_config, or some tensors, replaced. None removes a tensor."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings or {}
    (target / "config.json").write_text(json.dumps(config))
    stored = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({name: each for name, each in stored.items() if each is not None}, target / "model.safetensors")
    return target


def saved(folder, settings, tensors):
    (folder / "config.json").write_text(json.dumps({"model_type": "any", "quantization_config": settings}))
    save_file(tensors, folder / "model.safetensors")
    return open_checkpoint(str(folder)).tensors


@pytest.mark.parametrize("case", CASES)
def test_matrices_have_the_values_that_their_format_gives_them(quantized, case):
    folder, expected = quantized(case)
    tensors = open_checkpoint(str(folder)).tensors
    for name, values in expected.items():
        found = values_of(tensors[name], cuts=(3, 3, 45))
        if "nvfp4" in case:  # The library rounds its result to BF16.
            found = found.astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(found, values)


@pytest.mark.parametrize("case", CASES)
def test_a_model_runs_on_those_values(quantized, tmp_path, case):
    folder, expected = quantized(case)
    tensors = open_checkpoint(str(folder)).tensors
    twin = write_tiny_llama(tmp_path, num_hidden_layers=1, **SIZES)
    edit_tensors(twin, lambda plain: plain.update({name: values_of(tensors[name]) for name in expected}))
    exact = logits_of(twin, IDS)
    np.testing.assert_array_equal(logits_of(folder, IDS), exact)
    np.testing.assert_allclose(logits_of(folder, IDS, devices="reference", weights="F16"), exact, atol=0.02)
    # Packed, it also rounds its activations and its embeddings to 8 bits.
    assert np.linalg.norm(logits_of(folder, IDS, weights="auto") - exact) < 0.06 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("case", "weights", "label", "note"),
    [
        ("awq", "auto", "INT4_G128+Q8", None),
        ("awq", "BF16", "INT4_G128+BF16", None),
        ("awq", "Q3", "INT4_G128+Q8", None),
        ("awq", "F32", "F32", "INT4_G128 weights are widened to F32 on the CPU"),
        ("awq-64", "auto", "INT4_G32+Q8", None),
        ("gptq-rows", "auto", "INT4_G128+Q8", None),
        ("gptq-act-order", "auto", "F16+Q8", "INT4_ACT_ORDER weights are widened to F16 on the CPU"),
        ("gptq-act-order", "Q8", "Q8", "INT4_ACT_ORDER weights are widened to Q8"),
        ("gptq-8", "auto", "Q8", "INT8 weights are converted to Q8"),
        ("fp8-blocks", "auto", "Q8", "FP8 weights are converted to Q8 on the CPU, where each takes 8.50 bits"),
        ("fp8-blocks", "Q6", "Q6", "FP8 weights are converted to Q6"),
        ("ct-w4a16", "auto", "INT4_G128+Q8", None),
        ("ct-nvfp4", "auto", "NVFP4_SCALED+Q8", None),
        ("ct-mxfp4", "auto", "MXFP4+Q8", None),
    ],
)
def test_the_plan_names_what_is_held_and_is_the_same_from_the_config_alone(
    quantized, tmp_path, case, weights, label, note
):
    folder, _ = quantized(case)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    whole, bare = (
        plan(Settings(models=(ModelSettings(source=str(each), name="model", weights=weights),)), 1 << 32).models[0]
        for each in (folder, tmp_path)
    )
    assert whole == bare
    assert whole.weights == label
    assert [sentence[: len(note or "")] for sentence in whole.weight_conversions] == ([note] if note else [])


def test_mxfp4_in_a_config_sizes_only_the_experts(floats, tmp_path):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    config = json.loads((floats / "config.json").read_text()) | experts
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    precision = make_blueprint(ModelSettings(source=str(tmp_path)), weights=False).precision
    assert precision.label == "MXFP4+Q8"
    assert {matrix.role for matrix, each in precision.encodings.items() if each.dtype == "MXFP4"} == {
        "gate",
        "up",
        "down",
    }


def test_a_widened_type_is_reported_at_start_up(quantized, caplog):
    model = ModelSettings(source=str(quantized("gptq-act-order")[0]), max_context=32)
    ModelHost(Settings(models=(model,), devices="cpu", threads=1)).close()
    assert "INT4_ACT_ORDER weights are widened to F16" in caplog.text


def test_gpt_oss_experts_are_one_tensor_with_the_values_of_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random = torch.manual_seed(0)
    blocks = torch.randint(0, 256, (3, 10, 5, 16), dtype=torch.uint8, generator=random)
    scales = torch.randint(100, 140, (3, 10, 5), dtype=torch.uint8, generator=random)
    tensors = saved(tmp_path, {"quant_method": "mxfp4"}, {"down_blocks": blocks, "down_scales": scales})
    assert {name: (each.dtype, each.shape) for name, each in tensors.items()} == {"down": ("MXFP4", (3, 10, 160))}
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    np.testing.assert_array_equal(values_of(tensors["down"], cuts=(7, 22)), expected.numpy())


def test_fp8_blocks_may_be_cut_short_and_come_in_stacks(tmp_path):
    random = torch.manual_seed(0)
    codes, scales = torch.randn((2, 6, 10), generator=random).to(torch.float8_e4m3fn), torch.rand((2, 2, 2))
    # Two blocks of 4 by 8 each way. Dividing the matrix evenly would give blocks of 3 by 5.
    tensors = saved(tmp_path, {"quant_method": "fp8", "weight_block_size": [4, 8]}, {"w": codes, "w_scale_inv": scales})
    expected = codes.float() * scales.repeat_interleave(4, 1).repeat_interleave(8, 2)[:, :6, :10]
    np.testing.assert_array_equal(values_of(tensors["w"], cuts=(5, 7)), expected.numpy())


def test_compressed_tensors_gives_each_module_the_bits_of_its_own_group(tmp_path):
    codes, groups = torch.randint(0, 16, (8, 64), generator=torch.manual_seed(0)), (torch.arange(64) % 2).int()
    scales = torch.tensor([[1.0, 0.5]] * 8).half()
    config_groups = {
        "all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
        "some": {"targets": ["re:.*down"], "weights": {"num_bits": 8, "group_size": 32}},
    }
    stored = {"up.weight_packed": pack_words(codes, 4), "up.weight_scale": scales, "up.weight_g_idx": groups}
    stored |= {"a.down.weight_packed": pack_words(codes, 8), "a.down.weight_scale": scales.clone()}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": config_groups}
    tensors = saved(tmp_path, settings, stored)
    np.testing.assert_array_equal(values_of(tensors["up.weight"]), (codes - 8) * scales[:, groups])
    np.testing.assert_array_equal(values_of(tensors["a.down.weight"]), (codes - 128) * scales.repeat_interleave(32, 1))


def test_a_gguf_file_s_global_scales_join_its_nvfp4_matrices(tmp_path):
    raw, values = random_blocks(np.random.default_rng(0), "NVFP4", 6, 128)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("experts.weight", raw.reshape(2, 3, -1), raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    writer.add_tensor("experts.scale", np.float32([0.75, 3]))
    writer.add_tensor("experts.input_scale", np.float32([5, 5]))
    finish(writer)
    tensors = open_checkpoint(str(tmp_path / "model.gguf")).tensors
    assert list(tensors) == ["experts.weight"]
    expected = values.reshape(2, 3, 128) * np.float32([0.75, 3])[:, None, None]
    np.testing.assert_array_equal(values_of(tensors["experts.weight"], cuts=(2,)), expected)


def weights_of(**rule):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": rule}}}


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quantised with bitsandbytes, which is not supported"),
        ("awq", {"quant_method": None}, "an unnamed method"),
        ("awq", {"version": "gemv"}, 'version is "gemv", and must be "gemm"'),
        ("awq", {"zero_point": False}, "zero_point is false"),
        ("awq", {"group_size": 16}, "groups have 16 weights"),
        ("awq", {"group_size": "128"}, 'group_size is "128"'),
        ("gptq", {"bits": 3}, "bits is 3, and must be 4 or 8"),
        ("gptq", {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ("fp8-blocks", {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        ("fp8-blocks", {"weight_block_size": [128]}, "weight_block_size is"),
        ("ct-w4a16", {"format": "marlin-24"}, 'format is "marlin-24"'),
        ("ct-w4a16", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config is"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("ct-w4a16", weights_of(num_bits=3), "num_bits is 3"),
        ("ct-w4a16", weights_of(num_bits=4, strategy="block"), 'strategy is "block"'),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
    ],
)
def test_a_variant_is_refused_by_name_from_its_config_alone(quantized, tmp_path, case, changes, message):
    (rewritten(quantized(case)[0], tmp_path, changes) / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=message):
        make_blueprint(ModelSettings(source=str(tmp_path)), weights=False)


@pytest.mark.parametrize(
    ("case", "suffix", "tensor", "message"),
    [
        ("awq", "qzeros", None, "has no tensor '.*down_proj.qzeros'"),
        ("awq", "scales", torch.ones(3, 255).half(), r"scales' has the shape \[3, 255\]"),
        ("awq", "weight", torch.ones(256, 384), "twice"),
        ("gptq-act-order", "g_idx", None, "desc_act is true"),
        ("gptq", "qzeros", torch.ones(3, 16).int(), "neither 4 nor 8 bits"),
        ("fp8-blocks", "weight_scale_inv", None, "has no tensor"),
        ("fp8-blocks", "weight_scale_inv", torch.ones(3, 5), r"has the shape \[3, 5\]"),
        ("ct-w4a16-asym-32", "weight_zero_point", None, "has no tensor '.*weight_zero_point'"),
        ("ct-fp8", "weight_zero_point", torch.ones(1), "weight_zero_point' has no place"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(384), "pre_quant_scale' has no place"),
        ("gptq", "g_idx", (torch.arange(384) % 3).int(), "g_idx of .* does not suit"),
        ("gptq-act-order", "g_idx", (torch.arange(384) % 4).int(), "g_idx of .* does not suit"),
        ("ct-w4-bytes", "weight", torch.full((256, 384), 9, dtype=torch.int8), "do not fit its 4 bits"),
        ("ct-nvfp4", "weight_scale", torch.full((256, 24), -1.0).to(torch.float8_e4m3fn), "negative"),
    ],
)
def test_tensors_that_do_not_belong_together_are_refused(quantized, tmp_path, case, suffix, tensor, message):
    with pytest.raises(ModelError, match=message):
        logits_of(rewritten(quantized(case)[0], tmp_path, tensors={f"{DOWN}.{suffix}": tensor}), IDS)


_JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 3, 4, 8, 16, 32, 128, 2**70, 4.0, "", "re:(", "group"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["weights", "format"]), inner),
    max_leaves=3,
)


def objects_in(value):
    return [value, *(each for inner in value.values() for each in objects_in(inner))] if isinstance(value, dict) else []


@settings(max_examples=400)
@given(case=st.sampled_from(list(CASES)), data=st.data())
def test_any_config_or_header_is_refused_or_gives_tensors_that_can_be_read(quantized, case, data):
    checkpoint = open_folder(quantized(case)[0], weights=True)
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(DOWN)}
    if data.draw(st.booleans()):
        target = data.draw(st.sampled_from(objects_in(checkpoint.config["quantization_config"])))
        target[data.draw(st.sampled_from(list(target)))] = data.draw(_JSON)
    else:
        name = data.draw(st.sampled_from(list(tensors)))
        shape = tuple(data.draw(st.lists(st.sampled_from([0, 1, 2, 3, 32, *tensors[name].shape]), max_size=3)))
        dtype, size = data.draw(st.sampled_from([("I32", 4), ("F16", 2), ("U8", 1), ("I8", 1), ("F8_E4M3", 1)]))
        raw = np.ones((int(np.prod(shape[:-1])), size * (shape or (1,))[-1]), np.uint8)
        tensors[name] = MemoryTensor(shape, dtype, raw)
    joined = join_quantized_tensors(replace(checkpoint, tensors=tensors))
    matrix = joined.tensors.get(f"{DOWN}.weight")
    if joined.unsupported_quantization or matrix is None or matrix is tensors.get(f"{DOWN}.weight"):
        return
    try:
        values = values_of(matrix)
    except ModelError:
        return
    assert values.shape == matrix.shape


def test_what_a_matrix_s_slices_share_is_read_once_and_goes_with_the_loading_threads():
    reads = []

    def read():
        value = np.zeros(1)
        reads.append(weakref.ref(value))
        return value

    shared = WhileLoading(read)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: shared().size, range(20)))
    gc.collect()
    assert [each() for each in reads] == [None]
