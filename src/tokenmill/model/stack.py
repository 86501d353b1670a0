"""A stack of layers, from the embedding to the last norm: a decoder, or an encoder.

This file places the norms and the residual sums. What lies between them is in mixers/ and feed_forward.py.
"""

from dataclasses import replace

from tokenmill.model import feed_forward
from tokenmill.model.mixers import MIXERS, attention
from tokenmill.model.positions import layer_scorings, position_table
from tokenmill.model.recorder import Recorder
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Graph, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.layers import LayerSpec, layer_specs
from tokenmill.spec.schema import ModelConfig


class Stack:
    def __init__(self, config: ModelConfig, tensors: TensorFinder, context: int, *, causal: bool) -> None:
        self.layers = layer_specs(config, of_encoder=not causal)
        self.graph = Graph(len(self.layers), _cache_groups(config, self.layers, context) if causal else ())
        scorings = layer_scorings(config, tensors, self.layers, context, causal)
        self.recorder = Recorder(config, tensors, self.graph, causal, scorings)
        self._config = config

    def record(self, embedding: Weight, *, select: bool) -> Value:
        """With `select`, the result has only the batch's output rows."""
        x = self._embed(embedding)
        for layer in self.layers:
            x = self._layer(x, layer, select=select and layer is self.layers[-1])
        if self._config.output_norm:
            x = self.recorder.norm(x, "output_norm")
        if embedding.shape[1] != x.width:
            (x,) = self.graph.linear(x, self.recorder.projection("project_out", None, embedding.shape[1], x, False))
        return x

    def _embed(self, embedding: Weight) -> Value:
        config, graph, recorder = self._config, self.graph, self.recorder
        x = graph.embed(embedding, "token", scale=config.embedding_scale)
        if x.width != config.width:
            (x,) = graph.linear(x, recorder.projection("project_in", None, config.width, x, biased=False))
        if config.token_types:
            types = recorder.tensors.weight("token_type_embedding", None, config.token_types, config.width)
            x = graph.embed(types, "token_type", add_to=x)
        if table := position_table(config, recorder.tensors):
            x = graph.embed(table, "position", add_to=x, offset=config.position_offset)
        return recorder.norm(x, "embedding_norm") if config.embedding_norm else x

    def _layer(self, x: Value, layer: LayerSpec, *, select: bool) -> Value:
        config, graph, index, branch = self._config, self.graph, layer.index, "attention"
        normed = self._enter(x, branch, index)
        mixed = MIXERS[layer.mixer].record(self.recorder, normed, layer)
        if self.recorder.causal and config.network == "encoder_decoder":
            x, branch = self._leave_mixer(x, mixed, branch, index), "cross_attention"
            mixed = attention.record_cross(self.recorder, self._enter(x, branch, index), layer)
        if select:  # No mixer follows, so the other rows have done their job.
            x, mixed = graph.select_outputs(x), graph.select_outputs(mixed)
            normed = graph.select_outputs(normed) if config.branches == "parallel_one_norm" else normed
        summed = self._leave_mixer(x, mixed, branch, index)
        if config.branches != "parallel_one_norm":
            normed = self._enter(summed if config.branches == "serial" else x, "feed_forward", index)
        result = feed_forward.record(self.recorder, normed, layer, self._addend(summed))
        return self._leave(summed, result, "feed_forward", index)

    def _enter(self, x: Value, branch: str, layer: int) -> Value:
        return x if self._config.norm_placement == "after" else self.recorder.norm(x, f"{branch}_norm", layer)

    def _addend(self, residual: Value) -> Value | None:
        """A branch's last product adds the residual itself, unless a norm comes between them."""
        return None if self._config.norm_placement == "around" else residual

    def _leave(self, residual: Value, result: Value, branch: str, layer: int) -> Value:
        placement = self._config.norm_placement
        if placement == "around":
            return self.graph.add(residual, self.recorder.norm(result, f"{branch}_output_norm", layer))
        return self.recorder.norm(result, f"{branch}_norm", layer) if placement == "after" else result

    def _leave_mixer(self, residual: Value, mixed: Value, branch: str, layer: int) -> Value:
        config = self._config
        output = self.recorder.projection(f"{branch}_output", layer, config.width, mixed, config.attention_output_bias)
        (result,) = self.graph.linear(mixed, output, scale=config.attention_output_scale, add_to=self._addend(residual))
        return self._leave(residual, result, branch, layer)


def _cache_groups(config: ModelConfig, layers: list[LayerSpec], context: int) -> tuple[CacheGroup, ...]:
    members: dict[CacheGroup, list[int]] = {}
    for layer in layers:
        if cache := MIXERS[layer.mixer].cache(config, layer, context):
            members.setdefault(cache, []).append(layer.index)
    groups = (replace(cache, layers=tuple(indices)) for cache, indices in members.items())
    # Full attention comes first: it rules out most of a prefix soonest, and its pool is the one that sources use.
    return tuple(sorted(groups, key=lambda group: group.kind != "full"))
