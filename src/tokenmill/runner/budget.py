"""Divides memory among the models' KV pools, or says why they do not fit."""

from collections.abc import Sequence

from tokenmill.errors import ModelError
from tokenmill.ops.backend import BLOCK_TOKENS, KvPool
from tokenmill.runner.blueprint import Blueprint
from tokenmill.scheduler.sequence import blocks_for

# The prefix cache fills whatever pool it has, so one that the user did not size leaves most of the machine alone.
_DEFAULT_SHARE = 0.25
_MIN_DEFAULT_TOKENS = 256


def fixed_bytes(blueprint: Blueprint) -> int:
    """All but the primary KV pool."""
    return blueprint.weight_bytes + blueprint.scratch_bytes + swap_bytes(blueprint)


def swap_bytes(blueprint: Blueprint) -> int:
    return blocks_for(blueprint.settings.swap_tokens) * BLOCK_TOKENS * blueprint.kv_bytes_per_token


def size_pools(blueprints: Sequence[Blueprint], available_bytes: int) -> list[KvPool]:
    needs = [
        fixed_bytes(blueprint) + _least_tokens(blueprint) * blueprint.kv_bytes_per_token for blueprint in blueprints
    ]
    if sum(needs) > available_bytes:
        raise ModelError(_does_not_fit(blueprints, needs, available_bytes))
    spare_bytes = (available_bytes - sum(needs)) // max(1, count_unsized(blueprints))
    return [_pool(blueprint, spare_bytes) for blueprint in blueprints]


def count_unsized(blueprints: Sequence[Blueprint]) -> int:
    """The pools that share whatever memory is left."""
    return sum(each.settings.kv_cache_tokens is None and not each.is_encoder_only for each in blueprints)


def _pool(blueprint: Blueprint, spare_bytes: int) -> KvPool:
    settings = blueprint.settings
    if blueprint.is_encoder_only:
        return KvPool(settings.kv_cache, 0)
    return KvPool(settings.kv_cache, blocks_for(_pool_tokens(blueprint, spare_bytes)), blocks_for(settings.swap_tokens))


def _least_tokens(blueprint: Blueprint) -> int:
    """A source and its answer never share a block."""
    tokens = blueprint.settings.kv_cache_tokens or min(_MIN_DEFAULT_TOKENS, blueprint.request_tokens)
    return max(tokens, 2 * BLOCK_TOKENS) if blueprint.is_encoder_decoder else tokens


def _pool_tokens(blueprint: Blueprint, spare_bytes: int) -> int:
    if blueprint.settings.kv_cache_tokens:
        return _least_tokens(blueprint)
    request, spare_tokens = blueprint.request_tokens, spare_bytes // blueprint.kv_bytes_per_token
    # One whole context is worth more than the default share, though not the machine's last byte.
    affordable = max(int(spare_tokens * _DEFAULT_SHARE), min(request, spare_tokens * 3 // 4), _least_tokens(blueprint))
    return min(affordable, blueprint.settings.max_concurrent * request)


def _does_not_fit(blueprints: Sequence[Blueprint], needs: list[int], available_bytes: int) -> str:
    parts = [
        f"{each.name} needs {_mib(need)} ({_mib(each.weight_bytes)} of {each.precision.label} weights, "
        f"and a KV cache of {_least_tokens(each) + each.settings.swap_tokens:,} tokens)"
        for each, need in zip(blueprints, needs, strict=True)
    ]
    return (
        f"Not enough memory: {'; '.join(parts)}, but only {_mib(available_bytes)} is available. Choose a narrower "
        "--weights, lower --kv-cache-tokens or --swap-tokens, or free some memory. `tokenmill plan` shows what fits."
    )


def _mib(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:,.0f} MiB"
