"""The one forward function. It runs once, to record the graph that every step replays."""

from dataclasses import replace

from tokenmill.model.stack import Stack
from tokenmill.model.tensors import TensorFinder
from tokenmill.model.views import unit_rows
from tokenmill.ops.graph import Graph, KvShape, Projection, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec import ModelSpec


def record_forward(spec: ModelSpec, tensors: TensorFinder, max_context: int | None = None) -> Graph:
    """An encoder-decoder model's graph is its decoder's, and holds the encoder's. `max_context` matters to LongRoPE."""
    config, causal = spec.config, spec.config.network != "encoder"
    context = min(max_context or config.trained_context, config.trained_context)
    graph = Graph(KvShape(config.layers if causal else 0, config.kv_heads, config.head_dim))
    tensors = tensors if causal else tensors.for_encoder()
    stack = Stack(config, tensors, graph, causal=causal)
    embedding = tensors.weight("token_embedding", None, config.vocab_size, config.embedding_width)
    if config.network == "encoder_decoder":
        graph.encoder = _record_source(stack, embedding, context)

    x = stack.record(embedding, context, select=causal or config.head != "none")
    if causal:
        _predict_tokens(stack, x, embedding)
    elif config.head == "masked_lm":
        (x,) = graph.linear(x, stack.projection("head_transform", None, x.width, x, True), activation=config.activation)
        _predict_tokens(stack, stack.norm(x, "head_norm"), embedding)
    elif config.head == "classifier":
        (x,) = graph.linear(x, stack.projection("pooler", None, x.width, x, True), soft_cap=1.0)  # tanh
        graph.linear(x, stack.projection("classifier", None, config.labels, x, True))
    tensors.check()
    return graph


def _record_source(decoder: Stack, embedding: Weight, context: int) -> Graph:
    """The encoder, and then the keys and values that each layer of the decoder will attend to."""
    config = decoder.config
    graph = Graph(replace(decoder.graph.kv_shape, layers=0))
    x = Stack(config, decoder.tensors.for_encoder(), graph, causal=False).record(embedding, context, select=False)
    rows, biased = config.kv_heads * config.head_dim, config.attention_bias
    for layer in range(config.layers):
        projections = (decoder.projection(role, layer, rows, x, biased) for role in ("cross_key", "cross_value"))
        graph.store_source(*graph.linear(x, *projections), layer=layer)
    return graph


def _predict_tokens(stack: Stack, x: Value, embedding: Weight) -> None:
    config, tensors = stack.config, stack.tensors
    if config.tied_head:
        tensors.ignore("head")  # some checkpoints store the tied tensor twice
    head = embedding if config.tied_head else tensors.weight("head", None, *embedding.shape)
    if config.normalize_head:
        head = replace(head, role="head", tensor=head.tensor and unit_rows(head.tensor))
    bias = tensors.bias("head", None, config.vocab_size) if config.head_bias else None
    stack.graph.linear(x, Projection(head, bias), scale=config.logit_scale, soft_cap=config.logit_soft_cap)
