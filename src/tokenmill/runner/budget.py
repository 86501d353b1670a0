"""Divides each memory among the models' KV pools, or says why they do not fit. A memory is the host's or a GPU's."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tokenmill.backends.cuda.memory import CONTEXT_BYTES
from tokenmill.config.devices import HOST, Device
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool
from tokenmill.runner.blueprint import Blueprint
from tokenmill.scheduler.sequence import blocks_for

Bytes = Mapping[Device, int]  # by memory

WORKER_BYTES = 320 << 20  # Python and PyTorch
# The prefix cache fills whatever pool it has, so one that the user did not size leaves most of the machine alone.
_HOST_FRACTION = 0.25
_GPU_FRACTION = 0.9  # the rest is for the allocator's gaps, and for a model that is loaded later
_MIN_DEFAULT_TOKENS = 256


def memories(blueprints: Sequence[Blueprint]) -> list[Device]:
    return [*dict.fromkeys([HOST, *(each.memory for blueprint in blueprints for each in blueprint.footprints)])]


def gpu_cap(blueprints: Sequence[Blueprint]) -> int | None:
    """For all the models together, on each GPU."""
    caps = (each.settings.device_memory_gib for each in blueprints)
    return min((int(cap * 2**30) for cap in caps if cap), default=None)


def needs_workers(blueprint: Blueprint) -> bool:
    return sum(map(len, blueprint.groups)) > 1


def processes(blueprints: Sequence[Blueprint]) -> Counter[Device]:
    """How many compute on each device. Models on the same devices use the same workers."""
    seats = {tuple(sorted((s.device for s in each.shards), key=str)) for each in blueprints if needs_workers(each)}
    return Counter(device for devices in seats for device in devices)


def overhead_bytes(blueprints: Sequence[Blueprint]) -> Counter[Device]:
    """What the workers and the CUDA contexts take, whatever they hold."""
    workers = processes(blueprints)
    own_gpus = Counter({each.groups[0][0] for each in blueprints if each.on_gpu and not needs_workers(each)})
    contexts = {device: count * CONTEXT_BYTES for device, count in (workers + own_gpus).items() if device.is_gpu}
    return Counter({HOST: workers.total() * WORKER_BYTES, **contexts})


def swap_bytes(blueprint: Blueprint) -> int:
    return blocks_for(blueprint.settings.swap_tokens) * BLOCK_TOKENS * blueprint.kv_bytes_per_token


def token_bytes(blueprint: Blueprint) -> Counter[Device]:
    """Of the primary KV pool, in the memories that hold a part of it."""
    sizes = Counter[Device]()
    for each in blueprint.footprints:
        sizes[each.memory] += each.kv_bytes_per_token - each.host_kv_bytes_per_token
        sizes[HOST] += each.host_kv_bytes_per_token
    return +sizes


def taken_bytes(blueprints: Sequence[Blueprint], pool_tokens: Sequence[int]) -> Counter[Device]:
    """With primary pools of these sizes."""
    taken = overhead_bytes(blueprints)
    for blueprint, tokens in zip(blueprints, pool_tokens, strict=True):
        taken[HOST] += swap_bytes(blueprint)
        taken.update({memory: tokens * size for memory, size in token_bytes(blueprint).items()})
        for each in blueprint.footprints:
            taken[each.memory] += each.weight_bytes + each.scratch_bytes
    return taken


def least_bytes(blueprints: Sequence[Blueprint]) -> Counter[Device]:
    return taken_bytes(blueprints, [*map(least_tokens, blueprints)])


def overfull(blueprints: Sequence[Blueprint], available: Bytes) -> list[Device]:
    return [memory for memory, need in least_bytes(blueprints).items() if need > available[memory]]


def spare_bytes(blueprints: Sequence[Blueprint], available: Bytes, taken: Bytes) -> Bytes:
    """What is left for each pool of no given size."""
    unsized = Counter(m for each in blueprints if each.settings.kv_cache_tokens is None for m in token_bytes(each))
    return {memory: (available[memory] - size) // max(1, unsized[memory]) for memory, size in taken.items()}


def size_pools(blueprints: Sequence[Blueprint], available: Bytes) -> list[KvPool]:
    """For models that fit."""
    spare = spare_bytes(blueprints, available, least_bytes(blueprints))
    return [_pool(blueprint, spare) for blueprint in blueprints]


def least_tokens(blueprint: Blueprint) -> int:
    """A source and its answer never share a block."""
    tokens = blueprint.settings.kv_cache_tokens or min(_MIN_DEFAULT_TOKENS, blueprint.request_tokens)
    return max(tokens, 2 * BLOCK_TOKENS) if blueprint.is_encoder_decoder else tokens


def _pool(blueprint: Blueprint, spare: Bytes) -> KvPool:
    settings = blueprint.settings
    if blueprint.is_encoder_only:
        return KvPool(settings.kv_cache, 0)
    return KvPool(settings.kv_cache, blocks_for(_pool_tokens(blueprint, spare)), blocks_for(settings.swap_tokens))


def _pool_tokens(blueprint: Blueprint, spare: Bytes) -> int:
    if blueprint.settings.kv_cache_tokens:
        return least_tokens(blueprint)
    request, limits = blueprint.request_tokens, []
    for memory, size in token_bytes(blueprint).items():
        spare_tokens, fraction = spare[memory] // size, _GPU_FRACTION if memory.is_gpu else _HOST_FRACTION
        # One whole context is worth more than the default fraction, though not the machine's last byte.
        limits.append(max(int(spare_tokens * fraction), min(request, spare_tokens * 3 // 4), least_tokens(blueprint)))
    return min(*limits, blueprint.settings.max_concurrent * request)
