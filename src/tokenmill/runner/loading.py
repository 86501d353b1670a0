"""Puts one share of a model on its backend, in whichever process is to hold it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tokenmill.backends.cpu import CpuBackend
from tokenmill.config.devices import REFERENCE
from tokenmill.errors import ModelError
from tokenmill.ops.backend import Backend, KvPool, Stage
from tokenmill.parallel.members import Facts, LoadedShare
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.steps import GREEDY, run_encoder, run_step
from tokenmill.scheduler import Scheduler, Sequence
from tokenmill.types.request import EncoderInput

if TYPE_CHECKING:
    from tokenmill.backends.cuda.backend import CudaBackend
    from tokenmill.backends.cuda.stage import CudaStage

WARM_UP_BLOCKS = 2


@dataclass(frozen=True)
class Allowance:
    """What one process may use."""

    threads: int
    gpu_bytes: int | None = None


class GpuShare(LoadedShare):
    """It starts with just enough cache to warm up, and gets its pool once the free memory is known."""

    backend: "CudaBackend"
    stage: "CudaStage"

    def facts(self) -> Facts:
        return replace(super().facts(), hardware=self.backend.hardware)

    def room_bytes(self) -> int:
        return self.backend.free_bytes()

    def take_pool(self, name: str, pool: KvPool, users: int) -> None:
        with _explaining_failure(name):
            self.stage.resize_pool(self.share.pool(pool))
            self.stage.warm_up(users)


def load_share(blueprint: Blueprint, rank: int, pool: KvPool, allowance: Allowance) -> LoadedShare:
    share, study_mode = blueprint.shares[rank], blueprint.settings.study_mode
    if not share.device.is_gpu:
        backend = _reference_backend() if share.device == REFERENCE else CpuBackend(allowance.threads)
        with _explaining_failure(blueprint.name):
            stage = backend.load(share.graph, share.encodings, share.pool(pool))
        return LoadedShare(share, backend, stage, traces_every_op=study_mode)

    from tokenmill.backends.cuda.backend import CudaBackend

    gpu = CudaBackend(share.device.index or 0, allowance.gpu_bytes)
    small_pool = replace(share.pool(pool), blocks=min(pool.blocks, WARM_UP_BLOCKS), swap_blocks=0)
    with _explaining_failure(blueprint.name):
        gpu_stage = gpu.load(share.graph, share.encodings, small_pool)
    gpu_stage.trace_every_step = study_mode
    return GpuShare(share, gpu, gpu_stage, traces_every_op=study_mode)


def warm_up(blueprint: Blueprint, stage: Stage) -> None:
    """One token through every op, so that the first request does not pay for touching the weights."""
    if blueprint.is_encoder_only:
        run_encoder(stage, [EncoderInput([0], [0])])
        return
    scheduler = Scheduler(blocks=WARM_UP_BLOCKS, swap_blocks=0, max_running=1)
    scheduler.add(Sequence([0], [0] if blueprint.is_encoder_decoder else []))
    run_step(stage, scheduler.schedule(prefill_budget=2), [GREEDY])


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
