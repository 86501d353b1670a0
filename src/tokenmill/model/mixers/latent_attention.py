"""DeepSeek's multi-head latent attention, in which all heads' keys and values are projections of one short latent.

They are never worked out. Each head's query goes through the transpose of its key projection instead, and so meets the
latent itself. What it gathers from the latents then goes through its value projection. So the cache holds a single
head: the rotated part of the key, which all heads share, followed by the latent.
"""

from tokenmill.model.recorder import Recorder
from tokenmill.model.tensors import part_of
from tokenmill.model.views import transposed_values
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.layers import LayerSpec
from tokenmill.spec.schema import ModelConfig

OUTPUT_ROLE = "attention_output"

_LATENT_EPSILON = 1e-6  # The latents' norms do not take the config's epsilon.


def record(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, graph, tensors, index = recorder.config, recorder.graph, recorder.tensors, layer.index
    key_matrices, value_matrices = _head_matrices(recorder, index)
    plain_query, rotated_query = _query(recorder, x, index)
    query = graph.join_heads(rotated_query, graph.head_linear(plain_query, key_matrices), config.heads)

    widths = {"value": config.latent_dim, "key": config.rope_dim}
    latent, rotated_key = graph.linear(x, *tensors.split("latent", index, widths, x.width, biased=False))
    key = graph.join_heads(rotated_key, _norm(recorder, latent, "latent_norm", index), heads=1)
    gathered = graph.attention(query, key, key, scoring=recorder.scorings[index], layer=index, head_dim=key.width)
    return graph.head_linear(gathered, value_matrices)


def cache(config: ModelConfig, layer: LayerSpec, context: int) -> CacheGroup:
    return CacheGroup(kind="full", kv_heads=1, head_dim=config.rope_dim + config.latent_dim)


def _query(recorder: Recorder, x: Value, layer: int) -> tuple[Value, ...]:
    """Gives the part of the heads that has no position, and the part that is to be rotated."""
    config, graph, tensors, heads = recorder.config, recorder.graph, recorder.tensors, recorder.config.heads
    if config.query_latent_dim:
        rows = {"query": config.query_latent_dim}
        (latent,) = graph.linear(x, *tensors.split("query_latent", layer, rows, x.width, biased=False))
        x = _norm(recorder, latent, "query_latent_norm", layer)
    widths = {"query": heads * (config.head_dim - config.rope_dim), "key": heads * config.rope_dim}
    return graph.linear(x, *tensors.split("query", layer, widths, x.width, biased=False, groups=heads))


def _norm(recorder: Recorder, x: Value, role: str, layer: int) -> Value:
    gain = recorder.tensors.weight(role, layer, x.width)
    return recorder.graph.norm(x, gain, None, subtract_mean=False, epsilon=_LATENT_EPSILON)


def _head_matrices(recorder: Recorder, layer: int) -> tuple[list[Weight], list[Weight]]:
    """Gives each head's transposed key projection, and its value projection. GGUF stores them just so."""
    config, tensors, heads, latent = (
        recorder.config,
        recorder.tensors,
        recorder.config.heads,
        recorder.config.latent_dim,
    )
    key_dim, value_dim = config.head_dim - config.rope_dim, config.latent_value_dim
    if not tensors.has("latent_key_value", layer):
        keys = tensors.unstack("latent_key", layer, heads, latent, key_dim, biased=False, transposed=False)
        values = tensors.unstack("latent_value", layer, heads, value_dim, latent, biased=False, transposed=False)
        return [each.matrix for each in keys], [each.matrix for each in values]

    both = tensors.weight("latent_key_value", layer, heads * (key_dim + value_dim), latent)
    starts = range(0, both.shape[0], key_dim + value_dim)
    stored = (part_of(both, "key", start, key_dim).tensor for start in starts)
    return (
        [Weight("key", layer, (latent, key_dim), each and transposed_values(each)) for each in stored],
        [part_of(both, "value", start + key_dim, value_dim) for start in starts],
    )
