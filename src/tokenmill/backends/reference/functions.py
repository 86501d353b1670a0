"""The mathematics of the ops, with no thought for speed."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.graph import Rotary

Floats = NDArray[np.float32]

_erf = np.vectorize(math.erf, otypes=[np.float32])

ACTIVATIONS: dict[str | None, Callable[[Floats], Floats]] = {
    None: lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


def normalize(x: Floats, subtract_mean: bool, epsilon: float) -> Floats:
    centred = x - x.mean(-1, keepdims=True) if subtract_mean else x
    return np.asarray(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon))


def rotate(heads: Floats, positions: NDArray[np.int64], rotary: Rotary) -> Floats:
    """`heads` is [tokens, heads, head_dim]."""
    angles = positions.astype(np.float32)[:, None, None] * rotary.frequencies
    pairs = np.arange(len(rotary.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rotary.adjacent_pairs else (pairs, pairs + len(pairs))
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * np.cos(angles) - heads[..., second] * np.sin(angles)
    rotated[..., second] = heads[..., second] * np.cos(angles) + heads[..., first] * np.sin(angles)
    return rotated


def attend(queries: Floats, keys: Floats, values: Floats, scale: float) -> Floats:
    """All are [tokens, heads, head_dim]; the queries belong to the last of the tokens."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(each, group, axis=1).swapaxes(0, 1) for each in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * scale  # [heads, queries, tokens]
    _, num_queries, num_tokens = scores.shape
    scores = np.where(np.tri(num_queries, num_tokens, num_tokens - num_queries, bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1)


def rank(logits: Floats) -> NDArray[np.int64]:
    return np.argsort(-logits, kind="stable")


def draw_token(logits: Floats, draw: np.void) -> int:
    """As `tokenmill.ops.batch.DRAW` describes."""
    if draw["given_token"] >= 0:
        return int(draw["given_token"])
    kept = rank(logits)[: draw["top_k"] or None]
    if draw["temperature"] == 0:
        return int(kept[0])
    weights = np.exp((logits.astype(np.float64) - logits.max()) / draw["temperature"])
    mass = np.cumsum(weights[kept])
    kept = np.sort(kept[: np.searchsorted(mass, draw["top_p"] * mass[-1]) + 1])
    mass = np.cumsum(weights[kept])
    return int(kept[np.searchsorted(mass, draw["uniform"] * mass[-1], side="right")])


def log_probability(logits: Floats, token: int) -> float:
    shifted = logits.astype(np.float64) - logits.max()
    return float(shifted[token] - np.log(np.exp(shifted).sum()))
