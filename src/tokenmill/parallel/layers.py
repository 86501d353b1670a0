"""Partition by layer: which group of devices runs each op, and one group's part of the graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from tokenmill.errors import SettingsError
from tokenmill.ops.graph import Attention, Experts, Graph, HeadLinear, Linear, StoreSource, Value, weights_of
from tokenmill.parallel.port import Port


@dataclass(frozen=True)
class Placement:
    """Groups are numbered in the order in which a token passes through them."""

    ranks: Sequence[Sequence[int]]  # of each group
    layer_groups: Sequence[int]  # the group of each layer of the graph
    encoder_layer_groups: Sequence[int]  # and of its encoder, if it has one
    host_experts: bool  # Group 0 runs the routed experts of every layer.


def deal_layers(graph: Graph | None, host_layers: int, groups: range) -> list[int]:
    """Gives the group of each layer. Group 0 takes the first `host_layers`, and `groups` the rest, by equal work."""
    if graph is None:
        return []
    costs, dealt = _layer_costs(graph)[host_layers:], [0] * min(host_layers, graph.num_layers)
    last_cut = _last_cut(graph)
    if (
        last_cut < host_layers < graph.num_layers
        or last_cut - host_layers < len(groups) - 1 < graph.num_layers - host_layers
    ):
        raise SettingsError(
            f"its layers from {last_cut} on share their cache, so they must stay on one device. "
            "Use fewer groups or fewer --cpu-layers."
        )
    for place, group in enumerate(groups):
        if costs:
            count = _fair_count(costs, len(groups) - place, last_cut - len(dealt))
            dealt, costs = dealt + [group] * count, costs[count:]
    return dealt


def cut(graph: Graph, placement: Placement, group: int, port: Port) -> Graph:
    """Gives the group's ops. Its cache has only its own layers."""
    part = _cut_ops(graph, placement.layer_groups, placement, group, port)
    if graph.encoder:
        part.encoder = _cut_ops(graph.encoder, placement.encoder_layer_groups, placement, group, port)
    return part


def _cut_ops(graph: Graph, layer_groups: Sequence[int], placement: Placement, group: int, port: Port) -> Graph:
    """All groups meet their sends and receives in the order of the whole graph, so none can wait in a circle."""
    own_caches = (
        replace(cache, layers=tuple(layer for layer in cache.layers if placement.layer_groups[layer] == group))
        for cache in graph.cache_groups
    )
    part = Graph(graph.num_layers, tuple(own_caches))
    holders: dict[Value, list[int]] = {}  # the group that made it, and those that it was sent to
    received: dict[Value, Value] = {}
    selected = graph.selected_values()
    for op, owner in zip(graph.ops, _owners(graph, layer_groups, placement), strict=True):
        for value in op.inputs:
            if owner in holders[value]:
                continue
            maker = holders[value][0]
            holders[value].append(owner)
            senders, receivers = placement.ranks[maker], placement.ranks[owner]
            if group == maker:
                part.collective(partial(port.send, receivers[senders.index(port.rank) :: len(senders)]), value)
            elif group == owner:
                sender = senders[receivers.index(port.rank) % len(senders)]
                receive = partial(port.receive, sender)
                (received[value],) = part.collective(receive, widths=[value.width], selected=value in selected)
        holders |= {value: [owner] for value in op.outputs}
        if owner == group:
            part.ops.append(replace(op, inputs=tuple(received.get(value, value) for value in op.inputs)))
    return part


def _owners(graph: Graph, layer_groups: Sequence[int], placement: Placement) -> list[int]:
    """Group 0 looks the tokens up. An encoder's keys and values are made where the decoder's layer will read them."""
    places = zip(_layers(graph), _source_flags(graph), strict=True)
    owners = [0, *[(placement.layer_groups if is_source else layer_groups)[layer] for layer, is_source in places][1:]]
    moved = (placement.host_experts and isinstance(op, Experts) for op in graph.ops)
    return [0 if is_moved else owner for owner, is_moved in zip(owners, moved, strict=True)]


def _layers(graph: Graph) -> list[int]:
    """Gives each op's layer. What comes before the layers counts to the first, and what follows them to the last."""
    layers, layer = [], 0
    for op in graph.ops:
        layer = next((weight.layer for weight in weights_of(op) if weight.layer is not None), layer)
        layers.append(layer)
    return layers


def _source_flags(graph: Graph) -> list[bool]:
    """Says for each op whether it serves a decoder's cross-attention."""
    stored = {value for op in graph.ops if isinstance(op, StoreSource) for value in op.inputs}
    return [not stored.isdisjoint(op.inputs + op.outputs) for op in graph.ops]


def _layer_costs(graph: Graph) -> list[int]:
    """Counts multiplications per token. The last layer's include the output head, which can outweigh several layers."""
    costs = [0] * graph.num_layers
    for op, layer, is_source in zip(graph.ops, _layers(graph), _source_flags(graph), strict=True):
        if isinstance(op, Linear | HeadLinear | Experts) and not is_source:
            size = sum(weight.size for weight in weights_of(op))
            costs[layer] += size * op.routing.top_k // len(op.experts) if isinstance(op, Experts) else size
    return costs


def _last_cut(graph: Graph) -> int:
    """Gives the last layer that a group may begin with. A layer that reads another's cache must stay with that."""
    sharing = (op for op in graph.ops if isinstance(op, Attention) and op.causal and not op.has_own_keys)
    return min((op.layer for op in sharing), default=graph.num_layers - 1)


def _fair_count(costs: Sequence[int], groups: int, last_cut: int) -> int:
    """Gives how many leading layers come nearest to an even share, and still leave one for each later group."""
    if groups == 1:
        return len(costs)
    totals = list(accumulate(costs))
    counts = range(1, max(1, last_cut - groups + 2) + 1)
    return min(counts, key=lambda count: (abs(totals[count - 1] * groups - totals[-1]), -count))
