"""Gemma 4's per-layer embeddings: a token has a further vector for every layer, which gates its last branch."""

from tokenmill.model.recorder import Recorder
from tokenmill.ops.graph import Value


def record_table(recorder: Recorder, embedded: Value) -> Value:
    """Gives the vectors of all layers side by side. Each is the sum of a looked-up one and a projected one, over √2."""
    config, graph, width = recorder.config, recorder.graph, recorder.config.layer_embedding_width
    projection = recorder.projection("layer_embedding_projection", None, config.layers * width, embedded, biased=False)
    (projected,) = graph.linear(embedded, projection, scale=config.width**-0.5)
    normed = recorder.norm(projected, "layer_embedding_norm", group=width, scale=2**-0.5)
    table = recorder.tensors.weight("layer_embedding", None, config.vocab_size, config.layers * width)
    return graph.embed(table, "token", add_to=normed, scale=(width / 2) ** 0.5)


def record_branch(recorder: Recorder, x: Value, vectors: Value, layer: int) -> Value:
    """Records all but the branch's last norm and its residual sum."""
    config, graph, width = recorder.config, recorder.graph, recorder.config.layer_embedding_width
    (gate,) = graph.linear(x, recorder.projection("layer_embedding_gate", layer, width, x, biased=False))
    gated = graph.gate(gate, graph.select_columns(vectors, layer * width, width), config.activation)
    return graph.linear(gated, recorder.projection("layer_embedding_output", layer, x.width, gated, biased=False))[0]
