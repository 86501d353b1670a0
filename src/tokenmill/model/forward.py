"""The one forward function. It runs once, to record the graph that every step replays."""

from dataclasses import replace

from tokenmill.model.recorder import Recorder
from tokenmill.model.stack import Stack
from tokenmill.model.tensors import TensorFinder
from tokenmill.model.views import unit_rows
from tokenmill.ops.graph import Graph, Mtp, Projection, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec import ModelSpec


def record_forward(
    spec: ModelSpec,
    tensors: TensorFinder,
    max_context: int | None = None,
    *,
    with_mtp: bool = False,
    with_images: bool = False,
) -> Graph:
    """An encoder-decoder model's graph is its decoder's, and holds the encoder's. `max_context` matters to LongRoPE.

    `with_images` lets a decoder take a batch's ImageInputs, and changes nothing for text.
    """
    config, causal = spec.config, spec.config.network != "encoder"
    context = min(max_context or config.trained_context, config.trained_context)
    tensors = tensors if causal else tensors.for_encoder()
    embedding = tensors.weight("token_embedding", None, config.vocab_size, config.embedding_width)
    stack = Stack(config, tensors, context, causal=causal, with_mtp=with_mtp, with_images=with_images)
    graph, recorder = stack.graph, stack.recorder
    if config.network == "encoder_decoder":
        graph.encoder = _record_source(stack, embedding, context)

    x = stack.record(embedding, select=(causal or config.head != "none") and not with_mtp)
    if with_mtp:
        _predict_tokens_with_mtp(stack, x, embedding, context)
    elif causal or config.head == "next_token":
        _predict_tokens(recorder, x, embedding)
    elif config.head == "masked_lm":
        _predict_tokens(recorder, _transform(recorder, x), embedding)
    elif config.head == "normed_classifier":
        graph.linear(_transform(recorder, x), recorder.projection("classifier", None, config.labels, x, biased=True))
    elif config.head == "last_token_classifier":
        graph.linear(x, recorder.projection("classifier", None, config.labels, x, biased=False))
    elif config.head == "classifier":
        (x,) = graph.linear(x, recorder.projection("pooler", None, x.width, x, biased=True), soft_cap=1.0)  # tanh
        graph.linear(x, recorder.projection("classifier", None, config.labels, x, biased=True))
    tensors.check()
    return graph


def _record_source(decoder: Stack, embedding: Weight, context: int) -> Graph:
    """Records the encoder, and then the keys and values that each layer of the decoder will attend to."""
    recorder = decoder.recorder
    encoder = Stack(recorder.config, recorder.tensors.for_encoder(), context, causal=False)
    graph, x = encoder.graph, encoder.record(embedding, select=False)
    graph.cache_groups = decoder.graph.cache_groups
    for layer in decoder.layers:
        rows, biased = layer.kv_heads * layer.head_dim, recorder.config.attention_bias
        projections = (recorder.projection(role, layer.index, rows, x, biased) for role in ("cross_key", "cross_value"))
        graph.store_source(*graph.linear(x, *projections), layer=layer.index)
    return graph


def _predict_tokens_with_mtp(decoder: Stack, x: Value, embedding: Weight, context: int) -> None:
    """Records the decoder's head, and the MTP layer's graph. `x` has every row, because that layer needs them all."""
    graph, config = decoder.graph, decoder.recorder.config
    stack = Stack(config, decoder.recorder.tensors.for_mtp(config.layers), context, causal=True, with_mtp=True)
    stack.graph.cache_groups = graph.cache_groups
    graph.mtp = Mtp(stack.graph)
    graph.collective(graph.mtp.keep, x)
    _predict_tokens(decoder.recorder, graph.select_outputs(x), embedding)
    head, predicted = graph.ops[-1], stack.record_mtp(embedding, graph.mtp)
    stack.graph.ops.append(replace(head, inputs=(predicted,), outputs=(Value(config.vocab_size),)))


def _transform(recorder: Recorder, x: Value) -> Value:
    config = recorder.config
    transform = recorder.projection("head_transform", None, x.width, x, config.head_transform_bias)
    (x,) = recorder.graph.linear(x, transform, activation=config.head_activation)
    return recorder.norm(x, "head_norm")


def _predict_tokens(recorder: Recorder, x: Value, embedding: Weight) -> None:
    config, tensors = recorder.config, recorder.tensors
    if config.tied_head:
        tensors.ignore("head")  # some checkpoints store the tied tensor twice
    head = embedding if config.tied_head else tensors.weight("head", None, *embedding.shape)
    if config.normalize_head:
        head = replace(head, role="head", tensor=head.tensor and unit_rows(head.tensor))
    bias = tensors.bias("head", None, config.vocab_size) if config.head_bias else None
    recorder.graph.linear(x, Projection(head, bias), scale=config.logit_scale, soft_cap=config.logit_soft_cap)
