"""LFM2's mixer: a short convolution between two gates. Its B, C and x act as a key, a query and a value."""

from tokenmill.model.mixers.recurrent import OUTPUT_ROLE, cache, convolve
from tokenmill.model.recorder import Recorder
from tokenmill.ops.graph import Value
from tokenmill.spec.layers import LayerSpec

__all__ = ["OUTPUT_ROLE", "cache", "record"]


def record(recorder: Recorder, x: Value, layer: LayerSpec) -> Value:
    graph, widths = recorder.graph, dict.fromkeys(("key", "query", "value"), x.width)
    projections = recorder.tensors.split("recurrent_input", layer.index, widths, x.width, biased=False)
    key, query, value = graph.linear(x, *projections)
    (convolved,) = convolve(recorder, [graph.gate(key, value, None)], layer.index, None)
    return graph.gate(query, convolved, None)
