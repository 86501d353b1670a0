"""What the mixers with a recurrent state have in common."""

from dataclasses import replace

from tokenmill.model.recorder import Recorder
from tokenmill.model.tensors import part_of
from tokenmill.model.views import negative_exponential
from tokenmill.ops.cache import CacheGroup
from tokenmill.ops.graph import Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.layers import LayerSpec
from tokenmill.spec.schema import Activation, ModelConfig

OUTPUT_ROLE = "recurrent_output"


def cache(config: ModelConfig, layer: LayerSpec, context: int) -> CacheGroup:
    """The graph works out the size of the state from its ops."""
    return CacheGroup(kind="recurrent")


def convolve(recorder: Recorder, values: list[Value], layer: int, activation: Activation | None) -> list[Value]:
    """One stored kernel covers the columns of all the values, in their order."""
    config, tensors, taps = recorder.config, recorder.tensors, recorder.config.convolution_taps
    columns = sum(value.width for value in values)
    kernels = tensors.vector("convolution", layer, columns * taps)
    biases = tensors.bias("convolution", layer, columns) if config.convolution_bias else None
    convolved, start = [], 0
    for value in values:
        kernel = part_of(kernels, "convolution", start * taps, value.width * taps)
        bias = biases and part_of(biases, "convolution", start, value.width)
        convolved.append(recorder.graph.convolution(value, kernel, bias, layer=layer, activation=activation))
        start += value.width
    return convolved


def recur(recorder: Recorder, *inputs: Value, layer: int, skip: Weight | None = None) -> Value:
    """`inputs` are those of a Recurrence."""
    config, tensors = recorder.config, recorder.tensors
    heads, key_heads = config.recurrent_heads, config.recurrent_key_heads
    decay = tensors.vector("decay", layer, heads)
    if decay.tensor and config.stored_decay == "logarithm":
        decay = replace(decay, tensor=negative_exponential(decay.tensor))
    is_tiled = config.recurrent_head_order == "tiled"
    return recorder.graph.recurrence(
        *inputs,
        layer=layer,
        key_heads=[head % key_heads if is_tiled else head * key_heads // heads for head in range(heads)],
        decay=decay,
        step_bias=tensors.bias("time_step", layer, heads),
        skip=skip,
    )
