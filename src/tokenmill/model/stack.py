"""A stack of layers, from the embedding to the last norm: a decoder, or an encoder.

This file places the norms and the residual sums. What lies between them is in mixers/ and feed_forward.py.
"""

from collections.abc import Callable
from dataclasses import replace

from tokenmill.model import feed_forward, layer_embeddings
from tokenmill.model.mixers import MIXERS, MixerModule, attention
from tokenmill.model.positions import for_images, layer_scorings, position_table
from tokenmill.model.recorder import Recorder
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Graph, Mtp, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.layers import LayerSpec, layer_specs, mtp_layer_spec
from tokenmill.spec.schema import ModelConfig


class Stack:
    def __init__(
        self,
        config: ModelConfig,
        tensors: TensorFinder,
        context: int,
        *,
        causal: bool,
        with_mtp: bool = False,
        with_images: bool = False,
    ) -> None:
        """`with_mtp` makes room for the MTP layer, whose keys and values then lie in the same blocks as the others."""
        self.layers = layer_specs(config, of_encoder=not causal)
        layers = [*self.layers, mtp_layer_spec(config)] if with_mtp else self.layers
        self.graph = Graph(len(self.layers), _cache_groups(config, layers, context) if causal else ())
        scorings = layer_scorings(config, tensors, layers, context, causal)
        if with_images:
            scorings = [for_images(scoring, config) for scoring in scorings]
        self.recorder = Recorder(config, tensors, self.graph, causal, scorings)
        self._config, self._with_images = config, with_images

    def record(self, embedding: Weight, *, select: bool) -> Value:
        """With `select`, the result has only the batch's output rows."""
        x = self._embed(embedding)
        if self._with_images:
            x = self.graph.image_rows(x)
        vectors = layer_embeddings.record_table(self.recorder, x) if self._config.layer_embedding_width else None
        for layer in self.layers:
            x = self._layer(x, layer, vectors, select=select and layer is self.layers[-1])
            if self._with_images and layer.index < min(self._config.deepstack_inputs, len(self.layers) - 1):
                x = self.graph.image_rows(x, start=(layer.index + 1) * x.width, adds=True)
        self.graph.size_states()
        if self._config.output_norm:
            x = self.recorder.norm(x, "output_norm")
        if embedding.shape[1] != x.width:
            (x,) = self.graph.linear(x, self.recorder.projection("project_out", None, embedding.shape[1], x, False))
        return x

    def record_layer(self, x: Value, layer: LayerSpec) -> Value:
        """Records one layer by itself, for a caller that makes its own embedding."""
        return self._layer(x, layer, None, select=False)

    def record_mtp(self, embedding: Weight, mtp: Mtp) -> Value:
        """Records the MTP layer in place of the model's own layers, and gives the batch's output rows.

        It joins each token to the hidden state of the position before, and so predicts the token after it.
        """
        graph, recorder, layer = self.graph, self.recorder, mtp_layer_spec(self._config)
        token = recorder.norm(self._embed(embedding), "mtp_embedding_norm", layer.index)
        (hidden,) = graph.collective(mtp.supply, widths=[token.width])
        joined = graph.join_heads(token, recorder.norm(hidden, "mtp_hidden_norm", layer.index), heads=1)
        (x,) = graph.linear(joined, recorder.projection("mtp_input", layer.index, token.width, joined, biased=False))
        x = recorder.norm(self._layer(x, layer, None, select=True), "mtp_output_norm", layer.index)
        graph.collective(mtp.keep, x)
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

    def _layer(self, x: Value, layer: LayerSpec, vectors: Value | None, *, select: bool) -> Value:
        """`vectors` are the per-layer embeddings. With `select`, rows are dropped as soon as no mixer needs them."""
        config, recorder, index = self._config, self.recorder, layer.index
        kept = self.graph.select_outputs if select else lambda value: value
        scale = recorder.tensors.vector("layer_scale", index, 1) if config.layer_scales else None
        if layer.mixer:
            normed = self._enter(x, "attention", index) if index or config.first_mixer_norm else x
            x, summed = self._mix(x, normed, layer, MIXERS[layer.mixer], kept)
        else:
            normed = summed = x = kept(x)
        if layer.feed_forward:
            x = summed if config.branches == "serial" else x
            normed = kept(normed) if config.branches == "parallel_one_norm" else self._enter(x, "feed_forward", index)
            result = feed_forward.record(recorder, x, normed, layer, self._addend(summed))
            summed = self._leave(summed, result, "feed_forward", index, None if vectors else scale)
        if vectors:
            result = layer_embeddings.record_branch(recorder, summed, kept(vectors), index)
            summed = self.graph.add(summed, recorder.norm(result, "layer_embedding_output_norm", index), scale)
        return summed

    def _mix(
        self, x: Value, normed: Value, layer: LayerSpec, mixer: MixerModule, kept: Callable[[Value], Value]
    ) -> tuple[Value, Value]:
        """Gives the residual before the last mixer's result is added to it, and after."""
        mixed, branch, role = mixer.record(self.recorder, normed, layer), "attention", mixer.OUTPUT_ROLE
        if self.recorder.causal and self._config.network == "encoder_decoder":
            x = self._leave_mixer(x, mixed, branch, role, layer.index)
            branch, role = "cross_attention", "cross_attention_output"
            mixed = attention.record_cross(self.recorder, self._enter(x, branch, layer.index), layer)
        x, mixed = kept(x), kept(mixed)
        return x, self._leave_mixer(x, mixed, branch, role, layer.index)

    def _enter(self, x: Value, branch: str, layer: int) -> Value:
        return x if self._config.norm_placement == "after" else self.recorder.norm(x, f"{branch}_norm", layer)

    def _addend(self, residual: Value) -> Value | None:
        """A branch's last product adds the residual itself, unless a norm comes between them."""
        return None if self._config.norm_placement == "around" else residual

    def _leave(self, residual: Value, result: Value, branch: str, layer: int, scale: Weight | None = None) -> Value:
        placement = self._config.norm_placement
        if placement == "around":
            return self.graph.add(residual, self.recorder.norm(result, f"{branch}_output_norm", layer), scale)
        return self.recorder.norm(result, f"{branch}_norm", layer) if placement == "after" else result

    def _leave_mixer(self, residual: Value, mixed: Value, branch: str, role: str, layer: int) -> Value:
        config = self._config
        is_attention = role.endswith("attention_output")
        output = self.recorder.projection(
            role, layer, config.width, mixed, is_attention and config.attention_output_bias
        )
        if not is_attention:  # Every mixer's output is quantised and profiled alike.
            output = replace(output, matrix=replace(output.matrix, role="attention_output"))
        (result,) = self.graph.linear(mixed, output, scale=config.attention_output_scale, add_to=self._addend(residual))
        return self._leave(residual, result, branch, layer)


def _cache_groups(config: ModelConfig, layers: list[LayerSpec], context: int) -> tuple[CacheGroup, ...]:
    members: dict[CacheGroup, list[int]] = {}
    for layer in layers:
        if layer.mixer and (cache := MIXERS[layer.mixer].cache(config, layer, context)):
            members.setdefault(cache, []).append(layer.index)
    groups = (replace(cache, layers=tuple(indices)) for cache, indices in members.items())
    # Full attention comes first: it rules out most of a prefix soonest, and its pool is the one that sources use.
    return tuple(sorted(groups, key=lambda group: group.kind != "full"))
