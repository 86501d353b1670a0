"""The part of a layer that treats each token by itself: a dense MLP, or a mixture of experts.

The last product of either adds its result to `add_to`, if there is one, which saves a pass over the rows.
"""

from tokenmill.model.recorder import Recorder
from tokenmill.ops.graph import Expert, Value
from tokenmill.ops.weights import Weight
from tokenmill.spec.layers import LayerSpec


def record(recorder: Recorder, x: Value, layer: LayerSpec, add_to: Value | None) -> Value:
    if layer.feed_forward == "experts":
        return _experts(recorder, x, layer.index, add_to)
    return _dense(recorder, x, layer.index, layer.inner_width, add_to)


def _dense(recorder: Recorder, x: Value, layer: int, width: int, add_to: Value | None, prefix: str = "") -> Value:
    config, graph, biased = recorder.config, recorder.graph, recorder.config.feed_forward_bias
    roles = ("gate", "up") if config.gated else ("up",)
    if config.fused_gate:
        widening = recorder.tensors.split("gate_up", layer, dict.fromkeys(roles, width), x.width, biased)
    else:
        widening = [recorder.projection(prefix + role, layer, width, x, biased) for role in roles]
    (inner,) = graph.linear(x, *widening, activation=config.activation, gated=config.gated)
    down = recorder.projection(f"{prefix}down", layer, config.width, inner, biased)
    return graph.linear(inner, down, scale=config.feed_forward_output_scale, add_to=add_to)[0]


def _experts(recorder: Recorder, x: Value, layer: int, add_to: Value | None) -> Value:
    config, graph = recorder.config, recorder.graph
    if config.shared_expert_width:
        add_to = _dense(recorder, x, layer, config.shared_expert_width, add_to, prefix="shared_")
    (logits,) = graph.linear(x, recorder.projection("router", layer, config.experts, x, biased=False))
    gates, ups = (
        _of_each_expert(recorder, role, layer, config.expert_width, x.width) for role in ("expert_gate", "expert_up")
    )
    downs = _of_each_expert(recorder, "expert_down", layer, x.width, config.expert_width)
    return graph.experts(
        x,
        logits,
        list(map(Expert, gates, ups, downs)),
        activation=config.activation,
        top_k=config.experts_per_token,
        renormalize=config.renormalize_experts,
        add_to=add_to,
    )


def _of_each_expert(recorder: Recorder, role: str, layer: int, rows: int, columns: int) -> list[Weight]:
    config, tensors = recorder.config, recorder.tensors
    if config.stacked_experts:
        return tensors.unstack(role, layer, config.experts, rows, columns)
    return [tensors.weight(role, layer, rows, columns, expert=index) for index in range(config.experts)]
