"""Puts one shard of a model on its backend, in whichever process is to hold it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.cache import CacheManager
from tokenmill.config.devices import REFERENCE, format_groups
from tokenmill.errors import ModelError
from tokenmill.ops.backend import Backend, ModelRunner
from tokenmill.ops.cache import BLOCK_TOKENS, PoolSizes
from tokenmill.parallel.ranks import Facts, LoadedShard
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.fingerprint import digest, held_types, weights_digest
from tokenmill.runner.steps import GREEDY, run_encoder, run_step
from tokenmill.scheduler import Scheduler, Sequence
from tokenmill.types.request import EncoderInput

if TYPE_CHECKING:
    from tokenmill.backends.cuda.backend import CudaBackend
    from tokenmill.backends.cuda.model_runner import CudaRunner

_WARM_UP_BLOCKS = 2  # A source and its answer have one each.


@dataclass(frozen=True)
class Allowance:
    """What one process may use."""

    threads: int
    gpu_bytes: int | None = None


class GpuShard(LoadedShard):
    """It starts with just enough cache to warm up, and gets its pools once the free memory is known."""

    backend: "CudaBackend"
    runner: "CudaRunner"

    def facts(self) -> Facts:
        return replace(super().facts(), hardware=self.backend.hardware)

    def room_bytes(self) -> int:
        return self.backend.free_bytes()

    def take_pools(self, name: str, pools: PoolSizes, users: int) -> None:
        with _explaining_failure(name):
            self.runner.resize_pools(self.shard.own_pools(pools))
            self.runner.warm_up(users)


def load_shard(blueprint: Blueprint, rank: int, pools: PoolSizes, allowance: Allowance) -> LoadedShard:
    shard, study_mode = blueprint.shards[rank], blueprint.settings.study_mode
    contents = shard.graph, shard.encodings, shard.own_pools(pools)
    if shard.device == REFERENCE:
        reference = _reference_backend()
        with _explaining_failure(blueprint.name):
            return LoadedShard(shard, reference, reference.load(*contents), traces_every_op=study_mode)
    if not shard.device.is_gpu:
        cpu = CpuBackend(allowance.threads)
        with _explaining_failure(blueprint.name):
            runner = cpu.load(*contents, _weight_cache(blueprint, rank, cpu.instruction_set))
        return LoadedShard(shard, cpu, runner, traces_every_op=study_mode)

    from tokenmill.backends.cuda.backend import CudaBackend

    gpu = CudaBackend(shard.device.index or 0, allowance.gpu_bytes)
    with _explaining_failure(blueprint.name):
        gpu_runner = gpu.load(shard.graph, shard.encodings, shard.own_pools(_warm_up_pools(blueprint)))
    gpu_runner.trace_every_step = study_mode
    return GpuShard(shard, gpu, gpu_runner, traces_every_op=study_mode)


def warm_up(blueprint: Blueprint, runner: ModelRunner) -> None:
    """Sends one token through every op, so that the first request does not pay for touching the weights."""
    if blueprint.is_encoder_only:
        run_encoder(runner, [EncoderInput([0], [0])])
        return
    groups = blueprint.graph.cache_groups
    cache = CacheManager(groups, _warm_up_pools(blueprint), has_encoder=blueprint.is_encoder_decoder)
    scheduler = Scheduler(cache, max_running=1)
    scheduler.add(Sequence([0], [0] if blueprint.is_encoder_decoder else []))
    run_step(runner, cache, scheduler.schedule(prefill_budget=2), [GREEDY])


def _warm_up_pools(blueprint: Blueprint) -> PoolSizes:
    groups, tokens = len(blueprint.graph.cache_groups), _WARM_UP_BLOCKS * BLOCK_TOKENS
    blocks, swap_blocks = (_WARM_UP_BLOCKS,) * groups, (0,) * groups
    return PoolSizes(dtype=blueprint.settings.kv_cache, tokens=tokens, blocks=blocks, swap_blocks=swap_blocks)


def _weight_cache(blueprint: Blueprint, rank: int, instruction_set: str) -> WeightCache | None:
    settings = blueprint.settings
    if not settings.cache_dir:
        return None
    source = Path(settings.source).resolve() if Path(settings.source).exists() else settings.source
    # Instruction sets may quantise a tie differently.
    variant = digest(source, held_types(blueprint), format_groups(blueprint.groups), rank, instruction_set)
    return WeightCache(settings.cache_dir, variant[:16].hex(), digest(variant, weights_digest(blueprint)))


def _reference_backend() -> Backend:
    from tokenmill.backends.reference import ReferenceBackend

    return ReferenceBackend()


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        raise ModelError(
            f"Could not load {name}: {str(error) or 'out of memory'}. "
            "If memory is short, choose a narrower --weights or lower --kv-cache-tokens."
        ) from error
