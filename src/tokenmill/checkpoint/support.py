"""Refuses the ways of storing weights that cannot be loaded.

The readers describe any tensor that they find, and leave the refusal to this module. That lets an unsupported
architecture be reported first, so that nobody is sent to fetch another file of a model that cannot run anyway.
"""

from tokenmill.checkpoint import gguf
from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.errors import ModelError
from tokenmill.quant import STORED_TYPES

# Beside their weights, checkpoints hold masks and position ids, which nobody reads but which must not be refused.
_BOOKKEEPING_TYPES = ("I64", "I32", "I16", "I8", "U8", "BOOL")


def refuse_unsupported_storage(checkpoint: Checkpoint) -> None:
    if checkpoint.unsupported_quantization:
        raise ModelError(checkpoint.unsupported_quantization)
    is_gguf = checkpoint.convention == "gguf"
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype not in STORED_TYPES and (is_gguf or tensor.dtype not in _BOOKKEEPING_TYPES):
            remedy = (
                f"Use a file with these types only: {', '.join(gguf.READABLE_TYPES)}."
                if is_gguf
                else "Use the model's F32, F16 or BF16 weights, or a GGUF file."
            )
            raise ModelError(
                f"{checkpoint.name} stores {name!r} as {tensor.dtype!r:.40}, which is not supported. {remedy}"
            )
