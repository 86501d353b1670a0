"""The mathematics of the ops, with no thought for speed."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.batch import NO_TOKEN, Batch
from tokenmill.ops.graph import Rotary, Routing, Scoring

Floats = NDArray[np.float32]

_erf = np.vectorize(math.erf, otypes=[np.float32])

ACTIVATIONS: dict[str | None, Callable[[Floats], Floats]] = {
    None: lambda x: x,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),  # A router divides by small ones, so they must be exact.
}


def gate(activation: str | None, gates: Floats, x: Floats) -> Floats:
    if activation != "clamped_swiglu":
        return ACTIVATIONS[activation](gates) * x
    gates = np.minimum(gates, 7)
    return np.asarray(gates * ACTIVATIONS["sigmoid"](1.702 * gates) * (x.clip(-7, 7) + 1))


def normalize(x: Floats, subtract_mean: bool, epsilon: float) -> Floats:
    centred = x - x.mean(-1, keepdims=True) if subtract_mean else x
    return np.asarray(centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + epsilon))


def rotate(heads: Floats, positions: NDArray[np.integer], rotary: Rotary) -> Floats:
    """`heads` is [tokens, heads, head_dim]. `positions` has one number for each token, or one for each of its pairs."""
    angles = positions.astype(np.float32).reshape(len(heads), 1, -1) * rotary.frequencies
    pairs = np.arange(len(rotary.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rotary.adjacent_pairs else (pairs, pairs + len(pairs))
    cosines, sines = np.cos(angles) * rotary.magnitude, np.sin(angles) * rotary.magnitude
    rotated = heads.copy()
    rotated[..., first] = heads[..., first] * cosines - heads[..., second] * sines
    rotated[..., second] = heads[..., second] * cosines + heads[..., first] * sines
    return rotated


def soft_cap(x: Floats, cap: float | None) -> Floats:
    return np.tanh(x / cap) * cap if cap else x


def softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def attend(
    queries: Floats,
    keys: Floats,
    values: Floats,
    scoring: Scoring,
    causal: bool,
    sinks: Floats | None = None,
    lookahead: NDArray[np.int32] | int = 0,
) -> Floats:
    """All are [tokens, heads, head_dim], already rotated; the queries belong to the last of the tokens."""
    distances = np.arange(len(keys)) - np.arange(len(keys) - len(queries), len(keys))[:, None]
    group = queries.shape[1] // keys.shape[1]
    keys, values = (np.repeat(each, group, axis=1).swapaxes(0, 1) for each in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * scoring.scale  # [heads, queries, tokens]
    if scoring.query_growth:
        (rate, period), positions = scoring.query_growth, -distances[:, :1]
        scores *= 1 + rate * np.log1p(positions // period, dtype=np.float32)
    scores = soft_cap(scores, scoring.soft_cap)
    if scoring.slopes is not None:
        scores -= scoring.slopes[:, None, None] * np.abs(distances).astype(np.float32)
    if scoring.distance_bias is not None:
        reach = scoring.distance_bias.shape[1] // 2
        scores += scoring.distance_bias[:, distances.clip(-reach, reach) + reach]
    hidden = (causal & (distances > np.reshape(lookahead, (-1, 1)))) | (np.abs(distances) >= (scoring.window or np.inf))
    scores = np.where(hidden, -np.inf, scores)
    if sinks is not None:
        scores = np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (*scores.shape[:2], 1))], axis=2)
    return np.asarray(softmax(scores)[:, :, : distances.shape[1]] @ values).swapaxes(0, 1)


def route(logits: Floats, routing: Routing, selection_bias: Floats | None) -> tuple[NDArray[np.int64], Floats]:
    """Gives each row's chosen experts and their weights, without the experts' own scales."""
    scores = ACTIVATIONS["sigmoid"](logits) if routing.sigmoid else softmax(logits)
    # Logits rank as their scores do, and do not tie where those are rounded to 0 or 1.
    is_plain = selection_bias is None and routing.groups == 1
    merits = logits if is_plain else scores + (0 if selection_bias is None else selection_bias)
    if routing.groups > 1:
        grouped = merits.reshape(len(merits), routing.groups, merits.shape[1] // routing.groups)
        losers = rank(np.sort(grouped, axis=2)[:, :, -2:].sum(2))[:, routing.top_groups :]
        grouped[np.arange(len(merits))[:, None], losers] = -np.inf
    chosen = rank(merits)[:, : routing.top_k]
    weights = np.take_along_axis(scores, chosen, axis=1)
    if routing.renormalize:
        weights /= weights.sum(1, keepdims=True) + 1e-20  # Sigmoids can all be 0.
    return chosen, weights * routing.scale


def rank(logits: Floats) -> NDArray[np.int64]:
    return np.argsort(-logits, kind="stable")


def adjust(logits: Floats, batch: Batch) -> Floats:
    """[outputs, vocabulary], as `tokenmill.ops.batch.ADJUSTMENT` and the batch's masks describe."""
    adjusted, changes = logits.copy(), batch.adjustments
    places = changes["output"], changes["token"]
    old = logits[places]
    adjusted[places] = np.where(old > 0, old / changes["repetition"], old * changes["repetition"]) + changes["shift"]
    for output, mask in zip(batch.masked_outputs, batch.masks, strict=True):
        adjusted[output, np.unpackbits(mask.view(np.uint8), count=logits.shape[1], bitorder="little") == 0] = -np.inf
    return adjusted


def sample_token(logits: Floats, params: np.void) -> int:
    """As `tokenmill.ops.batch.SAMPLING_ROW` describes."""
    if params["given_token"] >= 0:
        return int(params["given_token"])
    if logits.max() == -np.inf:
        return NO_TOKEN
    kept = rank(logits)[: params["top_k"] or None]
    if params["temperature"] == 0:
        return int(kept[0])
    weights = np.exp((logits.astype(np.float64) - logits.max()) / params["temperature"])
    mass = np.cumsum(weights[kept])
    kept = np.sort(kept[: np.searchsorted(mass, params["top_p"] * mass[-1]) + 1])
    kept = kept[weights[kept] >= params["min_p"]]
    mass = np.cumsum(weights[kept])
    return int(kept[np.searchsorted(mass, params["uniform"] * mass[-1], side="right")])


def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
