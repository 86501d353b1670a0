"""Quantises the matrices of a folder of floats as the publishers' tools do.

Each method takes a matrix, and returns the tensors to store and the values that they stand for.
compressed-tensors and transformers supply both where they can. AutoAWQ and AutoGPTQ no longer install beside a current
PyTorch, so their words are packed here, one code at a time.
"""

import json
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file


def quantize_folder(source, folder, case):
    """Writes one of CASES, and returns the values of the quantised matrices by name."""
    method, settings = CASES[case]()
    shutil.copytree(source, folder)
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, values = method(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + suffix: part.contiguous() for suffix, part in parts.items()}
        expected[name] = values.float().numpy()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return expected


def pack_words(codes, bits, order=None):
    """Packs the last axis into int32, with the first code of each word, or the first that `order` names, lowest."""
    order = order or range(32 // bits)
    return sum(codes[..., index :: 32 // bits].long() << bits * place for place, index in enumerate(order)).int()


def round_to_integers(matrix, bits, groups, symmetric=False):
    """`groups` gives each column's group. Returns the codes, the scales, the zero points and the values."""
    members = [matrix[:, groups == group] for group in range(groups.max() + 1)]
    scales = torch.stack([each.abs().amax(1) for each in members], 1).div(2 ** (bits - 1)).half()
    zeros = torch.randint(-1, 2, scales.shape, generator=torch.manual_seed(0)) * (not symmetric) + 2 ** (bits - 1)
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(group):
    def method(matrix):
        codes, scales, zeros, values = round_to_integers(matrix, 4, torch.arange(matrix.shape[1]) // group)
        qweight, qzeros = (pack_words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values

    return method, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}


def gptq(bits, group, desc_act=False, sym=False, checkpoint_format="gptq"):
    def method(matrix):
        rows, columns = matrix.shape
        places = torch.randperm(columns, generator=torch.manual_seed(1)) if desc_act else torch.arange(columns)
        groups = places // (columns if group == -1 else group)
        codes, scales, zeros, values = round_to_integers(matrix, bits, groups, sym)
        stored = {"qweight": pack_words(codes, bits).T, "scales": scales.T, "g_idx": groups.int()}
        stored["qzeros"] = pack_words(zeros.T - int(checkpoint_format == "gptq"), bits)
        return stored | {"bias": torch.zeros(rows).half()}, values

    settings = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": sym}
    return method, {"quant_method": "gptq", "checkpoint_format": checkpoint_format, **settings}


def fp8(block):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def method(matrix):
        grid = (matrix.shape[0] // block[0], matrix.shape[1] // block[1]) if block else ()
        scales = (1 + torch.rand(grid, generator=torch.manual_seed(2))) / 600
        codes = (matrix * 400).to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales.reshape(grid or (1, 1)), torch.float32)
        return {"weight": codes, "weight_scale_inv": scales, "activation_scale": torch.ones(())}, values

    return method, {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "static", "weight_block_size": block}


def compressed(preset, compression, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = rule = scheme.weights.model_copy(update=changes)
    compressor = BaseCompressor.get_value_from_registry(compression)

    def method(matrix):
        rows, columns = matrix.shape
        height, width = rule.block_structure or (rows if rule.strategy == "tensor" else 1, rule.group_size or columns)
        blocks = matrix.bfloat16().reshape(rows // height, height, columns // width, width)
        low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
        extra = {"weight_global_scale": generate_gparam(low.min(), high.max())} if "NVFP4" in preset else {}
        scales, zeros = calculate_qparams(low, high, rule, extra.get("weight_global_scale"))
        state = {"weight": matrix.bfloat16(), "weight_scale": scales, "weight_zero_point": zeros, **extra}
        stored = compressor.compress(state, scheme)
        # With float32 scales the library's product is exact. It rounds FP4's to BF16 in any case.
        widened = {} if "FP4" in preset or "MX" in preset else {"weight_scale": stored["weight_scale"].float()}
        return stored, compressor.decompress(stored | widened, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=compression, ignore=["lm_head"])
    return method, json.loads(config.model_dump_json())


def modelopt():
    """Its NVFP4 tensors are those of compressed-tensors under other names, with a global scale that multiplies."""
    theirs, _ = compressed("NVFP4A16", "nvfp4-pack-quantized")

    def method(matrix):
        stored, values = theirs(matrix)
        scales = {"weight_scale": stored["weight_scale"], "weight_scale_2": 1 / stored["weight_global_scale"][0]}
        return {"weight": stored["weight_packed"], "input_scale": torch.ones(()), **scales}, values

    return method, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


CASES = {
    "awq": partial(awq, 128),
    "awq-64": partial(awq, 64),
    "gptq": partial(gptq, 4, 128, sym=True),
    "gptq-32-v2": partial(gptq, 4, 32, checkpoint_format="gptq_v2"),
    "gptq-rows": partial(gptq, 4, -1, desc_act=True),
    "gptq-act-order": partial(gptq, 4, 128, desc_act=True),
    "gptq-8": partial(gptq, 8, 128),
    "fp8-blocks": partial(fp8, [128, 64]),
    "fp8-tensor": partial(fp8, None),
    "ct-w4a16": partial(compressed, "W4A16", "pack-quantized"),
    "ct-w4a16-asym-32": partial(compressed, "W4A16_ASYM", "pack-quantized", group_size=32),
    "ct-w4-bytes": partial(compressed, "W4A16_ASYM", "int-quantized"),
    "ct-w8a16": partial(compressed, "W8A16", "pack-quantized"),
    "ct-w8a8": partial(compressed, "W8A8", "int-quantized"),
    "ct-fp8": partial(compressed, "FP8", "float-quantized"),
    "ct-fp8-rows": partial(compressed, "FP8_DYNAMIC", "float-quantized"),
    "ct-fp8-blocks": partial(compressed, "FP8_BLOCK", "float-quantized"),
    "ct-mxfp8": partial(compressed, "MXFP8A16", "mxfp8-quantized"),
    "ct-nvfp4": partial(compressed, "NVFP4A16", "nvfp4-pack-quantized"),
    "ct-mxfp4": partial(compressed, "MXFP4A16", "mxfp4-pack-quantized"),
    "modelopt-nvfp4": modelopt,
}
