"""A stack of layers, from the embedding to the last norm: a decoder, or an encoder."""

from dataclasses import replace

from tokenmill.model.positions import layer_scorings, position_table
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Expert, Graph, Projection, Scoring, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.schema import Blocks


class Stack:
    def __init__(self, blocks: Blocks, tensors: TensorFinder, graph: Graph, *, causal: bool) -> None:
        self.blocks, self.tensors, self.graph, self.causal = blocks, tensors, graph, causal
        self.layers = blocks.layers if causal else blocks.encoder_layers
        self.inner_width = blocks.inner_width if causal else blocks.encoder_inner_width
        self.attends_to_source = causal and blocks.network == "encoder_decoder"

    def record(self, embedding: Weight, context: int, *, select: bool) -> Value:
        """With `select`, the result has only the batch's output rows."""
        x = self.embed(embedding)
        for layer, scoring in enumerate(layer_scorings(self.blocks, self.tensors, self.layers, context, self.causal)):
            x = self.layer(x, layer, scoring, select=select and layer == self.layers - 1)
        if self.blocks.output_norm:
            x = self.norm(x, "output_norm")
        if embedding.shape[1] != x.width:
            (x,) = self.graph.linear(x, self.projection("project_out", None, embedding.shape[1], x, biased=False))
        return x

    def embed(self, embedding: Weight) -> Value:
        blocks, graph = self.blocks, self.graph
        x = graph.embed(embedding, "token", scale=blocks.embedding_scale)
        if x.width != blocks.width:
            (x,) = graph.linear(x, self.projection("project_in", None, blocks.width, x, biased=False))
        if blocks.token_types:
            types = self.tensors.weight("token_type_embedding", None, blocks.token_types, blocks.width)
            x = graph.embed(types, "token_type", add_to=x)
        if table := position_table(blocks, self.tensors):
            x = graph.embed(table, "position", add_to=x, offset=blocks.position_offset)
        return self.norm(x, "embedding_norm") if blocks.embedding_norm else x

    def layer(self, x: Value, layer: int, scoring: Scoring, *, select: bool) -> Value:
        blocks, graph, kind = self.blocks, self.graph, ""
        normed = self.enter(x, "attention_norm", layer)
        attended = self.attend(normed, layer, scoring)
        if self.attends_to_source:
            x, kind = self.leave_attention(x, attended, kind, layer), "cross_"
            attended = self.attend_to_source(self.enter(x, "cross_attention_norm", layer), layer)
        if select:  # no attention follows, so the other rows have done their job
            x, attended = graph.select_outputs(x), graph.select_outputs(attended)
            normed = graph.select_outputs(normed) if blocks.branches == "parallel_one_norm" else normed
        summed = self.leave_attention(x, attended, kind, layer)
        if blocks.branches != "parallel_one_norm":
            normed = self.enter(summed if blocks.branches == "serial" else x, "feed_forward_norm", layer)
        branch = self.mix_experts if blocks.experts and layer not in blocks.dense_layers else self.feed_forward
        return self.leave(summed, branch(normed, layer, self.addend(summed)), "feed_forward", layer)

    def enter(self, x: Value, role: str, layer: int) -> Value:
        return x if self.blocks.norm_placement == "after" else self.norm(x, role, layer)

    def addend(self, residual: Value) -> Value | None:
        """A branch's last product adds the residual itself, unless a norm comes between them."""
        return None if self.blocks.norm_placement == "around" else residual

    def leave(self, residual: Value, result: Value, branch: str, layer: int) -> Value:
        if self.blocks.norm_placement == "around":
            return self.graph.add(residual, self.norm(result, f"{branch}_output_norm", layer))
        return self.norm(result, f"{branch}_norm", layer) if self.blocks.norm_placement == "after" else result

    def attend(self, x: Value, layer: int, scoring: Scoring) -> Value:
        blocks, biased = self.blocks, self.blocks.attention_bias
        kv_width = blocks.kv_heads * blocks.head_dim
        widths = {"query": blocks.heads * blocks.head_dim, "key": kv_width, "value": kv_width}
        if blocks.fused_attention == "no":
            projections = [self.projection(role, layer, width, x, biased) for role, width in widths.items()]
        else:
            groups = blocks.kv_heads if blocks.fused_attention == "grouped" else 1
            projections = self.tensors.split("query_key_value", layer, widths, x.width, biased, groups)
        query, key, value = self.graph.linear(x, *projections)
        if blocks.query_key_norm:
            query = self.norm(query, "query_norm", layer, blocks.head_dim)
            key = self.norm(key, "key_norm", layer, blocks.head_dim)
        return self.graph.attention(query, key, value, scoring, layer=layer, causal=self.causal)

    def attend_to_source(self, x: Value, layer: int) -> Value:
        blocks = self.blocks
        projection = self.projection("cross_query", layer, blocks.heads * blocks.head_dim, x, blocks.attention_bias)
        return self.graph.cross_attention(*self.graph.linear(x, projection), layer=layer, scale=blocks.attention_scale)

    def leave_attention(self, residual: Value, attended: Value, kind: str, layer: int) -> Value:
        blocks = self.blocks
        output = self.projection(f"{kind}attention_output", layer, blocks.width, attended, blocks.attention_output_bias)
        (result,) = self.graph.linear(
            attended, output, scale=blocks.attention_output_scale, add_to=self.addend(residual)
        )
        return self.leave(residual, result, f"{kind}attention", layer)

    def feed_forward(self, x: Value, layer: int, add_to: Value | None, *, shared: bool = False) -> Value:
        blocks, biased = self.blocks, self.blocks.feed_forward_bias
        kind, width = ("shared_", blocks.shared_expert_width) if shared else ("", self.inner_width)
        roles = ("gate", "up") if blocks.gated else ("up",)
        if blocks.fused_gate:
            widening = self.tensors.split("gate_up", layer, dict.fromkeys(roles, width), x.width, biased)
        else:
            widening = [self.projection(kind + role, layer, width, x, biased) for role in roles]
        (inner,) = self.graph.linear(x, *widening, activation=blocks.activation, gated=blocks.gated)
        down = self.projection(f"{kind}down", layer, blocks.width, inner, biased)
        return self.graph.linear(inner, down, scale=blocks.feed_forward_output_scale, add_to=add_to)[0]

    def mix_experts(self, x: Value, layer: int, add_to: Value | None) -> Value:
        blocks = self.blocks
        if blocks.shared_expert_width:
            add_to = self.feed_forward(x, layer, add_to, shared=True)
        (logits,) = self.graph.linear(x, self.projection("router", layer, blocks.experts, x, biased=False))
        gates, ups = (
            self.of_experts(role, layer, blocks.expert_width, x.width) for role in ("expert_gate", "expert_up")
        )
        experts = list(map(Expert, gates, ups, self.of_experts("expert_down", layer, x.width, blocks.expert_width)))
        return self.graph.experts(
            x,
            logits,
            experts,
            activation=blocks.activation,
            top_k=blocks.experts_per_token,
            renormalize=blocks.renormalize_experts,
            add_to=add_to,
        )

    def of_experts(self, role: str, layer: int, rows: int, columns: int) -> list[Weight]:
        if self.blocks.stacked_experts:
            return self.tensors.unstack(role, layer, self.blocks.experts, rows, columns)
        return [self.tensors.weight(role, layer, rows, columns, expert=index) for index in range(self.blocks.experts)]

    def norm(self, x: Value, role: str, layer: int | None = None, group: int | None = None) -> Value:
        blocks, length = self.blocks, group or x.width
        gain = replace(self.tensors.weight(role, layer, length), base=blocks.norm_gain_base)
        bias = self.tensors.bias(role, layer, length) if blocks.norm_bias else None
        return self.graph.norm(
            x, gain, bias, subtract_mean=blocks.norm == "layer", epsilon=blocks.norm_epsilon, group=group
        )

    def projection(self, role: str, layer: int | None, rows: int, x: Value, biased: bool) -> Projection:
        matrix = self.tensors.weight(role, layer, rows, x.width)
        return Projection(matrix, self.tensors.bias(role, layer, rows) if biased else None)
