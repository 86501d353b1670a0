"""The frequencies of rotary positions. They are fixed at load, so a token's key never depends on what follows it."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Rotary
from tokenmill.quant import dequantize
from tokenmill.spec import ModelSpec
from tokenmill.spec.schema import Blocks


def rotary_for(spec: ModelSpec, tensors: TensorFinder) -> Rotary | None:
    blocks = spec.blocks
    if blocks.positions != "rotary":
        return None
    # Rounded to float32 at the same points as in transformers: a position in the thousands magnifies the last bit.
    exponents = np.arange(0, spec.rope_dim, 2, dtype=np.float32) / np.float32(spec.rope_dim)
    frequencies = 1 / (float(blocks.rope_theta) ** exponents.astype(np.float64)).astype(np.float32)
    if blocks.rope_rule == "linear":
        frequencies = frequencies / blocks.rope_factor
    elif blocks.rope_rule == "llama3":
        frequencies = _slow_long_waves(frequencies, blocks)
    if blocks.rope_stored_factors and (factors := tensors.weight("rope_factors", None, len(frequencies)).tensor):
        frequencies = frequencies / dequantize(factors.read_rows(0, 1), factors.dtype)[0]
    return Rotary(frequencies.astype(np.float32), blocks.rope_pairs == "adjacent")


def _slow_long_waves(frequencies: NDArray[np.floating], blocks: Blocks) -> NDArray[np.floating]:
    """Llama 3's rule: waves that turn few times in the original context are slowed, quick ones kept, others blended."""
    turns = blocks.rope_original_context * frequencies / (2 * np.pi)
    kept = np.interp(turns, [blocks.rope_low_frequency_factor, blocks.rope_high_frequency_factor], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / blocks.rope_factor))
