"""The ops that work across tokens through keys and values."""

import torch
from torch import Tensor

from tokenmill.backends.cuda.kernels.attention import TILE_FIELDS, Rules, attend
from tokenmill.backends.cuda.kernels.heads import LayerCache, Turns, prepare_heads
from tokenmill.backends.cuda.nodes.frame import Frame
from tokenmill.backends.cuda.weights.loading import Weights
from tokenmill.ops import graph as ops
from tokenmill.ops.cache import BLOCK_TOKENS


class Attention:
    def __init__(self, op: ops.Attention, weights: Weights, group: int, kv_heads: int, dtype: torch.dtype) -> None:
        """`dtype` is that of its products' operands."""
        self._op, self._group, self._dtype, scoring = op, group, dtype, op.scoring
        self._frequencies = weights.constant(scoring.rotary.frequencies) if scoring.rotary else None
        axes = scoring.rotary.axes if scoring.rotary else ()
        self._axes = torch.tensor(axes).to(weights.device) if axes else None
        slopes, bias = (
            None if each is None else weights.constant(each) for each in (scoring.slopes, scoring.distance_bias)
        )
        self._biases = slopes, bias, weights.vector(op.sinks)
        growth_rate, growth_period = scoring.query_growth or (0, 1)
        self._rules = Rules(
            heads=op.inputs[0].width // op.head_dim,
            kv_heads=kv_heads,
            head_dim=op.head_dim,
            causal=op.causal,
            cross=op.cross,
            scale=float(scoring.scale),
            soft_cap=scoring.soft_cap or None,
            window=scoring.window,
            reach=0 if bias is None else bias.shape[1] // 2,
            growth_rate=float(growth_rate),
            growth_period=growth_period,
        )

    def __call__(self, frame: Frame) -> None:
        op, inputs, rules = self._op, frame.inputs, self._rules
        queries = inputs.token.new_empty((len(inputs.token), op.inputs[0].width), dtype=self._dtype)
        table: Tensor | None
        if op.uses_cache:
            cache, table = frame.cache[op.layer], inputs.table
        else:  # an encoder's keys pass through a cache that lasts for this op
            size = frame.table_blocks, 2, rules.kv_heads, BLOCK_TOKENS, rules.head_dim
            cache, table = LayerCache(queries.new_empty(size)), None
        group = inputs.groups[self._group]
        slots = group.slots if op.has_own_keys else None
        prepare_heads(_sources(op, frame), queries, self._turns(frame), cache, slots, table, rules.head_dim)
        short, tall = (tiles.view(-1, TILE_FIELDS) for tiles in (group.short_tiles, group.tall_tiles))
        out = frame.allocate(op.outputs[0], len(queries))
        lookahead = inputs.lookahead if op.causal and op.scoring.looks_ahead else None
        attend(queries, cache, table, short, tall, lookahead, self._biases, rules, out, frame.processors)

    def _turns(self, frame: Frame) -> Turns | None:
        rotary = self._op.scoring.rotary
        if rotary is None or self._frequencies is None:
            return None
        if rotary not in frame.turns:
            positions = frame.inputs.position[:, None]
            if self._axes is not None:
                positions = frame.inputs.coordinates.view(-1, 3).index_select(1, self._axes)
            angles = positions * self._frequencies
            table = torch.cat([angles.cos(), angles.sin()], 1)
            frame.turns[rotary] = Turns(
                table if rotary.magnitude == 1 else table * rotary.magnitude, rotary.adjacent_pairs
            )
        return frame.turns[rotary]


def store_source(op: ops.StoreSource, head_dim: int, frame: Frame) -> None:
    inputs = frame.inputs
    prepare_heads(
        _sources(op, frame), None, None, frame.cache[op.layer], inputs.groups[0].slots, inputs.table, head_dim
    )


def _sources(op: ops.Op, frame: Frame) -> list[Tensor]:
    return [frame.values[value] for value in op.inputs]
