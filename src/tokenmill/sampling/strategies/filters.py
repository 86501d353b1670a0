"""Which candidates stay in the draw. Probabilities come in falling order; each filter keeps at least one index.

Lists, not arrays: there are a few dozen values, and after a step has flushed the caches each NumPy call costs more than
a loop over them.
"""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

Probabilities = list[float]
Indices = Sequence[int]

_FLAT_CURVE = 1e-6  # total curvature below which tail-free sampling sees no tail


def top_k(p: Probabilities, count: int) -> Indices:
    return range(min(max(count, 1), len(p)))


def top_p(p: Probabilities, mass: float, min_k: int, max_k: int) -> Indices:
    """The shortest prefix that holds `mass`, within the two bounds."""
    needed = bisect_left(list(accumulate(p)), mass) + 1
    return top_k(p, min(max(needed, min_k), max_k))


def min_p(p: Probabilities, share: float) -> Indices:
    return _at_least(p, share * p[0])


def tail_free(p: Probabilities, z: float) -> Indices:
    """Stops once `z` of the curve's curvature has passed. As in Inferflow, the first token's does not count."""
    curvature = [abs(before - 2 * here + after) for before, here, after in zip(p, p[1:], p[2:], strict=False)]
    if sum(curvature) <= _FLAT_CURVE:
        curvature = [1.0] * len(curvature)
    return top_k(p, 1 + bisect_right(list(accumulate(curvature[1:])), z * sum(curvature)))


def typical(p: Probabilities, mass: float) -> Indices:
    """The tokens whose surprise is nearest to the entropy. As in Inferflow, the nearest one's mass does not count."""
    surprises = [-math.log(each or sys.float_info.min) for each in p]  # a probability may have underflowed
    entropy = sum(each * surprise for each, surprise in zip(p, surprises, strict=True))
    order = sorted(range(len(p)), key=lambda index: abs(surprises[index] - entropy))
    return order[: 1 + bisect_right(list(accumulate(p[index] for index in order[1:])), mass)]


def at_most_surprising(p: Probabilities, bits: float) -> Indices:
    return _at_least(p, 2.0 ** -max(bits, 0.0))


def _at_least(p: Probabilities, floor: float) -> Indices:
    return top_k(p, bisect_right(p, -floor, key=float.__neg__))
