"""Will it fit, and for how many? Worked out from the config, with the arithmetic that loading uses."""

from dataclasses import dataclass, replace

from tokenmill.config.machine import available_memory
from tokenmill.config.settings import KV_CACHE_TYPES, WEIGHT_TYPES, Settings
from tokenmill.errors import ModelError
from tokenmill.model.precision import choose_precision
from tokenmill.ops.backend import BLOCK_TOKENS
from tokenmill.runner.blueprint import Blueprint, draw_blueprint
from tokenmill.runner.budget import count_unsized, fixed_bytes, size_pools, swap_bytes

PROCESS_BYTES = 128 << 20  # Python, the server and a tokenizer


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
    weight_bytes_by_type: dict[str, int]  # a quantised file has only its own type, and F32
    kv_cache: str
    kv_bytes_per_token: int
    kv_bytes_per_token_by_type: dict[str, int]
    scratch_bytes: int
    swap_bytes: int
    max_context: int
    request_tokens: int  # of KV cache, for one full context and any source; 0 for an encoder-only model
    max_concurrent: int
    kv_cache_tokens: int  # the pool that `serve` would take with these settings and this memory; 0 if it would refuse
    max_users: int | None  # each with a full context, in --kv-cache-tokens or else in all memory left; None: no limit


@dataclass(frozen=True, kw_only=True)
class Plan:
    memory_bytes: int
    process_bytes: int
    fits: bool
    models: list[ModelPlan]


def plan(settings: Settings, memory_bytes: int | None = None) -> Plan:
    """`memory_bytes` defaults to what is available now. Pools of no given size share what is left evenly."""
    memory = available_memory() if memory_bytes is None else memory_bytes
    blueprints = [draw_blueprint(model, settings.devices, weights=False) for model in settings.models]
    fits = True
    try:
        pool_tokens = [pool.blocks * BLOCK_TOKENS for pool in size_pools(blueprints, memory - PROCESS_BYTES)]
    except ModelError:
        pool_tokens, fits = [0] * len(blueprints), False
    taken = sum(
        fixed_bytes(each) + (each.settings.kv_cache_tokens or 0) * each.kv_bytes_per_token for each in blueprints
    )
    share_bytes = (memory - PROCESS_BYTES - taken) // max(1, count_unsized(blueprints))
    models = [_plan_model(each, tokens, share_bytes) for each, tokens in zip(blueprints, pool_tokens, strict=True)]
    return Plan(memory_bytes=memory, process_bytes=PROCESS_BYTES, fits=fits, models=models)


def _plan_model(blueprint: Blueprint, pool_tokens: int, share_bytes: int) -> ModelPlan:
    settings, spec = blueprint.settings, blueprint.spec
    precisions = (
        choose_precision(blueprint.graph, replace(settings, weights=dtype), dtype) for dtype in WEIGHT_TYPES[1:]
    )
    return ModelPlan(
        name=blueprint.name,
        family=spec.family,
        parameters=blueprint.parameters,
        layers=spec.blocks.layers,
        kv_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        weights=blueprint.precision.label,
        weight_bytes=blueprint.weight_bytes,
        weight_bytes_by_type={each.label: replace(blueprint, precision=each).weight_bytes for each in precisions},
        kv_cache=settings.kv_cache,
        kv_bytes_per_token=blueprint.kv_bytes_per_token,
        kv_bytes_per_token_by_type={
            dtype: replace(blueprint, settings=replace(settings, kv_cache=dtype)).kv_bytes_per_token
            for dtype in KV_CACHE_TYPES
        },
        scratch_bytes=blueprint.scratch_bytes,
        swap_bytes=swap_bytes(blueprint),
        max_context=blueprint.max_context,
        request_tokens=blueprint.request_tokens,
        max_concurrent=settings.max_concurrent,
        kv_cache_tokens=pool_tokens,
        max_users=_max_users(blueprint, pool_tokens, share_bytes),
    )


def _max_users(blueprint: Blueprint, pool_tokens: int, share_bytes: int) -> int | None:
    if blueprint.is_encoder_only:
        return None
    is_sized = blueprint.settings.kv_cache_tokens or not pool_tokens
    return (pool_tokens if is_sized else share_bytes // blueprint.kv_bytes_per_token) // blueprint.request_tokens
