"""Records a tower as small graphs, so that an image can be encoded a piece at a time.

Only attention needs all of an image's patches, and only it treats the heads by themselves. So the layers are cut at
their attention: what lies between two cuts runs on a few patches at a time, and attention on a few heads at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.model.rotary import plain_rotary
from tokenmill.model.stack import Stack
from tokenmill.model.vision.tensors import Bounds, TowerTensors
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Attention, Collective, Gate, Graph, Linear, Op, Projection, Rotary, Rows, Scoring, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import ModelConfig

Floats = NDArray[np.float32]


class Segment:
    """A graph that copies its inputs from `sources` and its outputs to `targets`, which are set before each run."""

    def __init__(self, inputs: Sequence[Value], ops: Sequence[Op], outputs: Sequence[Value]) -> None:
        self.sources: Sequence[Floats] = ()
        self.targets: Sequence[Floats] = ()
        first, last = Collective((), (*inputs,), handler=self._read), Collective((*outputs,), (), handler=self._write)
        self.graph = Graph(1, ops=[first, *ops, last])

    def _read(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        for rows, source in zip(outputs, self.sources, strict=True):
            rows[:] = source if isinstance(rows, np.ndarray) else rows.new_tensor(source)

    def _write(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        for rows, target in zip(inputs, self.targets, strict=True):
            target[:] = rows if isinstance(rows, np.ndarray) else rows.float().cpu().numpy()


@dataclass(frozen=True)
class Segments:
    # The first takes patches and their positions' embeddings, and the others the hidden state and attention's result.
    # All give the hidden state, and all but the last also the next layer's queries, keys and values.
    between: list[Segment]
    attention: Segment  # It has no weights, so it serves every layer.
    attention_parts: int  # It takes this fraction of the heads.
    output_norm: Segment | None
    projector: Segment
    deepstack: dict[int, Segment]  # These project the result of the layer that is their key.

    def all(self) -> list[Segment]:
        norm = [self.output_norm] if self.output_norm else []
        return [*self.between, self.attention, *norm, self.projector, *self.deepstack.values()]


def record_segments(config: ModelConfig, tensors: TowerTensors, output_width: int, attention_parts: int) -> Segments:
    stack = Stack(config, tensors, context=1, causal=False)
    graph, between = stack.graph, []

    def cut_off(end: int | None = None) -> list[Op]:
        ops = graph.ops[:end]
        del graph.ops[:end]
        return ops

    inputs = (Value(3 * config.patch_size**2), Value(config.width))
    (x,) = graph.linear(inputs[0], tensors.patch_embedding(), add_to=inputs[1])
    for layer in stack.layers:
        result = stack.record_layer(x, layer)
        index, attention = next((index, op) for index, op in enumerate(graph.ops) if isinstance(op, Attention))
        between.append(Segment(inputs, _clipped(cut_off(index + 1)[:-1], config, tensors), (x, *attention.inputs)))
        inputs, x = (x, attention.outputs[0]), result
    between.append(Segment(inputs, _clipped(cut_off(), config, tensors), (x,)))

    output_norm = None
    if config.output_norm:
        normed = stack.recorder.norm(x, "output_norm")
        output_norm = Segment((x,), cut_off(), (normed,))
    deepstack = {layer: _projector(config, tensors, output_width, layer) for layer in sorted(config.deepstack_layers)}
    projector = _projector(config, tensors, output_width, None)
    return Segments(between, _attention(config, attention_parts), attention_parts, output_norm, projector, deepstack)


def _attention(config: ModelConfig, parts: int) -> Segment:
    """It is causal attention whose tokens all look ahead to the last one, which is the same as having no mask.

    In that form the keys go through a cache, so they are laid out once for all threads, and may be integers.
    """
    graph, counts = Graph(1), (config.heads, config.kv_heads, config.kv_heads)
    inputs = [Value(heads // parts * config.head_dim) for heads in counts]
    scoring = Scoring(config.attention_scale, _rotary(config), looks_ahead=True)
    attended = graph.attention(*inputs, scoring=scoring, layer=0, head_dim=config.head_dim)
    segment = Segment(inputs, graph.ops, (attended,))
    cache = CacheGroup(kind="full", layers=(0,), kv_heads=config.kv_heads // parts, head_dim=config.head_dim)
    segment.graph.cache_groups = (cache,)
    return segment


def _rotary(config: ModelConfig) -> Rotary | None:
    """Half of the pairs turn by a patch's row, which is axis 1, and half by its column, at the same frequencies."""
    if config.patch_rope == "none":
        return None
    frequencies = plain_rotary(config, config.rope_theta, config.head_dim // 2).frequencies
    order = (1, 2) if config.patch_rope == "rows_first" else (2, 1)
    return Rotary(np.tile(frequencies, 2), False, axes=tuple(axis for axis in order for _ in frequencies))


def _projector(config: ModelConfig, tensors: TowerTensors, width: int, deepstack_layer: int | None) -> Segment:
    graph, layer, epsilon = Graph(1), deepstack_layer, config.norm_epsilon
    kind = "projector" if layer is None else "deepstack"
    merged = x = Value(config.width * (config.merge_size**2 if config.merge == "concatenate" else 1))

    def projection(role: str, rows: int) -> Projection:
        bias = tensors.bias(role, layer, rows) if config.projector == "mlp" else None
        return Projection(tensors.weight(role, layer, rows, merged.width), bias)

    if layer is not None:
        gain, bias = tensors.weight("deepstack_norm", layer, x.width), tensors.bias("deepstack_norm", layer, x.width)
        x = graph.norm(x, gain, bias, subtract_mean=True, epsilon=epsilon)
    elif config.projector == "normed":
        gain = replace(tensors.weight("projector_norm", None, x.width), base=config.projector_gain_base)
        x = graph.norm(x, gain, None, subtract_mean=False, epsilon=epsilon)
    elif config.projector == "bare_normed":
        x = graph.norm(x, None, None, subtract_mean=False, epsilon=epsilon)
    if config.projector == "mlp":
        (x,) = graph.linear(x, projection(f"{kind}_up", x.width), activation="gelu")
    outputs = graph.linear(x, projection(f"{kind}_output", width))
    return Segment((merged,), graph.ops, outputs)


def _clipped(ops: list[Op], config: ModelConfig, tensors: TowerTensors) -> list[Op]:
    """Gives each of the layers' projections an op of its own, between two that hold its rows within their bounds."""
    graph = Graph(1)

    def clip(x: Value, result: Value, matrix: Weight, side: str) -> Value:
        bounds = tensors.bounds(matrix, side)
        graph.ops.append(Collective((x,), (result,), handler=partial(_clip, bounds)))
        return result

    for op in ops:
        if not (config.clipped_projections and isinstance(op, Linear) and op.projections[0].matrix.layer is not None):
            graph.ops.append(op)
            continue
        results = (Value(op.outputs[0].width), Value(op.outputs[0].width)) if op.gated else op.outputs
        for projection, result in zip(op.projections, results, strict=True):
            x = clip(op.inputs[0], Value(op.inputs[0].width), projection.matrix, "input")
            clip(graph.linear(x, projection)[0], result, projection.matrix, "output")
        if op.gated:
            graph.ops.append(Gate(results, op.outputs, activation=op.activation))
    return graph.ops


def _clip(bounds: Bounds, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
    outputs[0][:] = inputs[0].clip(*bounds.values)
