"""Turns a vector for each token into one embedding."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.sentence_transformers import Pipeline

Floats = NDArray[np.float32]

_LEAST_NORM = 1e-12


def _weighted_mean(rows: Floats) -> Floats:
    weights = np.arange(1, len(rows) + 1, dtype=np.float32)
    mean: Floats = (rows * weights[:, None]).sum(0) / weights.sum()
    return mean


_POOLS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows: rows[-1],
}


def pool(pipeline: Pipeline, dimensions: int | None, rows: Floats) -> Floats:
    """Pools and projects the rows, and keeps the first `dimensions` values. Any normalisation comes after that cut."""
    vector = np.concatenate([_POOLS[mode](rows) for mode in pipeline.pooling])
    for layer in pipeline.dense:
        vector = np.einsum("ij,j->i", layer.matrix, vector)  # BLAS would start threads, and its bits depend on them.
        if layer.bias is not None:
            vector += layer.bias
        if layer.has_tanh:
            vector = np.tanh(vector)
    vector = vector[:dimensions]
    if pipeline.normalize:
        vector /= max(np.sqrt(np.square(vector).sum()), _LEAST_NORM)
    return vector
