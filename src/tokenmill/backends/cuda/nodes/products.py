"""The ops that multiply by weights."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from tokenmill.backends.cuda.kernels.products import Routes, multiply, multiply_routed
from tokenmill.backends.cuda.kernels.routing import route
from tokenmill.backends.cuda.kernels.rows import PLAIN, Finish, finish
from tokenmill.backends.cuda.memory import matrix_bytes
from tokenmill.backends.cuda.nodes.frame import Frame
from tokenmill.backends.cuda.nodes.rows import Ending, Norm
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops import graph as ops
from tokenmill.ops.weights import Weight


class Linear:
    """Neighbouring projections of one type are one matrix, and all outputs are columns of one tensor."""

    def __init__(self, op: ops.Linear, weights: Weights, norm: Norm | None, feeds_attention: bool) -> None:
        self._op = op
        runs = groupby((each.matrix for each in op.projections), lambda matrix: weights.encodings[matrix].dtype)
        self._matrices = [weights.matrix(*run) for _, run in runs]
        self.nbytes = sum(matrix.nbytes for matrix in self._matrices)
        self._bias = _joined_biases(op.projections, weights)
        self._rule = Finish(op.activation, op.gated, op.scale, op.soft_cap or None)
        self._ending = Ending(op.outputs[0], op.inputs[1:], norm, self._rule)
        self._is_bare = self._rule == PLAIN and self._bias is None and len(op.inputs) == 1 and norm is None
        self._feeds_attention = feeds_attention
        assert len(op.outputs) == 1 or len(op.inputs) == 1, "only a single output takes a residual"

    def __call__(self, frame: Frame) -> None:
        outputs = self._op.outputs
        dtypes = {frame.dtypes[value] for value in outputs}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        sums = multiply(frame.rows(self._op.inputs[0]), self._matrices, dtype, frame.processors)
        if not (self._is_bare and (self._feeds_attention or (len(sums) == 1 and sums.dtype == dtype))):
            if len(outputs) == 1:
                self._ending(frame, sums, self._bias)
                return
            raw, sums = sums, sums.new_empty((1, *sums.shape[1:]), dtype=dtype)
            finish(raw, sums[0], self._rule, bias=self._bias)
        frame.values.update(zip(outputs, sums.split_with_sizes([value.width for value in outputs], 2), strict=True))


def _joined_biases(projections: Sequence[ops.Projection], weights: Weights) -> Tensor | None:
    if not any(each.bias for each in projections):
        return None
    biases = [(weights.vector(each.bias), each.matrix.shape[0]) for each in projections]
    return torch.cat([torch.zeros(length, device=weights.device) if bias is None else bias for bias, length in biases])


class Experts:
    def __init__(self, op: ops.Experts, weights: Weights, norm: Norm | None, counts: Tensor, selected: bool) -> None:
        """A step leaves in `counts` how many rows each expert had."""
        self._op, self._counts, self._selected = op, counts, selected
        roles = [
            [each.gate for each in op.experts],
            [each.up for each in op.experts],
            [each.down for each in op.experts],
        ]
        self._gate, self._up, self._down = (_Stacks(matrices, weights) for matrices in roles)
        self.expert_bytes = [
            sum(matrix_bytes(matrix, weights.encodings[matrix].dtype) for matrix in matrices)
            for matrices in zip(*roles, strict=True)
        ]
        self._ending = Ending(op.outputs[0], op.inputs[2:], norm)

    def __call__(self, frame: Frame) -> None:
        op = self._op
        x, inner_width = frame.rows(op.inputs[0]), op.experts[0].up.shape[0]
        routes = route(
            frame.rows(op.inputs[1]), frame.live_rows(self._selected), self._counts, op.top_k, op.renormalize
        )
        pairs = op.top_k * len(x)
        sums = x.new_empty((1, pairs, 2 * inner_width), dtype=torch.float32)
        x = x.to(self._gate.operand_dtype) if self._gate.operand_dtype == self._up.operand_dtype else x
        self._gate.multiply(x, routes, sums[:, :, :inner_width])
        self._up.multiply(x, routes, sums[:, :, inner_width:])
        inner = x.new_empty((pairs, inner_width), dtype=self._down.operand_dtype)
        finish(sums, inner, Finish(op.activation, gated=True))
        sums = sums.new_empty((1, pairs, x.shape[1]))
        self._down.multiply(inner, routes, sums)
        self._ending(frame, sums.view(op.top_k, *x.shape), shares=routes.shares)


class _Stacks:
    """One matrix of every expert. Those of the same type are one launch."""

    def __init__(self, matrices: Sequence[Weight], weights: Weights) -> None:
        by_type: dict[str, list[int]] = {}
        for expert, matrix in enumerate(matrices):
            by_type.setdefault(weights.encodings[matrix].dtype, []).append(expert)
        self._stacks = [
            (weights.matrix(*(matrices[each] for each in experts)), torch.tensor(experts).int().to(weights.device))
            for experts in by_type.values()
        ]
        dtypes = {stack.operand_dtype for stack, _ in self._stacks}
        self.operand_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def multiply(self, x: Tensor, routes: Routes, sums: Tensor) -> None:
        for stack, experts in self._stacks:
            multiply_routed(x, stack, experts, routes, sums)
