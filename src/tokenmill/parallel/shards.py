"""From a whole graph and a list of devices to what each device holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count, islice

from tokenmill.config.devices import HOST, Device, DeviceGroups
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import SettingsError
from tokenmill.ops.cache import PoolSizes
from tokenmill.ops.graph import Embed, Experts, Graph, weights_of
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.parallel.layers import Placement, cut, deal_layers
from tokenmill.parallel.port import Port
from tokenmill.parallel.tensors import split_by_tensor
from tokenmill.wording import counted


@dataclass(frozen=True)
class Shard:
    device: Device
    graph: Graph
    encodings: Mapping[Weight, Encoding]
    port: Port
    layers: range  # those of the model that it has a part of
    has_all_experts: bool  # It runs the routed experts of the other shards' layers too.
    kv_cache: str
    host_cache_layers: frozenset[int]  # On a GPU, these of its layers keep their cache in the host's memory.
    gives_result: bool

    @property
    def multiplies(self) -> bool:
        """Says whether it does more than look tokens up."""
        return bool(self.layers) or self.has_all_experts

    def own_pools(self, whole: PoolSizes) -> PoolSizes:
        """All shards have the same blocks, so one block table serves them all."""
        return replace(whole, dtype=self.kv_cache, host_layers=self.host_cache_layers)


def host_layer_counts(graph: Graph, settings: ModelSettings) -> tuple[int, int]:
    """Gives how many layers are to run on the CPU: of the graph itself, and of its encoder."""
    if not graph.cache_groups:
        return max(settings.cpu_layers, settings.encoder_cpu_layers), 0
    return settings.cpu_layers, settings.encoder_cpu_layers if graph.encoder else 0


def has_host_experts(graph: Graph, settings: ModelSettings) -> bool:
    """A flag applies to every model of a server, so one without experts passes over it."""
    return settings.cpu_experts and any(isinstance(op, Experts) for op in graph.ops)


def divide(
    graph: Graph,
    groups: DeviceGroups,
    settings: ModelSettings,
    encodings: Mapping[Weight, Encoding],
    host_encodings: Mapping[Weight, Encoding],
) -> tuple[Shard, ...]:
    """Gives the shards by rank. `host_encodings` replace the others in the shard on the CPU, which comes first."""
    host_layers, host_encoder_layers = host_layer_counts(graph, settings)
    if (left := graph.num_layers - host_layers) < len(groups):
        raise SettingsError(
            f"it has {counted(left, 'layer')}{' besides those on the CPU' * (host_layers > 0)}, too few for "
            f"{len(groups)} groups. Use fewer groups, or partition by tensor."
        )
    host_experts = has_host_experts(graph, settings)
    has_host = bool(host_layers or host_encoder_layers or host_experts) or _has_host_table(graph, groups, settings)
    own_groups, groups = range(has_host, has_host + len(groups)), ((HOST,),) * has_host + groups
    ranks = count()
    placement = Placement(
        [tuple(islice(ranks, len(group))) for group in groups],
        deal_layers(graph, host_layers, own_groups),
        deal_layers(graph.encoder, host_encoder_layers, own_groups),
        host_experts,
    )
    host_settings = replace(settings, kv_cache=settings.host_kv_cache)
    types = [(host_settings, {**encodings, **host_encodings})] * has_host + [(settings, encodings)] * len(own_groups)
    return tuple(
        _shard(graph, placement, group, Port(rank, placement.ranks[group]), device, *types[group])
        for group, devices in enumerate(groups)
        for rank, device in zip(placement.ranks[group], devices, strict=True)
    )


def _has_host_table(graph: Graph, groups: DeviceGroups, settings: ModelSettings) -> bool:
    """A table that is also the output head has to be on the GPU anyway, so moving it would free nothing."""
    lookup, head = graph.ops[0], graph.ops[-1]
    assert isinstance(lookup, Embed)
    return settings.host_embeddings and groups[0][0].is_gpu and lookup.table not in weights_of(head)


def _shard(
    graph: Graph,
    placement: Placement,
    group: int,
    port: Port,
    device: Device,
    settings: ModelSettings,
    encodings: Mapping[Weight, Encoding],
) -> Shard:
    if len(placement.ranks) > 1:
        graph = cut(graph, placement, group, port)
    if len(port.group) > 1:
        graph, encodings = split_by_tensor(graph, encodings, port)
    first_layer = sum(owner < group for owner in placement.layer_groups)
    # Only keys and values may lie in the host's memory. A recurrent state is written whole in every step.
    with_keys = sorted(layer for each in graph.cache_groups if each.kind != "recurrent" for layer in each.layers)
    on_host = len(with_keys) * settings.host_kv_cache_percent // 100 if device.is_gpu else 0
    return Shard(
        device=device,
        graph=graph,
        encodings={weight: encodings[weight] for weight in graph.weights() if weight in encodings},
        port=port,
        layers=range(first_layer, first_layer + placement.layer_groups.count(group)),
        has_all_experts=placement.host_experts and group == 0,
        kv_cache=settings.kv_cache,
        host_cache_layers=frozenset(with_keys[len(with_keys) - on_host :]),
        gives_result=port.rank == placement.ranks[-1][0],
    )
