"""The ops that multiply by weights."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from tokenmill.backends.cuda.kernels.products import Routes, multiply, multiply_routed
from tokenmill.backends.cuda.kernels.routing import Choice, route
from tokenmill.backends.cuda.kernels.rows import PLAIN, Finish, finish
from tokenmill.backends.cuda.memory import matrix_bytes
from tokenmill.backends.cuda.nodes.frame import Frame
from tokenmill.backends.cuda.nodes.rows import Ending, Norm
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops import graph as ops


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
        roles = zip(*(expert.projections for expert in op.experts), strict=True)
        *self._widening, self._down = (_Stacks(projections, weights) for projections in roles)
        self.expert_bytes = [
            sum(matrix_bytes(each.matrix, weights.encodings[each.matrix].dtype) for each in expert.projections)
            for expert in op.experts
        ]
        rules = op.routing
        self._choice = Choice(
            rules.top_k, rules.renormalize, rules.sigmoid, rules.groups, rules.top_groups, float(rules.scale)
        )
        self._router_vectors = weights.vector(rules.selection_bias), weights.vector(rules.expert_scales)
        self._ending = Ending(op.outputs[0], op.inputs[2:], norm)

    def __call__(self, frame: Frame) -> None:
        op, top_k, widening = self._op, self._choice.top_k, self._widening
        x, logits = map(frame.rows, op.inputs[:2])
        routes = route(logits, frame.live_rows(self._selected), self._counts, self._choice, *self._router_vectors)
        pairs, inner_width = top_k * len(x), op.experts[0].up.matrix.shape[0]
        sums = x.new_empty((1, pairs, len(widening) * inner_width), dtype=torch.float32)
        x = x.to(widening[0].operand_dtype) if widening[0].operand_dtype == widening[-1].operand_dtype else x
        for stacks, own_sums in zip(widening, sums.chunk(len(widening), 2), strict=True):
            stacks.multiply(x, routes, own_sums)
        inner = x.new_empty((pairs, inner_width), dtype=self._down.operand_dtype)
        finish(sums, inner, Finish(op.activation, gated=len(widening) == 2))
        sums = sums.new_empty((1, pairs, x.shape[1]))
        self._down.multiply(inner, routes, sums)
        self._ending(frame, sums.view(top_k, *x.shape), shares=routes.shares)


class HeadLinear:
    """Works as experts do: each head of each token is a row, which is routed to the head's own matrix."""

    def __init__(self, op: ops.HeadLinear, weights: Weights) -> None:
        self._op, self._stacks = op, _Stacks([*map(ops.Projection, op.matrices)], weights)
        self.nbytes = sum(matrix_bytes(matrix, weights.encodings[matrix].dtype) for matrix in op.matrices)

    def __call__(self, frame: Frame) -> None:
        op, x = self._op, frame.rows(self._op.inputs[0])
        tokens, heads, (outputs, columns) = len(x), len(op.matrices), op.matrices[0].shape
        pairs = torch.arange(tokens * heads, dtype=torch.int32, device=x.device).view(tokens, heads).T.contiguous()
        routes = Routes(pairs.new_full((heads,), tokens), pairs, shares=x.new_empty(0))
        rows = x.reshape(tokens * heads, x.shape[1] // heads)[:, -columns:]
        self._stacks.multiply(rows, routes, frame.allocate(op.outputs[0], tokens).view(1, tokens * heads, outputs))


class _Stacks:
    """One projection of every expert. Those of the same type are one launch."""

    def __init__(self, projections: Sequence[ops.Projection], weights: Weights) -> None:
        by_type: dict[str, dict[int, ops.Projection]] = {}
        for expert, projection in enumerate(projections):
            by_type.setdefault(weights.encodings[projection.matrix].dtype, {})[expert] = projection
        self._stacks = [
            (
                weights.matrix(*(each.matrix for each in by_expert.values())),
                _joined_biases([*by_expert.values()], weights),
                torch.tensor([*by_expert]).int().to(weights.device),
            )
            for by_expert in by_type.values()
        ]
        dtypes = {stack.operand_dtype for stack, _, _ in self._stacks}
        self.operand_dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32

    def multiply(self, x: Tensor, routes: Routes, sums: Tensor) -> None:
        for stack, biases, experts in self._stacks:
            multiply_routed(x, stack, biases, experts, routes, sums)
