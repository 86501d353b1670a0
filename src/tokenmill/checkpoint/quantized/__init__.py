"""Presents each quantised matrix whose codes and scales lie in separate tensors as one tensor. Internal.

The result has the name and the shape that the matrix has in a checkpoint of floats, and a type from tokenmill.quant, so
nothing above this package knows one quantiser from another. Only headers are read here.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.quantized.compressed_tensors import join_compressed_tensors
from tokenmill.checkpoint.quantized.float_methods import join_fp8, join_gguf_scales, join_modelopt, join_mxfp4
from tokenmill.checkpoint.quantized.integer_methods import join_awq, join_gptq
from tokenmill.checkpoint.quantized.table import Settings, TensorTable, UnsupportedError

# Each method checks its settings, replaces its tensors in the table, and returns what the settings declare.
_METHODS = {
    "fp8": join_fp8,
    "mxfp4": join_mxfp4,
    "awq": join_awq,
    "gptq": join_gptq,
    "compressed-tensors": join_compressed_tensors,
    "modelopt": join_modelopt,
}
_REMEDY = "Use the original model with --weights, or a GGUF file."


def join_quantized_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """Notes the reason in the checkpoint if it cannot. Raising would hide an unsupported architecture."""
    table, method = TensorTable(checkpoint.tensors), "NVFP4"
    try:
        if checkpoint.convention == "gguf":
            join_gguf_scales(table, checkpoint.architecture)
            return replace(checkpoint, tensors=table.tensors)
        if not (given := _quantization_config(checkpoint.config)):
            return checkpoint
        settings = Settings(given if isinstance(given, dict) else {})
        method = f"{settings.get('quant_method') or 'an unnamed method'!s:.40}"
        if (join := _METHODS.get(method.lower())) is None:
            reason = f"{checkpoint.name} is quantised with {method}, which is not supported."
            known = f"The methods that are read are {', '.join(_METHODS)}."
            return replace(checkpoint, unsupported_quantization=f"{reason} {known} {_REMEDY}")
        quantization = join(table, settings)
    except UnsupportedError as error:
        reason = f"{checkpoint.name} is quantised with {method} in a way that is not supported: {error}."
        return replace(checkpoint, unsupported_quantization=f"{reason} {_REMEDY}")
    return replace(checkpoint, tensors=table.tensors, quantization=quantization)


def _quantization_config(config: Mapping[str, Any]) -> object:
    """A multimodal model may keep it with its text model, and early compressed-tensors files have another key."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, dict) else None
    return config.get("quantization_config") or nested or config.get("compression_config")
