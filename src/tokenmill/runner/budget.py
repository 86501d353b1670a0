"""Divides each memory among the models' cache pools, or says why they do not fit. A memory is the host's or a GPU's."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tokenmill.backends.cuda.memory import CONTEXT_BYTES
from tokenmill.cache import Demand, pool_blocks
from tokenmill.config.devices import HOST, Device
from tokenmill.ops.cache import BLOCK_TOKENS, PoolSizes, blocks_for
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.footprint import prompt_rows

Bytes = Mapping[Device, int]  # It gives a number of bytes for each memory.

WORKER_BYTES = 320 << 20  # Python and PyTorch take about this much in a worker.
# The prefix cache fills whatever pool it has, so one that the user did not size leaves most of the machine alone.
_HOST_FRACTION = 0.25
_GPU_FRACTION = 0.9  # The rest is for the allocator's gaps, and for a model that is loaded later.
_MIN_DEFAULT_TOKENS = 256


def memories(blueprints: Sequence[Blueprint]) -> list[Device]:
    return [*dict.fromkeys([HOST, *(each.memory for blueprint in blueprints for each in blueprint.footprints)])]


def gpu_cap(blueprints: Sequence[Blueprint]) -> int | None:
    """Gives the limit on each GPU, for all the models together."""
    caps = (each.settings.device_memory_gib for each in blueprints)
    return min((int(cap * 2**30) for cap in caps if cap), default=None)


def processes(blueprints: Sequence[Blueprint]) -> Counter[Device]:
    """Counts the workers on each device. Models on the same devices use the same workers."""
    seats = {tuple(sorted((s.device for s in each.shards), key=str)) for each in blueprints if each.needs_workers}
    return Counter(device for devices in seats for device in devices)


def overhead_bytes(blueprints: Sequence[Blueprint]) -> Counter[Device]:
    """Gives what the workers and the CUDA contexts take, whatever they hold."""
    workers = processes(blueprints)
    own_gpus = Counter({each.groups[0][0] for each in blueprints if each.on_gpu and not each.needs_workers})
    contexts = {device: count * CONTEXT_BYTES for device, count in (workers + own_gpus).items() if device.is_gpu}
    return Counter({HOST: workers.total() * WORKER_BYTES, **contexts})


def pool_sizes(blueprint: Blueprint, tokens: int, users: int | None = None) -> PoolSizes:
    """Sizes each group's pool for sequences of so many tokens in all. By default --max-concurrent users have them."""
    settings, groups = blueprint.settings, blueprint.graph.cache_groups
    step_tokens = min(prompt_rows(shard.device) for shard in blueprint.shards if shard.multiplies)
    step_tokens = max(step_tokens, blueprint.uncut_tokens)
    users = settings.max_concurrent if users is None else users
    main, swap = (
        pool_blocks(
            groups, Demand(tokens=each, users=users, max_context=blueprint.max_context, step_tokens=step_tokens)
        )
        for each in (tokens, settings.swap_tokens)
    )
    return PoolSizes(dtype=settings.kv_cache, tokens=blocks_for(tokens) * BLOCK_TOKENS, blocks=main, swap_blocks=swap)


def swap_bytes(blueprint: Blueprint) -> int:
    pools = zip(pool_sizes(blueprint, 0).swap_blocks, blueprint.block_bytes, strict=True)
    return sum(blocks * size for blocks, size in pools)


def block_bytes_by_memory(blueprint: Blueprint, group: int) -> Counter[Device]:
    """Gives what one block of a cache group takes of each memory that holds a part of it."""
    sizes = Counter[Device]()
    for each in blueprint.footprints:
        sizes[each.memory] += each.block_bytes[group] - each.host_block_bytes[group]
        sizes[HOST] += each.host_block_bytes[group]
    return +sizes


