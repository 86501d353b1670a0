"""The ops with a recurrent state, one token at a time."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tokenmill.backends.reference.functions import ACTIVATIONS, Floats
from tokenmill.ops.cache import JOURNAL_TOKENS
from tokenmill.ops.graph import Convolution, Recurrence
from tokenmill.ops.weights import Weight


@dataclass(frozen=True)
class SequenceState:
    """One op's state for one chunk. Batch.states describes `settled` and `to_settle`."""

    floats: Floats
    first: int
    settled: int
    to_settle: int
    snapshots: Mapping[int, Floats]  # Each is to get the state after so many tokens.


def convolve(op: Convolution, weights: Mapping[Weight, Floats], state: SequenceState, x: Floats) -> Floats:
    (length, _), width, end = op.ring_shape, x.shape[1], state.first + len(x)
    ring = state.floats.reshape(op.ring_shape)[:, :width]
    earlier = ring.copy()

    def inputs(positions: range) -> Floats:
        rows = [x[at - state.first] if at >= state.first else earlier[at % length] for at in positions]
        return np.where(np.array(positions)[:, None] < 0, 0, np.reshape(rows, (len(positions), width)))

    for tokens, snapshot in state.snapshots.items():
        latest = range(tokens - op.taps + 1, tokens)
        snapshot.reshape(op.ring_shape)[[at % length for at in latest], :width] = inputs(latest)
    for position in range(state.first, end):
        ring[position % length] = x[position - state.first]
    kernel = weights[op.kernel].reshape(width, op.taps).T
    sums = np.stack([(kernel * inputs(range(at + 1 - op.taps, at + 1))).sum(0) for at in range(state.first, end)])
    return ACTIVATIONS[op.activation](sums + weights[op.bias] if op.bias else sums)


def recur(op: Recurrence, weights: Mapping[Weight, Floats], state: SequenceState, *inputs: Floats) -> Floats:
    queries, keys = (x.reshape(len(x), -1, op.key_dim)[:, op.key_heads] for x in inputs[:2])
    values = inputs[2].reshape(len(queries), len(op.key_heads), op.value_dim)
    steps = np.logaddexp(0, inputs[3] + weights[op.step_bias])
    stored, journal = _matrices(op, state.floats), _journal(op, state.floats)
    matrices, outputs = stored.copy() if state.settled else np.zeros_like(stored), []
    for position in range(state.settled, state.first + len(queries)):
        updates, noted_keys, factors = (field[:, position % JOURNAL_TOKENS] for field in journal)
        if (token := position - state.first) >= 0:
            # Only a drafted token needs its entry, but any other's place in the journal is free.
            noted_keys[:], factors[:] = keys[token], np.exp(steps[token] * weights[op.decay])
            if op.is_delta_rule:
                recalled = np.einsum("hkv,hk->hv", matrices, keys[token]) * factors[:, None]
                updates[:] = ACTIVATIONS["sigmoid"](inputs[4][token])[:, None] * (values[token] - recalled)
            else:
                updates[:] = steps[token][:, None] * values[token]
        matrices = matrices * factors[:, None, None] + noted_keys[:, :, None] * updates[:, None, :]
        if token >= 0:
            outputs.append(np.einsum("hkv,hk->hv", matrices, queries[token]))
        if position + 1 == state.to_settle:
            stored[:] = matrices
        if position + 1 in state.snapshots:
            _matrices(op, state.snapshots[position + 1])[:] = matrices
    skipped = weights[op.skip][:, None] * values if op.skip else 0
    return np.asarray(np.stack(outputs) + skipped).reshape(inputs[2].shape)


def _matrices(op: Recurrence, floats: Floats) -> Floats:
    """Gives a view of [heads, key_dim, value_dim]."""
    heads = floats.reshape(-1, op.head_floats)[:, : op.key_dim * op.padded_value_dim]
    return heads.reshape(-1, op.key_dim, op.padded_value_dim)[:, :, : op.value_dim]


def _journal(op: Recurrence, floats: Floats) -> tuple[Floats, Floats, Floats]:
    """Gives views of the updates, the keys and the factors of decay. Each is [heads, entries, ...]."""
    heads = floats.reshape(-1, op.head_floats)[:, op.key_dim * op.padded_value_dim :]
    entries = heads.reshape(-1, JOURNAL_TOKENS, op.entry_floats)
    rest = entries[:, :, op.padded_value_dim :]
    return entries[:, :, : op.value_dim], rest[:, :, : op.key_dim], rest[:, :, op.key_dim]
