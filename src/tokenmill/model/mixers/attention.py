"""Multi-head attention: to all earlier tokens, to a window of them, or to an encoder's source."""

from tokenmill.model.recorder import Recorder
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Value
from tokenmill.spec.layers import LayerSpec
from tokenmill.spec.schema import ModelConfig


def record(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, index, head_dim, biased = recorder.config, layer.index, layer.head_dim, recorder.config.attention_bias
    widths = {"query": config.heads * head_dim, "key": layer.kv_heads * head_dim, "value": layer.kv_heads * head_dim}
    if config.fused_attention == "no":
        projections = [recorder.projection(role, index, width, x, biased) for role, width in widths.items()]
    else:
        groups = layer.kv_heads if config.fused_attention == "grouped" else 1
        projections = recorder.tensors.split("query_key_value", index, widths, x.width, biased, groups)
    query, key, value = recorder.graph.linear(x, *projections)
    if config.query_key_norm:
        query = recorder.norm(query, "query_norm", index, head_dim)
        key = recorder.norm(key, "key_norm", index, head_dim)
    scoring = recorder.scorings[index]
    return recorder.graph.attention(query, key, value, scoring, layer=index, head_dim=head_dim, causal=recorder.causal)


def record_cross(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, graph = recorder.config, recorder.graph
    width = config.heads * layer.head_dim
    (query,) = graph.linear(x, recorder.projection("cross_query", layer.index, width, x, config.attention_bias))
    return graph.cross_attention(query, layer=layer.index, head_dim=layer.head_dim, scale=config.attention_scale)


def cache(config: ModelConfig, layer: LayerSpec, context: int) -> CacheGroup:
    # A window that the context never outgrows gives nothing back. Nor does one whose pool holds sources too.
    if layer.window and layer.window < context and config.network == "decoder":
        return CacheGroup(kind="window", kv_heads=layer.kv_heads, head_dim=layer.head_dim, window=layer.window)
    return CacheGroup(kind="full", kv_heads=layer.kv_heads, head_dim=layer.head_dim)
