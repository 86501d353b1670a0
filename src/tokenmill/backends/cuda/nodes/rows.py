"""The ops that treat each row by itself, without a product."""

import torch
from torch import Tensor

from tokenmill.backends.cuda.kernels.rows import PLAIN, Finish, Normalization, finish, gate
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


def image_rows(op: ops.ImageRows, frame: Frame) -> None:
    (output,), inputs = op.outputs, frame.inputs
    shape = 1, len(inputs.token), output.width
    x = frame.values[op.inputs[0]] if op.inputs else inputs.token.new_zeros(shape, dtype=torch.float32)
    if len(rows := inputs.image_rows):
        features = inputs.features.view(torch.float32).view(1, len(rows), -1)[:, :, op.start : op.start + output.width]
        x = x.index_copy(1, rows.long(), features + x.index_select(1, rows) if op.adds else features)
    frame.values[output] = x.to(frame.dtypes[output])


class Norm:
    def __init__(self, op: ops.Norm, weights: Weights) -> None:
        (self._input,), (self.output,) = op.inputs, op.outputs
        gain, bias = weights.vector(op.gain), weights.vector(op.bias)
        if op.scale != 1:
            gain = (torch.ones(op.group, device=weights.device) if gain is None else gain) * op.scale
        self.rule = Normalization(op.group, op.subtract_mean, op.epsilon, gain, bias)

    def __call__(self, frame: Frame) -> None:
        if self.output not in frame.values:  # else the op before has done it
            x = frame.values[self._input]
            finish(x, None, norm=self.rule, normed=frame.allocate(self.output, x.shape[1]))


class Ending:
    """How an op's sums become its output. If a norm of that output comes next, the same kernel does it."""

    def __init__(
        self,
        output: ops.Value,
        addends: tuple[ops.Value, ...],
        norm: Norm | None,
        rule: Finish = PLAIN,
        total_scale: Tensor | None = None,
    ) -> None:
        self._output, self._addends, self._norm, self._rule = output, addends, norm, rule
        self._total_scale = total_scale

    def __call__(self, frame: Frame, sums: Tensor, bias: Tensor | None = None, shares: Tensor | None = None) -> None:
        norm, rows = self._norm, sums.shape[1]
        finish(
            sums,
            frame.allocate(self._output, rows),
            self._rule,
            shares=shares,
            bias=bias,
            addend=frame.rows(self._addends[0]) if self._addends else None,
            total_scale=self._total_scale,
            norm=norm.rule if norm else None,
            normed=frame.allocate(norm.output, rows) if norm else None,
        )


class Add:
    def __init__(self, op: ops.Add, weights: Weights, norm: Norm | None) -> None:
        self._left = op.inputs[0]
        self._ending = Ending(op.outputs[0], op.inputs[1:], norm, total_scale=weights.vector(op.scale))

    def __call__(self, frame: Frame) -> None:
        self._ending(frame, frame.values[self._left])


def apply_gate(op: ops.Gate, frame: Frame) -> None:
    gates, x, *addends = map(frame.rows, op.inputs)
    gate(gates, x, addends[0] if addends else None, op.activation, frame.allocate(op.outputs[0], len(x)))


def select_columns(op: ops.SelectColumns, frame: Frame) -> None:
    x, (output,) = frame.rows(op.inputs[0]), op.outputs
    frame.allocate(output, len(x)).copy_(x[:, op.start : op.start + output.width])


def join_heads(op: ops.JoinHeads, frame: Frame) -> None:
    parts = [torch.unflatten(frame.rows(value), 1, (op.heads, value.width // op.heads)) for value in op.inputs]
    frame.allocate(op.outputs[0], len(parts[0])).copy_(torch.cat(parts, 2).flatten(1))


def select_outputs(op: ops.SelectOutputs, frame: Frame) -> None:
    frame.values[op.outputs[0]] = frame.values[op.inputs[0]].index_select(1, frame.inputs.output_rows)


def collective(op: ops.Collective, frame: Frame) -> None:
    rows = len(frame.inputs.output_rows if op.selected else frame.inputs.token)
    outputs = [frame.allocate(value, rows) for value in op.outputs]
    if frame.is_rehearsal:
        for output in outputs:
            output.zero_()
        return
    op.handler([frame.rows(value).contiguous() for value in op.inputs], outputs)
