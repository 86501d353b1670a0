"""The frequencies of rotary positions. They are fixed at load, so a token's key never depends on what follows it."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Rotary
from tokenmill.spec.schema import Blocks

Frequencies = NDArray[np.floating]


def plain_rotary(blocks: Blocks, theta: float) -> Rotary:
    # Rounded to float32 at the same points as in transformers: a position in the thousands magnifies the last bit.
    exponents = np.arange(0, blocks.rope_dim, 2, dtype=np.float32) / np.float32(blocks.rope_dim)
    periods = (float(theta) ** exponents.astype(np.float64)).astype(np.float32)
    return Rotary(np.divide(1, periods, dtype=np.float32), blocks.rope_pairs == "adjacent")


def scaled_rotary(blocks: Blocks, tensors: TensorFinder, context: int) -> Rotary:
    """`context` is the longest sequence to be served, by which LongRoPE chooses its factors."""
    plain = plain_rotary(blocks, blocks.rope_theta)
    frequencies: Frequencies = plain.frequencies
    factor = blocks.rope_factor or blocks.trained_context / blocks.rope_original_context
    stretch, magnitude = math.log(max(factor, 1)), 1.0
    match blocks.rope_rule:
        case "linear":
            frequencies = frequencies / factor
        case "llama3" | "yarn":
            kept = _kept_by_yarn(blocks) if blocks.rope_rule == "yarn" else _kept_by_llama3(frequencies, blocks)
            frequencies = frequencies * (kept + (1 - kept) / factor)
            magnitude = 1 + 0.1 * stretch if blocks.rope_rule == "yarn" else 1.0
        case "longrope":
            short, long = _longrope_factors(blocks, tensors)
            frequencies = frequencies / (long if context > blocks.rope_original_context else short)
            magnitude = math.sqrt(1 + stretch / math.log(blocks.rope_original_context))
    if blocks.rope_stored_factors and blocks.rope_rule != "longrope":
        frequencies = frequencies / tensors.values("rope_factors", len(frequencies))
    return Rotary(frequencies.astype(np.float32), plain.adjacent_pairs, blocks.rope_magnitude or magnitude)


def _kept_by_llama3(frequencies: Frequencies, blocks: Blocks) -> Frequencies:
    """Waves that turn few times in the original context are slowed, quick ones kept, and the others blended."""
    turns = blocks.rope_original_context * frequencies / (2 * np.pi)
    return np.asarray(np.interp(turns, [blocks.rope_low_frequency_factor, blocks.rope_high_frequency_factor], [0, 1]))


def _kept_by_yarn(blocks: Blocks) -> Frequencies:
    """As Llama 3 does, but blended evenly over the pairs of dimensions rather than over the turns."""

    def pair_that_turns(times: float) -> float:
        return blocks.rope_dim / 2 * math.log(blocks.rope_original_context / (2 * math.pi * times), blocks.rope_theta)

    first = max(math.floor(pair_that_turns(blocks.rope_beta_fast)), 0)
    last = min(math.ceil(pair_that_turns(blocks.rope_beta_slow)), blocks.rope_dim - 1)
    return np.asarray(1 - np.clip((np.arange(blocks.rope_dim // 2) - first) / (last - first or 0.001), 0, 1))


def _longrope_factors(blocks: Blocks, tensors: TensorFinder) -> list[Frequencies]:
    if blocks.rope_stored_factors:
        return [tensors.values(f"rope_{kind}_factors", blocks.rope_dim // 2) for kind in ("short", "long")]
    return [np.array(factors, np.float32) for factors in (blocks.rope_short_factors, blocks.rope_long_factors)]
