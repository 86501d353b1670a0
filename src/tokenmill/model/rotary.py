"""The frequencies of rotary positions. They are fixed at load, so a token's key never depends on what follows it."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Rotary
from tokenmill.spec.schema import ModelConfig

Frequencies = NDArray[np.floating]


def plain_rotary(config: ModelConfig, theta: float, dimensions: int) -> Rotary:
    # Rounded to float32 at the same points as in transformers: a position in the thousands magnifies the last bit.
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    periods = (float(theta) ** exponents.astype(np.float64)).astype(np.float32)
    return Rotary(np.divide(1, periods, dtype=np.float32), config.rope_pairs == "adjacent")


def scaled_rotary(config: ModelConfig, tensors: TensorFinder, context: int) -> Rotary:
    """`context` is the longest sequence to be served, by which LongRoPE chooses its factors."""
    plain = plain_rotary(config, config.rope_theta, config.rope_dim)
    frequencies: Frequencies = plain.frequencies
    factor = config.rope_factor or config.trained_context / config.rope_original_context
    stretch, magnitude = math.log(max(factor, 1)), 1.0
    match config.rope_rule:
        case "linear":
            frequencies = frequencies / factor
        case "llama3" | "yarn":
            kept = _kept_by_yarn(config) if config.rope_rule == "yarn" else _kept_by_llama3(frequencies, config)
            frequencies = frequencies * (kept + (1 - kept) / factor)
            magnitude = 1 + 0.1 * stretch if config.rope_rule == "yarn" else 1.0
        case "proportional":
            is_turned = np.arange(len(frequencies)) < int(config.rope_proportion * len(frequencies))
            frequencies = np.where(is_turned, frequencies, 0) / (config.rope_factor or 1)
        case "longrope":
            short, long = _longrope_factors(config, tensors)
            frequencies = frequencies / (long if context > config.rope_original_context else short)
            magnitude = math.sqrt(1 + stretch / math.log(config.rope_original_context))
    if config.rope_stored_factors and config.rope_rule != "longrope":
        frequencies = frequencies / tensors.values("rope_factors", len(frequencies))
    return Rotary(frequencies.astype(np.float32), plain.adjacent_pairs, config.rope_magnitude or magnitude)


def _kept_by_llama3(frequencies: Frequencies, config: ModelConfig) -> Frequencies:
    """Waves that turn few times in the original context are slowed, quick ones kept, and the others blended."""
    turns = config.rope_original_context * frequencies / (2 * np.pi)
    return np.asarray(np.interp(turns, [config.rope_low_frequency_factor, config.rope_high_frequency_factor], [0, 1]))


def _kept_by_yarn(config: ModelConfig) -> Frequencies:
    """As Llama 3 does, but blended evenly over the pairs of dimensions rather than over the turns."""

    def pair_that_turns(times: float) -> float:
        return config.rope_dim / 2 * math.log(config.rope_original_context / (2 * math.pi * times), config.rope_theta)

    first, last = pair_that_turns(config.rope_beta_fast), pair_that_turns(config.rope_beta_slow)
    if config.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.rope_dim - 1)
    return np.asarray(1 - np.clip((np.arange(config.rope_dim // 2) - first) / (last - first or 0.001), 0, 1))


def _longrope_factors(config: ModelConfig, tensors: TensorFinder) -> list[Frequencies]:
    if config.rope_stored_factors:
        return [tensors.values(f"rope_{kind}_factors", config.rope_dim // 2) for kind in ("short", "long")]
    return [np.array(factors, np.float32) for factors in (config.rope_short_factors, config.rope_long_factors)]
