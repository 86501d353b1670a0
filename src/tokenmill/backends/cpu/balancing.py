"""Evens out the channels of queries and keys, so that a Q16 cache spends its bits where they count.

Q16 rounds all channels of a key in steps of one size. Where the norm before attention gives a few channels of the key a
huge gain, and those of the query a tiny one, as Qwen3's does, the other channels would be rounded coarsely for nothing.
Dividing a channel of the key by a power of two and multiplying that of the query by it changes no bit of their product.
"""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.cpu.loading import read_vector
from tokenmill.ops.graph import Attention, Graph, Norm, Rotary

_MAX_EXPONENT = 12  # A gain of 0 would ask for an infinite factor.


def balancing_factors(graph: Graph) -> dict[Norm, NDArray[np.float32]]:
    """Gives what to multiply the gains of the queries' and keys' norms by. Such a norm feeds nothing but attention."""
    norms = {op.outputs[0]: op for op in graph.ops if isinstance(op, Norm) and op.gain and not op.bias}
    readers = defaultdict[int, list[Attention]](list)  # Later layers may share the keys of the first.
    for op in graph.ops:
        if isinstance(op, Attention) and op.causal:
            readers[op.layer].append(op)

    factors: dict[Norm, NDArray[np.float32]] = {}
    for first, *others in readers.values():
        values = [*first.inputs[1:2], *(op.inputs[0] for op in (first, *others))]
        found = [norms[value] for value in values if value in norms]
        if first.has_own_keys and len(set(found)) == len(values) and all(_is_per_head(n, first) for n in found):
            key, *queries = found
            key_gain, query_gain = (_pair_gains(norm, first.scoring.rotary) for norm in (key, queries[0]))
            exponents = np.rint((np.log2(key_gain) - np.log2(query_gain)) / 2).clip(-_MAX_EXPONENT, _MAX_EXPONENT)
            factor = np.ldexp(np.float32(1), exponents.astype(np.int32))
            factors |= {key: 1 / factor} | dict.fromkeys(queries, factor)
    return factors


def _is_per_head(norm: Norm, attention: Attention) -> bool:
    return norm.gain is not None and norm.gain.size == attention.head_dim


def _pair_gains(norm: Norm, rotary: Rotary | None) -> NDArray[np.float32]:
    """Two channels that turn into each other must share a factor, so both count as the larger."""
    gains: NDArray[np.float32] = np.nan_to_num(np.abs(read_vector(norm.gain))) + np.finfo(np.float32).tiny
    if rotary:
        turning = gains[: 2 * len(rotary.frequencies)]
        pairs = turning.reshape(-1, 2).T if rotary.adjacent_pairs else turning.reshape(2, -1)
        pairs[:] = pairs.max(axis=0)
    return gains
