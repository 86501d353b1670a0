"""Mamba-2, the state-space layer of Granite 4 and Nemotron. Its C, B and x are a query, a key and a value."""

from tokenmill.model.mixers.recurrent import OUTPUT_ROLE, cache, convolve, recur
from tokenmill.model.recorder import Recorder
from tokenmill.ops.graph import Value
from tokenmill.spec.layers import LayerSpec

__all__ = ["OUTPUT_ROLE", "cache", "record"]


def record(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    config, graph, tensors, index = recorder.config, recorder.graph, recorder.tensors, layer.index
    heads, groups = config.recurrent_heads, config.recurrent_key_heads
    key_width, value_width = groups * config.recurrent_key_dim, heads * config.recurrent_value_dim
    widths = {"gate": value_width, "value": value_width, "key": key_width, "query": key_width, "time_step": heads}
    gate, *inputs, time_step = graph.linear(x, *tensors.split("recurrent_input", index, widths, x.width, biased=False))
    value, key, query = convolve(recorder, inputs, index, "silu")
    mixed = recur(recorder, query, key, value, time_step, layer=index, skip=tensors.vector("skip", index, heads))
    gated, gain = graph.gate(gate, mixed, "silu"), tensors.vector("recurrent_norm", index, value_width)
    return graph.norm(gated, gain, None, subtract_mean=False, epsilon=config.norm_epsilon, group=value_width // groups)
