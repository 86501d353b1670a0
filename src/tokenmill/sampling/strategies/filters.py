"""Filters decide which candidates may be sampled. They take probabilities in falling order, and keep at least one.

They work on lists rather than arrays. There are only a few dozen values, and after a step has flushed the processor's
caches, each NumPy call costs more than a loop over them.
"""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

Probabilities = list[float]
Indices = Sequence[int]

_FLAT_CURVE = 1e-6  # Below this total curvature, tail-free sampling sees no tail.


def top_k(p: Probabilities, count: int) -> Indices:
    return range(min(max(count, 1), len(p)))


def top_p(p: Probabilities, mass: float, min_k: int, max_k: int) -> Indices:
    """Keeps the shortest prefix that holds `mass`, within the two bounds."""
    needed = bisect_left(list(accumulate(p)), mass) + 1
    return top_k(p, min(max(needed, min_k), max_k))


def min_p(p: Probabilities, fraction: float) -> Indices:
    return _at_least(p, fraction * p[0])


def tail_free(p: Probabilities, z: float) -> Indices:
    """Stops once `z` of the curve's curvature has passed. As in Inferflow, the first token's does not count."""
    curvature = [abs(before - 2 * here + after) for before, here, after in zip(p, p[1:], p[2:], strict=False)]
    if sum(curvature) <= _FLAT_CURVE:
        curvature = [1.0] * len(curvature)
    return top_k(p, 1 + bisect_right(list(accumulate(curvature[1:])), z * sum(curvature)))


def typical(p: Probabilities, mass: float) -> Indices:
    """Keeps the tokens whose surprise is nearest the entropy. As in Inferflow, the first one's mass does not count."""
    surprises = [-math.log(each or sys.float_info.min) for each in p]  # A probability may have underflowed.
    entropy = sum(each * surprise for each, surprise in zip(p, surprises, strict=True))
    order = sorted(range(len(p)), key=lambda index: abs(surprises[index] - entropy))
    return order[: 1 + bisect_right(list(accumulate(p[index] for index in order[1:])), mass)]


def at_most_surprising(p: Probabilities, bits: float) -> Indices:
    return _at_least(p, 2.0 ** -max(bits, 0.0))


def _at_least(p: Probabilities, floor: float) -> Indices:
    return top_k(p, bisect_right(p, -floor, key=float.__neg__))
