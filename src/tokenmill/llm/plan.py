"""Will it fit, and for how many? Worked out from the config, with the arithmetic that loading uses."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.config.devices import HOST, Device, format_groups
from tokenmill.config.settings import KV_CACHE_TYPES, WEIGHT_TYPES, Settings
from tokenmill.errors import SettingsError
from tokenmill.ops.graph import Attention, Graph
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint, make_blueprint
from tokenmill.runner.devices import available_bytes
from tokenmill.runner.preflight import check_models
from tokenmill.runner.remedies import advise

PROCESS_BYTES = 128 << 20  # Python, the server and a tokenizer take about this much.


@dataclass(frozen=True, kw_only=True)
class ShardPlan:
    """What one device holds of a model."""

    device: str
    memory: str  # This names the MemoryPlan that the shard takes from.
    first_layer: int
    layers: int
    has_all_experts: bool  # It holds the routed experts of every layer, under --cpu-experts.
    kv_heads: int
    weight_bytes: int
    scratch_bytes: int
    kv_bytes_per_token: int
    host_kv_bytes_per_token: int  # This many of those bytes lie in the host's memory.


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    """The pool of one group of layers that keep the same kind and size of cache."""

    kind: str  # It is "full", "window" or "recurrent".
    layers: int
    window: int | None
    block_bytes: int  # A block holds 16 tokens, or one recurrent state.
    blocks: int  # `serve` would take this many.
    bytes_by_memory: dict[str, int]  # The keys are the names of the MemoryPlans.


@dataclass(frozen=True, kw_only=True)
class TowerPlan:
    """A vision tower takes nothing until the first image, but this much is kept free for it."""

    memory: str
    parameters: int
    weights: str
    weight_bytes: int
    scratch_bytes: int
    cache_bytes: int  # The latest images' pixels and features lie in the host's memory.
    max_image_tokens: int


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    name: str  # The host's memory is called "cpu", and a GPU's has a name such as "cuda:0".
    available_bytes: int
    process_bytes: int  # On the host this includes the workers. On a GPU it is what the CUDA contexts take.
    total_bytes: int  # This counts the KV caches as full, or leaves them out if the models do not fit.


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    name: str
    family: str
    parameters: int
    layers: int
    kv_heads: int
    head_dim: int
    weights: str
    weight_bytes: int
    weight_bytes_by_type: dict[str, int]  # A quantised file has an entry only for its own type and for F32.
    weight_conversions: list[str]  # Each quantised type that is widened or converted at load gets a sentence.
    kv_cache: str
    kv_bytes_per_token: int
    kv_bytes_per_token_by_type: dict[str, int]
    user_bytes_by_type: dict[str, int]  # One more request of the whole context adds this much to all of the pools.
    caches: list[CachePlan]
    scratch_bytes: int
    swap_bytes: int
    max_context: int
    request_tokens: int  # One full context and any source take this much KV cache. An encoder-only model takes 0.
    max_concurrent: int
    kv_cache_tokens: int  # `serve` would take a pool of this size. It is 0 if `serve` would refuse to start.
    # This many full contexts fit in --kv-cache-tokens, or else in all the memory that is left. None means no limit.
    max_users: int | None
    devices: str
    shares: list[ShardPlan]  # The released JSON calls the shards so.
    vision_tower: TowerPlan | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    memory_bytes: int  # This is the first GPU's memory, or else the host's.
    process_bytes: int
    fits: bool
    advice: str | None  # There is advice only if the models do not fit.
    memories: list[MemoryPlan]
    models: list[ModelPlan]


def plan(settings: Settings, memory_bytes: int | None = None, host_memory_bytes: int | None = None) -> Plan:
    """`memory_bytes` is each GPU's, or the host's if no GPU is used. Both default to what is available now.

    Pools of no given size share what is left evenly.
    """
    blueprints = check_models([make_blueprint(model, settings.devices, weights=False) for model in settings.models])
    sizes = _memory_sizes(blueprints, memory_bytes, host_memory_bytes)
    available = sizes | {HOST: sizes[HOST] - PROCESS_BYTES}
    fits = not budget.overfull(blueprints, available)
    pools = [each.tokens for each in budget.size_pools(blueprints, available)] if fits else [0] * len(blueprints)
    given = budget.taken_bytes(blueprints, [each.settings.kv_cache_tokens or 0 for each in blueprints])
    spare = budget.spare_bytes(blueprints, available, given)
    memories = _plan_memories(blueprints, pools, sizes)
    return Plan(
        memory_bytes=memories[:2][-1].available_bytes,
        process_bytes=PROCESS_BYTES,
        fits=fits,
        advice=None if fits else advise(blueprints, available),
        memories=memories,
        models=[_plan_model(each, tokens, spare) for each, tokens in zip(blueprints, pools, strict=True)],
    )


def _memory_sizes(blueprints: Sequence[Blueprint], given: int | None, host: int | None) -> dict[Device, int]:
    gpus, cap = budget.memories(blueprints)[1:], budget.gpu_cap(blueprints)
    sizes = {HOST: host or (None if gpus else given) or available_bytes(HOST)}
    stated = min(filter(None, (given, cap)), default=None)
    try:
        return sizes | {gpu: stated or available_bytes(gpu) for gpu in gpus}
    except SettingsError as error:
        raise SettingsError(f"{error} To plan for another machine, give each GPU's size with --memory.") from None


def _plan_memories(blueprints: Sequence[Blueprint], pools: list[int], sizes: dict[Device, int]) -> list[MemoryPlan]:
    overheads, taken = budget.overhead_bytes(blueprints), budget.taken_bytes(blueprints, pools)
    for each in (overheads, taken):
        each[HOST] += PROCESS_BYTES
    return [
        MemoryPlan(name=str(memory), available_bytes=size, process_bytes=overheads[memory], total_bytes=taken[memory])
        for memory, size in sizes.items()
    ]


def _plan_model(blueprint: Blueprint, pool_tokens: int, spare: budget.Bytes) -> ModelPlan:
    settings, spec = blueprint.settings, blueprint.spec
    variants = (blueprint.with_settings(weights=dtype) for dtype in WEIGHT_TYPES[1:])
    cache_types = [dtype for dtype in KV_CACHE_TYPES[1:] if not (dtype == "Q16" and blueprint.on_gpu)]
    cache_variants = {dtype: blueprint.with_settings(kv_cache=dtype) for dtype in cache_types}
    return ModelPlan(
        name=blueprint.name,
        family=spec.family,
        parameters=blueprint.parameters,
        layers=spec.config.layers,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        weights=blueprint.precision.label,
        weight_bytes=blueprint.weight_bytes,
        weight_bytes_by_type={each.precision.label: each.weight_bytes for each in variants},
        weight_conversions=blueprint.conversions,
        kv_cache=settings.kv_cache,
        kv_bytes_per_token=blueprint.kv_bytes_per_token,
        kv_bytes_per_token_by_type={dtype: each.kv_bytes_per_token for dtype, each in cache_variants.items()},
        user_bytes_by_type={dtype: _user_bytes(each) for dtype, each in cache_variants.items()},
        caches=_plan_caches(blueprint, pool_tokens),
        scratch_bytes=blueprint.scratch_bytes,
        swap_bytes=budget.swap_bytes(blueprint),
        max_context=blueprint.max_context,
        request_tokens=blueprint.request_tokens,
        max_concurrent=settings.max_concurrent,
        kv_cache_tokens=pool_tokens,
        max_users=_max_users(blueprint, pool_tokens, spare),
        devices=format_groups(blueprint.groups),
        shares=_plan_shards(blueprint),
        vision_tower=_plan_tower(blueprint),
    )


def _plan_tower(blueprint: Blueprint) -> TowerPlan | None:
    if not ((tower := blueprint.planned_tower) and (sizes := blueprint.tower_footprint)):
        return None
    return TowerPlan(
        memory=str(sizes.memory),
        parameters=tower.parameters,
        weights=tower.dtype,
        weight_bytes=sizes.weight_bytes,
        scratch_bytes=sizes.scratch_bytes,
        cache_bytes=sizes.cache_bytes,
        max_image_tokens=tower.most_tokens(blueprint.settings.max_image_tokens),
    )


def _user_bytes(blueprint: Blueprint) -> int:
    one, two = (budget.cache_bytes(blueprint, users * blueprint.request_tokens, users).total() for users in (1, 2))
    return two - one


def _plan_caches(blueprint: Blueprint, pool_tokens: int) -> list[CachePlan]:
    pools = zip(blueprint.graph.cache_groups, budget.pool_sizes(blueprint, pool_tokens).blocks, strict=True)
    return [
        CachePlan(
            kind=group.kind,
            layers=len(group.layers),
            window=group.window or None,
            block_bytes=blueprint.block_bytes[index],
            blocks=blocks,
            bytes_by_memory={
                str(memory): blocks * size for memory, size in budget.block_bytes_by_memory(blueprint, index).items()
            },
        )
        for index, (group, blocks) in enumerate(pools)
    ]


def _plan_shards(blueprint: Blueprint) -> list[ShardPlan]:
    return [
        ShardPlan(
            device=str(shard.device),
            memory=str(sizes.memory),
            first_layer=shard.layers.start,
            layers=len(shard.layers),
            has_all_experts=shard.has_all_experts,
            kv_heads=_kv_heads(shard.graph),
            weight_bytes=sizes.weight_bytes,
            scratch_bytes=sizes.scratch_bytes,
            kv_bytes_per_token=blueprint.bytes_per_token(sizes.block_bytes),
            host_kv_bytes_per_token=blueprint.bytes_per_token(sizes.host_block_bytes),
        )
        for shard, sizes in zip(blueprint.shards, blueprint.footprints, strict=True)
    ]


def _kv_heads(graph: Graph) -> int:
    attentions = (op for op in graph.ops if isinstance(op, Attention) and op.has_own_keys)
    return max((op.inputs[1].width // op.head_dim for op in attentions), default=0)


def _max_users(blueprint: Blueprint, pool_tokens: int, spare: budget.Bytes) -> int | None:
    if blueprint.is_encoder_only:
        return None
    if pool_tokens and not blueprint.settings.kv_cache_tokens:
        return budget.most_users(blueprint, spare)
    return pool_tokens // blueprint.request_tokens
