"""`tokenmill plan`. The arithmetic is in llm/plan.py."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenmill.cli.options import MODEL_FLAGS, SERVER_FLAGS, Flags, ModelArguments, sole_ini, with_flags
from tokenmill.cli.output import AsJson
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.llm.plan import CachePlan, MemoryPlan, ModelPlan, Plan, ShardPlan, TowerPlan

JSON_VERSION = 1

_HOST = "cpu"
_HEADLINE_KEYS = ("weight_bytes", "kv_bytes_per_token", "max_users")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([KMGT])(i?B?)|B)?", re.IGNORECASE | re.ASCII)
_LEAST_MEMORY_BYTES = 2**20  # With anything less, the user has forgotten the unit.
_ASSUMPTIONS = """\
Assumptions
  A user is one request that fills the whole context (--max-context). Shorter requests and shared prefixes fit more.
  KV payload per token = 2 x layers x KV heads x head size x bytes per element, scales included for Q8.
  The step buffers and the process are estimates. Memory is all that is planned: `tokenmill bench` measures speed."""
_ASSUMPTIONS_BY_KIND = {
    "window": "  A layer with a sliding window keeps two windows for a user: one in use, and one to resume from.",
    "recurrent": "  A recurrent layer keeps a state for a user, and three snapshots of it to resume from.",
}

_Memory = Annotated[
    str | None,
    typer.Option(
        "--memory",
        metavar="SIZE",
        help="Plan for this much, such as 24GiB: on each GPU, if GPUs are used.",
        show_default="what is free now",
    ),
]
_HostMemory = Annotated[
    str | None,
    typer.Option(
        "--host-memory", metavar="SIZE", help="With GPUs, the host's memory.", show_default="what is free now"
    ),
]


@with_flags(MODEL_FLAGS, SERVER_FLAGS)
def plan(
    models: ModelArguments,
    flags: Flags,
    memory: _Memory = None,
    host_memory: _HostMemory = None,
    as_json: AsJson = False,
) -> None:
    """Say whether models fit in memory, and for how many users, without loading them.

    Example: tokenmill plan HuggingFaceTB/SmolLM2-135M-Instruct --memory 24GiB --max-context 4096

    It takes the arguments and flags of serve, so a plan that fits can be served as it stands.
    """
    memory_bytes = None if memory is None else parse_size(memory)
    host_memory_bytes = None if host_memory is None else parse_size(host_memory, "--host-memory")
    settings = _settings(models, flags)
    from tokenmill.llm.plan import plan as make_plan

    result = make_plan(settings, memory_bytes, host_memory_bytes)
    if as_json:
        print(json.dumps(_document(result), indent=2))
        return
    budgets = [_budget(result, each) for each in result.memories]
    kinds = {cache.kind for model in result.models for cache in model.caches}
    assumptions = "\n".join([_ASSUMPTIONS, *(line for kind, line in _ASSUMPTIONS_BY_KIND.items() if kind in kinds)])
    print(*map(_describe, result.models), *budgets, _verdict(result), assumptions, sep="\n\n")


def parse_size(text: str, flag: str = "--memory") -> int:
    """GB is 10^9 bytes. GiB, Gi and a bare G are 2^30."""
    if size := _SIZE.fullmatch(text.strip()):
        number, prefix, rest = size.groups("")
        unit = (1000 if rest.upper() == "B" else 1024) ** ("KMGT".index(prefix.upper()) + 1) if prefix else 1
        if (num_bytes := int(Decimal(number) * unit)) >= _LEAST_MEMORY_BYTES:
            return num_bytes
    raise SettingsError(f"{flag} must be a size of at least 1MiB, such as 24GiB, 16GB or 512MiB, not {text!r}.")


def _settings(models: Sequence[str], flags: Flags) -> Settings:
    if not (ini := sole_ini(models)):
        return flags.settings(models)
    from tokenmill.cli.inferflow import load_service

    return load_service(ini, flags).settings


def _document(result: "Plan") -> dict[str, Any]:
    headline = {key: getattr(result.models[0], key) for key in _HEADLINE_KEYS} if len(result.models) == 1 else {}
    return {"version": JSON_VERSION, **headline, **asdict(result)}


def _describe(model: "ModelPlan") -> str:
    title = (
        f"{model.name}: {model.family}, {model.parameters:,} parameters, {model.layers} layers, "
        f"{model.kv_heads} KV heads of size {model.head_dim}, context {model.max_context:,}"
    )
    weights = [
        [_marked(dtype, model.weights), f"{size:,}", _mib(size), f"{8 * size / model.parameters:.2f}"]
        for dtype, size in model.weight_bytes_by_type.items()
    ]
    cache = [
        [_marked(dtype, model.kv_cache), f"{size:,}", _mib(model.user_bytes_by_type[dtype])]
        for dtype, size in model.kv_bytes_per_token_by_type.items()
    ]
    weights_table = _table(["--weights", "Bytes", "MiB", "Bits per weight"], *weights)
    weights_table += "".join(f"\n  {sentence}" for sentence in model.weight_conversions)
    cache_tables = [_table(["--kv-cache", "Bytes per token", "MiB per user"], *cache)] if model.request_tokens else []
    return "\n\n".join([title, weights_table, *cache_tables, *([_shards(model)] if len(model.shares) > 1 else [])])


def _shards(model: "ModelPlan") -> str:
    rows = [
        [
            shard.device,
            _held_layers(shard),
            str(shard.kv_heads if shard.layers else 0),
            _mib(shard.weight_bytes),
            f"{shard.kv_bytes_per_token:,}",
        ]
        for shard in model.shares
    ]
    return _table(["Device", "Layers", "KV heads", "Weights, MiB", "KV bytes per token"], *rows)


def _held_layers(shard: "ShardPlan") -> str:
    layers = [f"{shard.first_layer} to {shard.first_layer + shard.layers - 1}"] * (shard.layers > 0)
    return " and ".join(layers + ["all experts"] * shard.has_all_experts) or "none"


def _budget(result: "Plan", memory: "MemoryPlan") -> str:
    """Shows what `serve` would take with its caches full."""
    uses = [("Process" if memory.name == _HOST else "CUDA context", memory.process_bytes)]
    for model in result.models:
        whose = f"{model.name}: " if len(result.models) > 1 else ""
        uses += [(whose + use, size) for use, size in _uses(model, memory.name)]
    total = ("Total" if result.fits else "Total before the KV cache", memory.total_bytes)
    rows = [[use, _mib(size)] for use, size in [*uses, total] if size]
    title = (
        "Memory" if len(result.memories) == 1 else f"Memory of {'the host' if memory.name == _HOST else memory.name}"
    )
    return _table([title, "MiB"], *rows, ["Available", _mib(memory.available_bytes)])


def _uses(model: "ModelPlan", memory: str) -> list[tuple[str, int]]:
    own = [shard for shard in model.shares if shard.memory == memory]
    has_own_types = memory == _HOST and len(model.shares) > 1 and model.shares[0].device == _HOST
    return [
        ("Weights" if has_own_types else f"Weights, {model.weights}", sum(shard.weight_bytes for shard in own)),
        ("Step buffers", sum(shard.scratch_bytes for shard in own)),
        *((_pool_title(model, cache), cache.bytes_by_memory.get(memory, 0)) for cache in model.caches),
        ("Swap pool", model.swap_bytes * (memory == _HOST)),
        *(_tower_uses(model.vision_tower, memory) if model.vision_tower else ()),
    ]


def _tower_uses(tower: "TowerPlan", memory: str) -> list[tuple[str, int]]:
    is_here = tower.memory == memory
    return [
        (f"Vision tower, {tower.weights}, from the first image on", tower.weight_bytes * is_here),
        (f"Buffers for an image of {tower.max_image_tokens:,} tokens", tower.scratch_bytes * is_here),
        ("Recent images", tower.cache_bytes * (memory == _HOST)),
    ]


def _pool_title(model: "ModelPlan", cache: "CachePlan") -> str:
    layers = counted(cache.layers, "layer")
    if cache.kind == "recurrent":
        return f"Recurrent states and snapshots of {layers}, {cache.blocks:,} in all"
    tokens = f"{cache.blocks * BLOCK_TOKENS:,} tokens"
    if cache.window:
        return f"KV cache of {layers} with a window of {cache.window:,}, {tokens}"
    return f"KV cache of {layers} with full attention, {tokens}" if model.caches[1:] else f"KV cache, {tokens}"


def _verdict(result: "Plan") -> str:
    return "\n".join(map(_users, result.models)) if result.fits else f"This does not fit. {result.advice}"


def _users(model: "ModelPlan") -> str:
    users, context = model.max_users, model.max_context
    if users is None:
        return f"{model.name} fits. It is an encoder, so it keeps no KV cache and memory does not limit its users."
    if not users:
        return (
            f"{model.name} fits, but its KV cache cannot hold one context of {context:,} tokens. "
            "Lower --max-context, or make room for more --kv-cache-tokens."
        )
    lines = [f"{model.name} fits, for {counted(users, 'user')} of {context:,} tokens."]
    # By default `serve` takes less than all the memory, and runs fewer requests at once than might fit.
    limits = {
        "--kv-cache-tokens": model.kv_cache_tokens // model.request_tokens,
        "--max-concurrent": model.max_concurrent,
    }
    if binding := [flag for flag, limit in limits.items() if limit < users]:
        lines.append(
            f"  With these flags it runs {min(limits.values()):,} at once. For more, raise {' and '.join(binding)}."
        )
    return "\n".join(lines)


def _marked(dtype: str, chosen: str) -> str:
    return f"{dtype} (chosen)" if dtype == chosen else dtype


def _mib(num_bytes: int) -> str:
    return f"{num_bytes / 2**20:,.1f}"


def _table(*rows: list[str]) -> str:
    """The first column is set flush left, and the figures flush right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  " + "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
