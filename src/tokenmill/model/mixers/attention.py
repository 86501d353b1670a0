"""Multi-head attention: to all earlier tokens, to a window of them, or to an encoder's source."""

from tokenmill.model.recorder import Recorder
from tokenmill.model.tensors import split_projection
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Projection, Value
from tokenmill.spec.layers import LayerSpec
from tokenmill.spec.schema import ModelConfig

OUTPUT_ROLE = "attention_output"


def record(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, graph, index, head_dim = recorder.config, recorder.graph, layer.index, layer.head_dim
    projections = _projections(recorder, x, layer)
    values = dict(zip(projections, graph.linear(x, *projections.values()), strict=True))
    if layer.keys_are_values and "key" in values:
        values["value"] = values["key"]
    for role in ("query", "key"):
        if config.query_key_norm and role in values:
            values[role] = recorder.norm(values[role], f"{role}_norm", index, head_dim)
    if config.value_norm and "value" in values:
        values["value"] = recorder.bare_norm(values["value"], head_dim, config.norm_epsilon)
    attended = graph.attention(
        *(values[role] for role in ("query", "key", "value") if role in values),
        scoring=recorder.scorings[index],
        layer=layer.cache_layer,
        head_dim=head_dim,
        causal=recorder.causal,
        sinks=recorder.tensors.vector("attention_sinks", index, config.heads) if config.attention_sinks else None,
    )
    return graph.gate(values["gate"], attended, "sigmoid") if config.attention_gate else attended


def _projections(recorder: Recorder, x: Value, layer: LayerSpec) -> dict[str, Projection]:
    """Gives the layer's query, and its key, value and gate as far as it has them."""
    config, tensors, index, biased = recorder.config, recorder.tensors, layer.index, recorder.config.attention_bias
    query_width, kv_width = config.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    widths = {"query": 2 * query_width if config.attention_gate else query_width}
    if layer.cache_layer == index:
        widths |= dict.fromkeys(("key",) if layer.keys_are_values else ("key", "value"), kv_width)
    else:  # Some checkpoints keep the weights that such a layer never uses.
        for role in ("key", "value", "key_norm"):
            tensors.ignore(role, index)

    if config.fused_attention == "no":
        found = [recorder.projection(role, index, width, x, biased) for role, width in widths.items()]
    else:
        groups = layer.kv_heads if config.fused_attention == "grouped" else 1
        found = tensors.split("query_key_value", index, widths, x.width, biased, groups)
    projections = dict(zip(widths, found, strict=True))
    if config.attention_gate:
        halves = dict.fromkeys(("query", "gate"), query_width)
        projections |= zip(halves, split_projection(projections["query"], halves, config.heads), strict=True)
    return projections


def record_cross(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, graph = recorder.config, recorder.graph
    width = config.heads * layer.head_dim
    (query,) = graph.linear(x, recorder.projection("cross_query", layer.index, width, x, config.attention_bias))
    return graph.cross_attention(query, layer=layer.index, head_dim=layer.head_dim, scale=config.attention_scale)


def cache(config: ModelConfig, layer: LayerSpec, context: int) -> CacheGroup | None:
    if layer.cache_layer != layer.index:
        return None
    # A window that the context never outgrows gives nothing back. Nor does one whose pool holds sources too.
    if layer.window and layer.window < context and config.network == "decoder":
        return CacheGroup(kind="window", kv_heads=layer.kv_heads, head_dim=layer.head_dim, window=layer.window)
    return CacheGroup(kind="full", kv_heads=layer.kv_heads, head_dim=layer.head_dim)