def cache_bytes(blueprint: Blueprint, tokens: int, users: int | None = None) -> Counter[Device]:
    """Gives what the main pools take of each memory."""
    sizes = Counter[Device]()
    for group, blocks in enumerate(pool_sizes(blueprint, tokens, users).blocks):
        sizes.update({memory: blocks * size for memory, size in block_bytes_by_memory(blueprint, group).items()})
    return sizes


def most_users(blueprint: Blueprint, spare: Bytes) -> int:
    """Gives how many requests of the whole context would fit, if the pools took all that is spare."""
    return _most(lambda users: cache_bytes(blueprint, users * blueprint.request_tokens, users), spare)


def taken_bytes(blueprints: Sequence[Blueprint], pool_tokens: Sequence[int]) -> Counter[Device]:
    """Gives all that the models take, with main pools for so many tokens each."""
    taken = overhead_bytes(blueprints)
    for blueprint, tokens in zip(blueprints, pool_tokens, strict=True):
        taken[HOST] += swap_bytes(blueprint)
        taken.update(cache_bytes(blueprint, tokens))
        for each in blueprint.footprints:
            taken[each.memory] += each.weight_bytes + each.scratch_bytes
        if tower := blueprint.tower_footprint:
            taken[tower.memory] += tower.weight_bytes + tower.scratch_bytes
            taken[HOST] += tower.cache_bytes
    return taken


def least_bytes(blueprints: Sequence[Blueprint]) -> Counter[Device]:
    return taken_bytes(blueprints, [*map(least_tokens, blueprints)])


def overfull(blueprints: Sequence[Blueprint], available: Bytes) -> list[Device]:
    return [memory for memory, need in least_bytes(blueprints).items() if need > available[memory]]


def spare_bytes(blueprints: Sequence[Blueprint], available: Bytes, taken: Bytes) -> Bytes:
    """Gives what is left for each model whose cache has no given size."""
    unsized = Counter(m for each in blueprints if not each.settings.kv_cache_tokens for m in cache_bytes(each, 1))
    return {memory: (available[memory] - size) // max(1, unsized[memory]) for memory, size in taken.items()}


def size_pools(blueprints: Sequence[Blueprint], available: Bytes) -> list[PoolSizes]:
    """The caller has checked that the models fit."""
    spare = spare_bytes(blueprints, available, least_bytes(blueprints))
    return [pool_sizes(blueprint, _pool_tokens(blueprint, spare)) for blueprint in blueprints]


def least_tokens(blueprint: Blueprint) -> int:
    """A source and its answer never share a block."""
    tokens = blueprint.settings.kv_cache_tokens or min(_MIN_DEFAULT_TOKENS, blueprint.request_tokens)
    return max(tokens, 2 * BLOCK_TOKENS) if blueprint.is_encoder_decoder else tokens


def _pool_tokens(blueprint: Blueprint, spare: Bytes) -> int:
    if blueprint.is_encoder_only:
        return 0
    if blueprint.settings.kv_cache_tokens:
        return least_tokens(blueprint)

    def tokens_within(memory: Device, fraction: float) -> int:
        room = {memory: int(spare[memory] * fraction)}
        return BLOCK_TOKENS * _most(lambda blocks: cache_bytes(blueprint, blocks * BLOCK_TOKENS), room)

    request, limits = blueprint.request_tokens, []
    for memory in cache_bytes(blueprint, 1):
        usual = tokens_within(memory, _GPU_FRACTION if memory.is_gpu else _HOST_FRACTION)
        # One whole context is worth more than the default fraction, though not the machine's last byte.
        limits.append(max(usual, min(request, tokens_within(memory, 3 / 4)), least_tokens(blueprint)))
    return min(*limits, blueprint.settings.max_concurrent * request)


def _most(cost: Callable[[int], Counter[Device]], room: Bytes) -> int:
    """Gives the largest count whose cost fits the room. A cost never falls as its count grows."""

    def overflows(count: int) -> bool:
        return any(size > room.get(memory, size) for memory, size in cost(count).items())

    return bisect_right(range(1, 2**32), False, key=overflows)
