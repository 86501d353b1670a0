"""Refuses the ways of storing weights that cannot be loaded.

The readers describe any tensor that they find, and leave the refusal to this module. That lets an unsupported
architecture be reported first, so that nobody is sent to fetch another file of a model that cannot run anyway.
"""

from tokenmill.checkpoint import gguf, safetensors
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.errors import ModelError


def refuse_unsupported_storage(checkpoint: Checkpoint) -> None:
    # GPTQ, AWQ and their like keep packed integers in tensors that look ordinary, so only the config gives them away.
    if settings := checkpoint.config.get("quantization_config"):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        raise ModelError(
            f"{checkpoint.name} is quantised with {method or 'an unnamed method'}, which is not supported. "
            "Use the original model with --weights, or a GGUF file."
        )
    is_gguf = checkpoint.convention == "gguf"
    readable = gguf.READABLE_TYPES if is_gguf else safetensors.ITEM_BYTES
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype not in readable:
            remedy = (
                f"Use a file with these types only: {', '.join(readable)}."
                if is_gguf
                else "Use the model's F32, F16 or BF16 weights, or a GGUF file."
            )
            raise ModelError(
                f"{checkpoint.name} stores {name!r} as {tensor.dtype!r:.40}, which is not supported. {remedy}"
            )
