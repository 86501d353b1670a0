"""How a stack of layers knows where its tokens are: by a table added to them, or in how attention scores them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.rotary import plain_rotary, scaled_rotary
from tokenmill.model.tensors import TensorFinder
from tokenmill.model.views import Computed
from tokenmill.ops.graph import Rotary, Scoring
from tokenmill.ops.weights import Weight
from tokenmill.spec.layers import LayerSpec
from tokenmill.spec.schema import ModelConfig

_HIDING_BIAS = -1e30  # It is finite, so that a span of hidden keys gives no NaN.


def position_table(config: ModelConfig, tensors: TensorFinder) -> Weight | None:
    shape = (config.trained_context + config.position_offset, config.width)
    if config.positions == "learned":
        return tensors.weight("position_embedding", None, *shape)
    if not config.positions.startswith("sinusoidal"):
        return None
    half = config.width // 2
    step = math.log(10000) / (half if config.positions == "sinusoidal_even" else half - 1)

    def waves(start: int, stop: int) -> NDArray[np.floating]:
        frequencies = np.exp(np.arange(half, dtype=np.float32) * -step)
        angles = np.outer(np.arange(start, stop, dtype=np.float32), frequencies)
        return np.hstack([np.sin(angles), np.cos(angles)])

    return Weight("position_embedding", None, shape, Computed(shape, waves))


def layer_scorings(
    config: ModelConfig, tensors: TensorFinder, layers: Sequence[LayerSpec], context: int, causal: bool
) -> list[Scoring]:
    rotary = config.positions == "rotary"
    full = Scoring(
        config.attention_scale,
        rotary=scaled_rotary(config, tensors, context) if rotary else None,
        soft_cap=config.attention_soft_cap,
        slopes=_alibi_slopes(config.heads) if config.positions == "alibi" else None,
        distance_bias=_distance_bias(config, tensors, causal),
        query_growth=(config.query_growth, config.rope_original_context) if config.query_growth else None,
    )
    windowed = replace(full, window=config.window)
    if rotary and config.window and config.rope_window_theta:
        windowed = replace(windowed, rotary=plain_rotary(config, config.rope_window_theta, config.rope_window_dim))
    scorings = ((windowed if layer.window else full, layer.is_rotated) for layer in layers)
    return [scoring if is_rotated else replace(scoring, rotary=None) for scoring, is_rotated in scorings]


def for_images(scoring: Scoring, config: ModelConfig) -> Scoring:
    """Lets an image's tokens turn by their rows and columns, and see each other, as far as the family does so."""
    if scoring.rotary and (config.rope_row_pairs or config.rope_column_pairs):
        turned = (0, config.rope_row_pairs, config.rope_column_pairs)
        axes = tuple(pair % 3 if pair // 3 < turned[pair % 3] else 0 for pair in range(len(scoring.rotary.frequencies)))
        scoring = replace(scoring, rotary=_with_axes(scoring.rotary, axes))
    is_windowed = config.image_lookahead == "windowed" and scoring.window is not None
    return replace(scoring, looks_ahead=config.image_lookahead == "all" or is_windowed)


@lru_cache(maxsize=1)
def _with_axes(rotary: Rotary, axes: tuple[int, ...]) -> Rotary:
    """Layers that share a Rotary also share its table of angles in each step, so they must go on sharing one."""
    return replace(rotary, axes=axes)


def _alibi_slopes(heads: int) -> NDArray[np.float32]:
    """A geometric series for the largest power of two; the other heads take the slopes halfway between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.asarray(2 ** (-8 * steps / whole), np.float32)


def _distance_bias(config: ModelConfig, tensors: TensorFinder, causal: bool) -> NDArray[np.float32] | None:
    if config.causal_encoder:  # Attention without a cache looks both ways, so a bias must hide the later keys.
        return np.tile(np.array([0, 0, _HIDING_BIAS], np.float32), (config.heads, 1))
    return _bucket_bias(config, tensors, causal) if config.positions == "relative" or config.relative_bias else None


def _bucket_bias(config: ModelConfig, tensors: TensorFinder, causal: bool) -> NDArray[np.float32]:
    """T5's buckets: one for each near distance, then ever wider ones. An encoder gives half of them to later keys."""
    reach = config.relative_max_distance
    distances = np.arange(-reach, reach + 1)
    count = config.relative_buckets if causal else config.relative_buckets // 2
    near, gaps = count // 2, np.abs(distances)
    # In float32, as in training: some distances lie exactly on the edge of a bucket.
    share = np.log(np.maximum(gaps, near).astype(np.float32) / near) / math.log(reach / near)
    buckets = np.where(gaps < near, gaps, np.minimum(near + (share * (count - near)).astype(int), count - 1))
    if not causal:
        buckets += count * (distances > 0)
    return np.ascontiguousarray(tensors.values("relative_positions", config.relative_buckets, config.heads)[buckets].T)
