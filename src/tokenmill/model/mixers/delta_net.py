"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5."""

from tokenmill.model.mixers.recurrent import OUTPUT_ROLE, cache, convolve, recur
from tokenmill.model.recorder import Recorder
from tokenmill.ops.graph import Projection, Value
from tokenmill.spec.layers import LayerSpec

__all__ = ["OUTPUT_ROLE", "cache", "record"]

_LENGTH_EPSILON = 1e-6


def record(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, graph, index, key_dim = recorder.config, recorder.graph, layer.index, recorder.config.recurrent_key_dim
    *heads, gate, update_rate, time_step = graph.linear(x, *_projections(recorder, x, index))
    query, key, value = convolve(recorder, heads, index, config.activation)
    # An RMS norm gives a head the length √key_dim. The key is to have length 1, and the query 1 / √key_dim.
    query = recorder.bare_norm(query, key_dim, _LENGTH_EPSILON / key_dim, scale=1 / key_dim)
    key = recorder.bare_norm(key, key_dim, _LENGTH_EPSILON / key_dim, scale=key_dim**-0.5)
    mixed = recur(recorder, query, key, value, time_step, update_rate, layer=index)
    gain = recorder.tensors.vector("recurrent_norm", index, config.recurrent_value_dim)  # It has no norm_gain_base.
    normed = graph.norm(mixed, gain, None, subtract_mean=False, epsilon=config.norm_epsilon, group=gain.size)
    return graph.gate(gate, normed, "silu")


def _projections(recorder: Recorder, x: Value, layer: int) -> list[Projection]:
    """Gives query, key, value, gate, update rate and time step. Qwen3-Next fuses them by key head in two tensors."""
    config, tensors, groups = recorder.config, recorder.tensors, recorder.config.recurrent_key_heads
    key_width, value_width = groups * config.recurrent_key_dim, config.recurrent_heads * config.recurrent_value_dim
    widths = {"query": key_width, "key": key_width, "value": value_width}
    if tensors.has("recurrent_input", layer):
        heads = tensors.split("recurrent_input", layer, widths | {"gate": value_width}, x.width, False, groups)
    else:
        heads = tensors.split("recurrent_query_key_value", layer, widths, x.width, biased=False)
        heads.append(recorder.projection("recurrent_gate", layer, value_width, x, biased=False))
    rates = dict.fromkeys(("update_rate", "time_step"), config.recurrent_heads)
    if tensors.has("update_rate_time_step", layer):
        return heads + tensors.split("update_rate_time_step", layer, rates, x.width, False, groups)
    return heads + [recorder.projection(role, layer, rows, x, biased=False) for role, rows in rates.items()]
