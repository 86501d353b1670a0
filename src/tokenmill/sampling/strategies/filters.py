"""Which candidates stay in the draw. Probabilities come in falling order; each filter keeps at least one index."""

import numpy as np
from numpy.typing import NDArray

Probabilities = NDArray[np.float64]
Indices = NDArray[np.intp]

_FLAT_CURVE = 1e-6  # total curvature below which tail-free sampling sees no tail
_SMALLEST = np.finfo(np.float64).tiny  # keeps the logarithm of an underflowed probability finite


def top_k(p: Probabilities, count: int) -> Indices:
    return np.arange(min(max(count, 1), len(p)))


def top_p(p: Probabilities, mass: float, min_k: int, max_k: int) -> Indices:
    """The shortest prefix that holds `mass`, within the two bounds."""
    needed = int(p.cumsum().searchsorted(mass)) + 1
    return top_k(p, min(max(needed, min_k), max_k))


def min_p(p: Probabilities, share: float) -> Indices:
    return np.flatnonzero(p >= share * p[0])


def tail_free(p: Probabilities, z: float) -> Indices:
    """Stops once `z` of the curve's curvature has passed. As in Inferflow, the first token's does not count."""
    curvature = np.abs(p[:-2] - 2 * p[1:-1] + p[2:])
    if curvature.sum() <= _FLAT_CURVE:
        curvature = np.ones_like(curvature)
    passed = curvature[1:].cumsum()
    return top_k(p, 1 + int(passed.searchsorted(z * curvature.sum(), side="right")))


def typical(p: Probabilities, mass: float) -> Indices:
    """The tokens whose surprise is nearest to the entropy. As in Inferflow, the nearest one's mass does not count."""
    surprise = -np.log(np.maximum(p, _SMALLEST))
    order: Indices = np.abs(surprise - (p * surprise).sum()).argsort(kind="stable")
    return order[: 1 + int(p[order[1:]].cumsum().searchsorted(mass, side="right"))]


def at_most_surprising(p: Probabilities, bits: float) -> Indices:
    return top_k(p, int(np.count_nonzero(p >= 2.0 ** -max(bits, 0.0))))
