"""What to tell a user whose models do not fit: the settings with which they would."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.config.devices import Device
from tokenmill.config.settings import WEIGHT_TYPES
from tokenmill.errors import OutOfMemoryError
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.budget import Bytes, least_bytes, least_tokens, overfull


def require_fit(blueprints: Sequence[Blueprint], available: Bytes) -> None:
    if not (memories := overfull(blueprints, available)):
        return
    memory = memories[0]
    parts = "; ".join(_needs(each, memory) for each in blueprints)
    raise OutOfMemoryError(
        f"Not enough memory{f' on GPU {memory.index}' * memory.is_gpu}: {_mib(least_bytes(blueprints)[memory])} is "
        f"needed ({parts}), but only {_mib(available[memory])} is available. {advise(blueprints, available)} "
        "`tokenmill plan` shows what fits."
    )


def advise(blueprints: Sequence[Blueprint], available: Bytes) -> str:
    if remedies := list(_remedies(blueprints, available)):
        return f"It would fit with {', or with '.join(remedies)}."
    spread = " add --cpu-layers or more --devices," * any(each.on_gpu for each in blueprints)
    return f"Choose narrower --weights, lower --kv-cache-tokens or --swap-tokens,{spread} or free some memory."


def _remedies(blueprints: Sequence[Blueprint], available: Bytes) -> Iterator[str]:
    """Each is enough by itself, and is the least change of its kind."""

    def fits(**changes: Any) -> bool:
        return not overfull([each.with_settings(**changes) for each in blueprints], available)

    if dtype := next((dtype for dtype in WEIGHT_TYPES[2:] if fits(weights=dtype)), None):
        yield f"--weights {dtype}"
    if fits(swap_tokens=0):
        yield "--swap-tokens 0"
    if any(each.takes_images for each in blueprints) and fits(max_image_tokens=0):
        yield "--max-image-tokens 0, for text only"
    too_many = max(map(least_tokens, blueprints))
    sizes = [2**power for power in range(too_many.bit_length(), 7, -1) if 2**power < too_many]
    if tokens := next((tokens for tokens in sizes if fits(kv_cache_tokens=tokens)), None):
        yield f"--kv-cache-tokens {tokens}"
    if all(each.on_gpu for each in blueprints):
        if fits(cpu_experts=True):
            yield "--cpu-experts"
        counts = range(min(each.graph.num_layers - len(each.groups) for each in blueprints) + 1)

        def frees_gpus(count: int) -> bool:
            moved = [each.with_settings(cpu_layers=count) for each in blueprints]
            return not any(memory.is_gpu for memory in overfull(moved, available))

        if (count := bisect_left(counts, True, key=frees_gpus)) in counts and fits(cpu_layers=count):
            yield f"--cpu-layers {count}"


def _needs(blueprint: Blueprint, memory: Device) -> str:
    weights = sum(each.weight_bytes for each in blueprint.footprints if each.memory == memory)
    tokens = least_tokens(blueprint) + blueprint.settings.swap_tokens
    cache = f" and a KV cache of {tokens:,} tokens" * (tokens > 0)
    return f"{blueprint.name} has {_mib(weights)} of {blueprint.precision.label} weights{cache}"


def _mib(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:,.0f} MiB"
