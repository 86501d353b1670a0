"""The ops that treat each row by itself, without a product."""

from torch import Tensor

from tokenmill.backends.cuda.kernels.rows import PLAIN, Finish, Normalization, finish
from tokenmill.backends.cuda.kernels.unpack import read_rows
from tokenmill.backends.cuda.nodes.frame import Frame
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops import graph as ops


class Embed:
    def __init__(self, op: ops.Embed, weights: Weights) -> None:
        self._op, self._table = op, weights.matrix(op.table)

    def __call__(self, frame: Frame) -> None:
        op, indices = self._op, getattr(frame.inputs, self._op.index)
        addend = frame.rows(op.inputs[0]) if op.inputs else None
        read_rows(self._table, frame.allocate(op.outputs[0], len(indices)), indices, op.offset, op.scale, addend)


class Norm:
    def __init__(self, op: ops.Norm, weights: Weights) -> None:
        (self._input,), (self.output,) = op.inputs, op.outputs
        gain, bias = weights.vector(op.gain), weights.vector(op.bias)
        self.rule = Normalization(op.group, op.subtract_mean, op.epsilon, gain, bias)

    def __call__(self, frame: Frame) -> None:
        if self.output not in frame.values:  # else the op before has done it
            x = frame.values[self._input]
            finish(x, None, norm=self.rule, normed=frame.allocate(self.output, x.shape[1]))


class Ending:
    """How an op's sums become its output. If a norm of that output comes next, the same kernel does it."""

    def __init__(
        self, output: ops.Value, addends: tuple[ops.Value, ...], norm: Norm | None, rule: Finish = PLAIN
    ) -> None:
        self._output, self._addends, self._norm, self._rule = output, addends, norm, rule

    def __call__(self, frame: Frame, sums: Tensor, bias: Tensor | None = None, shares: Tensor | None = None) -> None:
        norm, rows = self._norm, sums.shape[1]
        finish(
            sums,
            frame.allocate(self._output, rows),
            self._rule,
            shares=shares,
            bias=bias,
            addend=frame.rows(self._addends[0]) if self._addends else None,
            norm=norm.rule if norm else None,
            normed=frame.allocate(norm.output, rows) if norm else None,
        )


class Add:
    def __init__(self, op: ops.Add, norm: Norm | None) -> None:
        self._left, self._ending = op.inputs[0], Ending(op.outputs[0], op.inputs[1:], norm)

    def __call__(self, frame: Frame) -> None:
        self._ending(frame, frame.values[self._left])


def select_outputs(op: ops.SelectOutputs, frame: Frame) -> None:
    frame.values[op.outputs[0]] = frame.values[op.inputs[0]].index_select(1, frame.inputs.output_rows)


def collective(op: ops.Collective, frame: Frame) -> None:
    rows = len(frame.inputs.output_rows if op.selected else frame.inputs.token)
    outputs = [frame.allocate(value, rows) for value in op.outputs]
    op.handler([frame.rows(value).contiguous() for value in op.inputs], outputs)
