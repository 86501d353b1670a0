"""The ops that work across tokens through a recurrent state. `offset` is where an op's part of that begins."""

import numpy as np

from tokenmill.backends.cuda.kernels.recurrent import States, convolve, recur
from tokenmill.backends.cuda.nodes.frame import Frame
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops import graph as ops


class Convolution:
    def __init__(self, op: ops.Convolution, weights: Weights, offset: int) -> None:
        self._op, self._offset = op, offset
        self._vectors = weights.vector(op.kernel), weights.vector(op.bias)

    def __call__(self, frame: Frame) -> None:
        op, x = self._op, frame.rows(self._op.inputs[0])
        convolve(op, x, self._vectors, _states(frame, op.layer, self._offset), frame.allocate(op.outputs[0], len(x)))


class Recurrence:
    def __init__(self, op: ops.Recurrence, weights: Weights, offset: int) -> None:
        self._op, self._offset = op, offset
        key_heads = weights.constant(np.array(op.key_heads, np.int32))
        self._vectors = key_heads, *map(weights.vector, (op.decay, op.step_bias, op.skip))

    def __call__(self, frame: Frame) -> None:
        op, inputs = self._op, [*map(frame.rows, self._op.inputs)]
        out = frame.allocate(op.outputs[0], len(inputs[0]))
        recur(op, inputs, self._vectors, _states(frame, op.layer, self._offset), out)


def _states(frame: Frame, layer: int, offset: int) -> States:
    return States(frame.cache[layer].elements[:, offset:], frame.inputs.stateful_chunks, frame.inputs.table)
