"""A stack of layers, from the embedding to the last norm: a decoder, or an encoder."""

from dataclasses import replace

from tokenmill.model.positions import layer_scorings, position_table
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Expert, Graph, Projection, Scoring, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import ModelConfig


class Stack:
    def __init__(self, config: ModelConfig, tensors: TensorFinder, graph: Graph, *, causal: bool) -> None:
        self.config, self.tensors, self.graph, self.causal = config, tensors, graph, causal
        self.layers = config.layers if causal else config.encoder_layers
        self.inner_width = config.inner_width if causal else config.encoder_inner_width
        self.attends_to_source = causal and config.network == "encoder_decoder"

    def record(self, embedding: Weight, context: int, *, select: bool) -> Value:
        """With `select`, the result has only the batch's output rows."""
        x = self.embed(embedding)
        for layer, scoring in enumerate(layer_scorings(self.config, self.tensors, self.layers, context, self.causal)):
            x = self.layer(x, layer, scoring, select=select and layer == self.layers - 1)
        if self.config.output_norm:
            x = self.norm(x, "output_norm")
        if embedding.shape[1] != x.width:
            (x,) = self.graph.linear(x, self.projection("project_out", None, embedding.shape[1], x, biased=False))
        return x

    def embed(self, embedding: Weight) -> Value:
        config, graph = self.config, self.graph
        x = graph.embed(embedding, "token", scale=config.embedding_scale)
        if x.width != config.width:
            (x,) = graph.linear(x, self.projection("project_in", None, config.width, x, biased=False))
        if config.token_types:
            types = self.tensors.weight("token_type_embedding", None, config.token_types, config.width)
            x = graph.embed(types, "token_type", add_to=x)
        if table := position_table(config, self.tensors):
            x = graph.embed(table, "position", add_to=x, offset=config.position_offset)
        return self.norm(x, "embedding_norm") if config.embedding_norm else x

    def layer(self, x: Value, layer: int, scoring: Scoring, *, select: bool) -> Value:
        config, graph, kind = self.config, self.graph, ""
        normed = self.enter(x, "attention_norm", layer)
        attended = self.attend(normed, layer, scoring)
        if self.attends_to_source:
            x, kind = self.leave_attention(x, attended, kind, layer), "cross_"
            attended = self.attend_to_source(self.enter(x, "cross_attention_norm", layer), layer)
        if select:  # no attention follows, so the other rows have done their job
            x, attended = graph.select_outputs(x), graph.select_outputs(attended)
            normed = graph.select_outputs(normed) if config.branches == "parallel_one_norm" else normed
        summed = self.leave_attention(x, attended, kind, layer)
        if config.branches != "parallel_one_norm":
            normed = self.enter(summed if config.branches == "serial" else x, "feed_forward_norm", layer)
        branch = self.mix_experts if config.experts and layer not in config.dense_layers else self.feed_forward
        return self.leave(summed, branch(normed, layer, self.addend(summed)), "feed_forward", layer)

    def enter(self, x: Value, role: str, layer: int) -> Value:
        return x if self.config.norm_placement == "after" else self.norm(x, role, layer)

    def addend(self, residual: Value) -> Value | None:
        """A branch's last product adds the residual itself, unless a norm comes between them."""
        return None if self.config.norm_placement == "around" else residual

    def leave(self, residual: Value, result: Value, branch: str, layer: int) -> Value:
        if self.config.norm_placement == "around":
            return self.graph.add(residual, self.norm(result, f"{branch}_output_norm", layer))
        return self.norm(result, f"{branch}_norm", layer) if self.config.norm_placement == "after" else result

    def attend(self, x: Value, layer: int, scoring: Scoring) -> Value:
        config, biased = self.config, self.config.attention_bias
        kv_width = config.kv_heads * config.head_dim
        widths = {"query": config.heads * config.head_dim, "key": kv_width, "value": kv_width}
        if config.fused_attention == "no":
            projections = [self.projection(role, layer, width, x, biased) for role, width in widths.items()]
        else:
            groups = config.kv_heads if config.fused_attention == "grouped" else 1
            projections = self.tensors.split("query_key_value", layer, widths, x.width, biased, groups)
        query, key, value = self.graph.linear(x, *projections)
        if config.query_key_norm:
            query = self.norm(query, "query_norm", layer, config.head_dim)
            key = self.norm(key, "key_norm", layer, config.head_dim)
        return self.graph.attention(query, key, value, scoring, layer=layer, causal=self.causal)

    def attend_to_source(self, x: Value, layer: int) -> Value:
        config = self.config
        projection = self.projection("cross_query", layer, config.heads * config.head_dim, x, config.attention_bias)
        return self.graph.cross_attention(*self.graph.linear(x, projection), layer=layer, scale=config.attention_scale)

    def leave_attention(self, residual: Value, attended: Value, kind: str, layer: int) -> Value:
        config = self.config
        output = self.projection(f"{kind}attention_output", layer, config.width, attended, config.attention_output_bias)
        (result,) = self.graph.linear(
            attended, output, scale=config.attention_output_scale, add_to=self.addend(residual)
        )
        return self.leave(residual, result, f"{kind}attention", layer)

    def feed_forward(self, x: Value, layer: int, add_to: Value | None, *, shared: bool = False) -> Value:
        config, biased = self.config, self.config.feed_forward_bias
        kind, width = ("shared_", config.shared_expert_width) if shared else ("", self.inner_width)
        roles = ("gate", "up") if config.gated else ("up",)
        if config.fused_gate:
            widening = self.tensors.split("gate_up", layer, dict.fromkeys(roles, width), x.width, biased)
        else:
            widening = [self.projection(kind + role, layer, width, x, biased) for role in roles]
        (inner,) = self.graph.linear(x, *widening, activation=config.activation, gated=config.gated)
        down = self.projection(f"{kind}down", layer, config.width, inner, biased)
        return self.graph.linear(inner, down, scale=config.feed_forward_output_scale, add_to=add_to)[0]

    def mix_experts(self, x: Value, layer: int, add_to: Value | None) -> Value:
        config = self.config
        if config.shared_expert_width:
            add_to = self.feed_forward(x, layer, add_to, shared=True)
        (logits,) = self.graph.linear(x, self.projection("router", layer, config.experts, x, biased=False))
        gates, ups = (
            self.of_experts(role, layer, config.expert_width, x.width) for role in ("expert_gate", "expert_up")
        )
        experts = list(map(Expert, gates, ups, self.of_experts("expert_down", layer, x.width, config.expert_width)))
        return self.graph.experts(
            x,
            logits,
            experts,
            activation=config.activation,
            top_k=config.experts_per_token,
            renormalize=config.renormalize_experts,
            add_to=add_to,
        )

    def of_experts(self, role: str, layer: int, rows: int, columns: int) -> list[Weight]:
        if self.config.stacked_experts:
            return self.tensors.unstack(role, layer, self.config.experts, rows, columns)
        return [self.tensors.weight(role, layer, rows, columns, expert=index) for index in range(self.config.experts)]

    def norm(self, x: Value, role: str, layer: int | None = None, group: int | None = None) -> Value:
        config, length = self.config, group or x.width
        gain = replace(self.tensors.weight(role, layer, length), base=config.norm_gain_base)
        bias = self.tensors.bias(role, layer, length) if config.norm_bias else None
        return self.graph.norm(
            x, gain, bias, subtract_mean=config.norm == "layer", epsilon=config.norm_epsilon, group=group
        )

    def projection(self, role: str, layer: int | None, rows: int, x: Value, biased: bool) -> Projection:
        matrix = self.tensors.weight(role, layer, rows, x.width)
        return Projection(matrix, self.tensors.bias(role, layer, rows) if biased else None)
