"""Joins the tensors of the methods that store FP8 or FP4 weights."""

from tokenmill.checkpoint.quantized.joined import fp8_matrix, mxfp4_matrix, nvfp4_matrix, with_global_scale
from tokenmill.checkpoint.quantized.table import SCALE_TYPES, Settings, TensorTable, misshapen
from tokenmill.types.tensor import Quantization


def join_fp8(table: TensorTable, settings: Settings) -> Quantization:
    """Reads the format of DeepSeek, Qwen and Mistral, and vLLM's older one with a scale for each matrix."""
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    table.drop_activation_scales()
    join_fp8_matrices(table, settings.block_size("weight_block_size"))
    return Quantization("FP8")


def join_fp8_matrices(table: TensorTable, block: tuple[int, int] | None) -> None:
    """Every FP8 tensor that is still in the table must be a matrix with scales."""
    for name in table.stems("", "F8_E4M3"):
        # Despite its name, `scale_inv` is a factor too.
        scales_name = f"{name}_scale" if f"{name}_scale" in table.tensors else f"{name}_scale_inv"
        codes, scales = table.take(name, ["F8_E4M3"]), table.take(scales_name, [*SCALE_TYPES, "F8_E8M0", "U8"])
        table.put(name, fp8_matrix(scales_name, codes, scales, block))


def join_mxfp4(table: TensorTable, settings: Settings) -> Quantization:
    """Reads gpt-oss's experts. The result is [experts, outputs, inputs], unlike the same tensor in a BF16 file."""
    for name in table.stems("_blocks"):
        scales = table.take(f"{name}_scales", ["U8"])
        if len(scales.shape) < 2:
            raise misshapen(f"{name}_scales", scales)
        table.put(name, mxfp4_matrix(table.take(f"{name}_blocks", ["U8"], (*scales.shape, 16)), scales))
    return Quantization("MXFP4", experts_only=True)


def join_modelopt(table: TensorTable, settings: Settings) -> Quantization:
    """Reads NVIDIA's Model Optimizer checkpoints."""
    algorithm = settings.choice("quant_algo", ["fp8", "nvfp4"])
    table.drop_activation_scales()
    for name in table.stems("_scale_2"):
        join_nvfp4(table, name, name, f"{name}_scale_2", divides=False)
    join_fp8_matrices(table, None)
    return Quantization("FP8" if algorithm == "fp8" else "NVFP4_SCALED")


def join_nvfp4(table: TensorTable, name: str, codes_name: str, global_name: str, *, divides: bool) -> None:
    scales = table.take(f"{name}_scale", ["F8_E4M3"], (None, None))
    codes = table.take(codes_name, ["U8"], (scales.shape[0], 8 * scales.shape[1]))
    scale = table.take(global_name, SCALE_TYPES)
    table.put(name, with_global_scale(global_name, nvfp4_matrix(name, codes, scales), scale, divides=divides))


def join_gguf_scales(table: TensorTable, architecture: str) -> None:
    """llama.cpp's converter keeps the global scale of an NVFP4 matrix in a tensor beside it."""
    for stem in table.stems(".weight", "NVFP4"):
        table.tensors.pop(f"{stem}.input_scale", None)
        # Gemma 4 has a scale of that name whatever the type of its weights, so it is the model that applies it.
        if architecture == "gemma4" and stem.endswith("ffn_down_exps"):
            continue
        if scale := table.take_if_present(f"{stem}.scale", SCALE_TYPES):
            matrix = table.take(f"{stem}.weight", ["NVFP4"])
            table.put(f"{stem}.weight", with_global_scale(f"{stem}.scale", matrix, scale))
