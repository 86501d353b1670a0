"""The one forward function. It runs once, to record the graph that every step replays."""

from tokenmill.model.rotary import rotary_for
from tokenmill.model.tensors import TensorFinder
from tokenmill.ops.graph import Graph, KvShape, Projection, Scoring, Value
from tokenmill.spec import ModelSpec


def record_forward(spec: ModelSpec, tensors: TensorFinder) -> Graph:
    graph = _Decoder(spec, tensors).record()
    tensors.check()
    return graph


class _Decoder:
    def __init__(self, spec: ModelSpec, tensors: TensorFinder) -> None:
        self.spec, self.blocks, self.tensors = spec, spec.blocks, tensors
        self.graph = Graph(KvShape(spec.blocks.layers, spec.kv_heads, spec.head_dim))
        self.rotary = rotary_for(spec, tensors)

    def record(self) -> Graph:
        blocks, graph = self.blocks, self.graph
        embedding = self.tensors.weight("token_embedding", None, blocks.vocab_size, blocks.width)
        x = graph.embed(embedding, "token")
        if blocks.positions == "learned":
            table = self.tensors.weight("position_embedding", None, blocks.trained_context, blocks.width)
            x = graph.embed(table, "position", add_to=x)

        for layer in range(blocks.layers):
            attended = self.attend(self.norm(x, "attention_norm", layer), layer)
            if layer == blocks.layers - 1:  # the cache is filled, so the other rows have done their job
                x, attended = graph.select_outputs(x), graph.select_outputs(attended)
            output = self.projection("attention_output", layer, blocks.width, attended, blocks.attention_output_bias)
            (x,) = graph.linear(attended, output, add_to=x)
            x = self.feed_forward(x, layer)

        if blocks.tied_head:
            self.tensors.ignore("head")  # some checkpoints store the tied tensor twice
        head = embedding if blocks.tied_head else self.tensors.weight("head", None, blocks.vocab_size, blocks.width)
        graph.linear(self.norm(x, "output_norm", None), Projection(head))
        return graph

    def attend(self, x: Value, layer: int) -> Value:
        kv_width, biased = self.spec.kv_heads * self.spec.head_dim, self.blocks.attention_bias
        widths = {"query": self.blocks.heads * self.spec.head_dim, "key": kv_width, "value": kv_width}
        if self.blocks.fused_attention:
            projections = self.tensors.split("query_key_value", layer, widths, x.width, biased)
        else:
            projections = [self.projection(role, layer, width, x, biased) for role, width in widths.items()]
        query, key, value = self.graph.linear(x, *projections)
        return self.graph.attention(query, key, value, Scoring(self.spec.head_dim**-0.5, self.rotary), layer=layer)

    def feed_forward(self, x: Value, layer: int) -> Value:
        blocks, biased = self.blocks, self.blocks.feed_forward_bias
        normed = self.norm(x, "feed_forward_norm", layer)
        roles = ("gate", "up") if blocks.gated else ("up",)
        widening = [self.projection(role, layer, self.spec.inner_width, normed, biased) for role in roles]
        (inner,) = self.graph.linear(normed, *widening, activation=blocks.activation, gated=blocks.gated)
        return self.graph.linear(inner, self.projection("down", layer, blocks.width, inner, biased), add_to=x)[0]

    def norm(self, x: Value, role: str, layer: int | None) -> Value:
        gain = self.tensors.weight(role, layer, x.width)
        bias = self.tensors.bias(role, layer, x.width) if self.blocks.norm_bias else None
        return self.graph.norm(
            x, gain, bias, subtract_mean=self.blocks.norm == "layer", epsilon=self.blocks.norm_epsilon
        )

    def projection(self, role: str, layer: int, rows: int, x: Value, biased: bool) -> Projection:
        matrix = self.tensors.weight(role, layer, rows, x.width)
        return Projection(matrix, self.tensors.bias(role, layer, rows) if biased else None)
