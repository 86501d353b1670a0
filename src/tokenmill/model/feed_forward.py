"""The part of a layer that treats each token by itself: a dense MLP, or a mixture of experts.

The last product of either adds its result to `add_to`, if there is one, which saves a pass over the rows.
"""

from dataclasses import replace

from tokenmill.model.recorder import Recorder
from tokenmill.model.tensors import split_projection
from tokenmill.ops.graph import Expert, Projection, Routing, Value
from tokenmill.spec.layers import LayerSpec


def record(recorder: Recorder, x: Value, normed: Value, layer: LayerSpec, add_to: Value | None) -> Value:
    """`normed` is `x` after the branch's first norm."""
    if layer.feed_forward == "experts_beside_dense":
        return _experts_beside_dense(recorder, x, normed, layer)
    if layer.feed_forward == "experts":
        return _experts(recorder, normed, normed, layer.index, _shared_expert(recorder, normed, layer.index, add_to))
    return _dense(recorder, normed, layer.index, layer.inner_width, add_to)


def _dense(recorder: Recorder, x: Value, layer: int, width: int, add_to: Value | None, prefix: str = "") -> Value:
    config, graph, biased = recorder.config, recorder.graph, recorder.config.feed_forward_bias
    roles = ("gate", "up") if config.gated else ("up",)
    if config.fused_gate:
        widening = recorder.tensors.split(f"{prefix}gate_up", layer, dict.fromkeys(roles, width), x.width, biased)
    else:
        widening = [recorder.projection(prefix + role, layer, width, x, biased) for role in roles]
    (inner,) = graph.linear(x, *widening, activation=config.activation, gated=config.gated)
    down = recorder.projection(f"{prefix}down", layer, config.width, inner, biased)
    return graph.linear(inner, down, scale=config.feed_forward_output_scale, add_to=add_to)[0]


def _shared_expert(recorder: Recorder, x: Value, layer: int, add_to: Value | None) -> Value | None:
    """Adds what the expert that every token goes through gives, if the model has one."""
    config, graph = recorder.config, recorder.graph
    if not config.shared_expert_width:
        return add_to
    if not config.shared_expert_gate:
        return _dense(recorder, x, layer, config.shared_expert_width, add_to, prefix="shared_")
    result = _dense(recorder, x, layer, config.shared_expert_width, None, prefix="shared_")
    matrix = replace(recorder.tensors.weight("shared_expert_gate", layer, 1, x.width), role="shared_expert_gate")
    (logit,) = graph.linear(x, Projection(matrix))
    return graph.gate(logit, result, "sigmoid", add_to)


def _experts_beside_dense(recorder: Recorder, x: Value, normed: Value, layer: LayerSpec) -> Value:
    index = layer.index
    dense = recorder.norm(_dense(recorder, normed, index, layer.inner_width, None), "dense_output_norm", index)
    for_router = recorder.norm(x, "router_norm", index, scale=x.width**-0.5)
    mixed = _experts(recorder, recorder.norm(x, "experts_norm", index), for_router, index, None)
    return recorder.graph.add(dense, recorder.norm(mixed, "experts_output_norm", index))


def _experts(recorder: Recorder, x: Value, for_router: Value, layer: int, add_to: Value | None) -> Value:
    config, graph, tensors, count = recorder.config, recorder.graph, recorder.tensors, recorder.config.experts
    (logits,) = graph.linear(for_router, recorder.projection("router", layer, count, x, config.router_bias))
    routing = Routing(
        top_k=config.experts_per_token,
        renormalize=config.renormalize_experts,
        sigmoid=config.router == "sigmoid",
        selection_bias=tensors.vector("selection_bias", layer, count) if config.selection_bias else None,
        groups=config.expert_groups,
        top_groups=config.expert_groups_per_token,
        scale=config.expert_scale * config.feed_forward_output_scale,
        expert_scales=tensors.vector("expert_scales", layer, count) if config.experts_beside_dense else None,
    )
    experts = _find_experts(recorder, layer)
    return graph.experts(x, logits, experts, activation=config.activation, routing=routing, add_to=add_to)


def _find_experts(recorder: Recorder, layer: int) -> list[Expert]:
    """Their matrices may be stored one by one, or stacked by role, or stacked with gate and up in one tensor."""
    config, tensors, width, inner = (
        recorder.config,
        recorder.tensors,
        recorder.config.width,
        recorder.config.expert_width,
    )
    is_fused = tensors.has("expert_gate_up", layer)

    def of_each(role: str, rows: int, columns: int) -> list[Projection]:
        if is_fused or config.stacked_experts or config.expert_bias:
            storage = {"biased": config.expert_bias, "transposed": config.transposed_experts}
            return tensors.unstack(role, layer, config.experts, rows, columns, **storage)
        return [Projection(tensors.weight(role, layer, rows, columns, expert=index)) for index in range(config.experts)]

    downs = of_each("expert_down", width, inner)
    if is_fused:
        groups = inner if config.fused_expert_rows == "alternating" else 1
        halves = {"gate": inner, "up": inner}
        pairs = (split_projection(both, halves, groups) for both in of_each("expert_gate_up", 2 * inner, width))
        return [Expert(gate, up, down) for (gate, up), down in zip(pairs, downs, strict=True)]
    gates = of_each("expert_gate", inner, width) if config.gated else [None] * config.experts
    return list(map(Expert, gates, of_each("expert_up", inner, width), downs))
