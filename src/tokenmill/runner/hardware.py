"""Loads models onto their devices, in this process or in workers, and sizes their cache pools."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tokenmill.backends.cpu import CpuBackend
from tokenmill.config.devices import HOST, Device
from tokenmill.config.machine import usable_cores
from tokenmill.ops.backend import Backend, ModelRunner
from tokenmill.ops.cache import PoolSizes
from tokenmill.parallel.links import Mailboxes, ThreadLink
from tokenmill.parallel.model_runner import PartitionedRunner
from tokenmill.parallel.ranks import DirectRank, Facts, LoadedShard, Rank, ThreadRank
from tokenmill.parallel.workers import Remote
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.devices import available_bytes
from tokenmill.runner.freeing import return_memory
from tokenmill.runner.loading import Allowance, GpuShard, load_shard, warm_up
from tokenmill.runner.remedies import require_fit
from tokenmill.runner.worker import Worker
from tokenmill.runner.worker_groups import WorkerGroups
from tokenmill.types.timeline import now

_log = logging.getLogger("tokenmill.engine")


@dataclass(frozen=True)
class LoadedModel:
    blueprint: Blueprint
    runner: ModelRunner
    pools: PoolSizes
    ranks: Sequence[Rank]  # Each of the blueprint's shards has one.
    load_s: float
    warm_up_s: float

    def facts(self) -> list[Facts]:
        return [rank.call(LoadedShard.facts).result() for rank in self.ranks]

    def placed_ranks(self) -> list[tuple[Device, Rank]]:
        return [(shard.device, rank) for shard, rank in zip(self.blueprint.shards, self.ranks, strict=True)]

    def gpu_ranks(self) -> list[tuple[Device, Rank]]:
        return [(device, rank) for device, rank in self.placed_ranks() if device.is_gpu]


class Hardware:
    """Owns the threads and the workers that its models need."""

    def __init__(self, threads: int | None = None) -> None:
        cores = usable_cores()
        if threads and threads > cores:
            _log.warning(
                "%d threads were asked for, but only %d cores are usable; expect it to be slower.", threads, cores
            )
        self._threads = threads or cores
        self._worker_groups = WorkerGroups(self._threads)
        self._thread_ranks: list[ThreadRank] = []

    @property
    def fault(self) -> str | None:
        """Says why its workers are gone, if they are."""
        return self._worker_groups.fault

    def load(self, blueprints: Sequence[Blueprint], promised_bytes: int = 0) -> list[LoadedModel]:
        """Refuses before any weight is read if they cannot all fit. `promised_bytes` of host memory are left alone."""
        available = require_room(blueprints, {HOST: -promised_bytes})
        models: list[LoadedModel] = []
        try:
            for blueprint, pools in zip(blueprints, budget.size_pools(blueprints, available), strict=True):
                models.append(self._load(blueprint, pools, blueprints))
            return _fill_gpus(models, available) if any(each.on_gpu for each in blueprints) else models
        except Exception:
            self.unload([rank for model in models for rank in model.placed_ranks()])
            raise

    def unload(self, ranks: Sequence[tuple[Device, Rank]], *, is_from_startup: bool = False) -> None:
        """Frees these shards. Workers stay, for the next model on their devices."""
        if self.fault:
            return
        here = [(device, rank) for device, rank in ranks if not isinstance(rank, Remote)]
        for _, rank in ranks:
            if isinstance(rank, Remote) and rank.key is not None:
                Remote(rank.group, rank.rank).call(Worker.unload, rank.key).result()
            else:
                rank.call(LoadedShard.unload).result()
        return_memory(is_from_startup=is_from_startup)
        for device, rank in here:
            if device.is_gpu:
                rank.call(GpuShard.room_bytes).result()  # Measuring empties PyTorch's cache of freed memory.
            if isinstance(rank, ThreadRank):
                self._thread_ranks.remove(rank)
                rank.close()

    def tower_backend(self, model: LoadedModel) -> Callable[[], Backend]:
        """Gives what finds the backend of the model's vision tower, without keeping its shards alive."""
        if model.blueprint.needs_workers:
            return partial(CpuBackend, self._threads)
        rank = next(rank for device, rank in model.placed_ranks() if device == model.blueprint.tower_device)
        backend = rank.call(LoadedShard.own_backend).result()
        return lambda: backend

    def close(self) -> None:
        self._worker_groups.close()
        while self._thread_ranks:
            self._thread_ranks.pop().close()

    def _load(self, blueprint: Blueprint, pools: PoolSizes, everyone: Sequence[Blueprint]) -> LoadedModel:
        started = now()
        _report_departures(blueprint)
        if blueprint.needs_workers:
            ranks, turn = self._worker_groups.load(blueprint, pools, everyone)
            runner: ModelRunner = PartitionedRunner(blueprint.shards, ranks, turn)
        else:
            ranks, runner = self._load_here(blueprint, pools, Allowance(self._threads, budget.gpu_cap(everyone)))
        loaded = now()
        warm_up(blueprint, runner)
        return LoadedModel(blueprint, runner, pools, ranks, loaded - started, now() - loaded)

    def _load_here(
        self, blueprint: Blueprint, pools: PoolSizes, allowance: Allowance
    ) -> tuple[Sequence[Rank], ModelRunner]:
        shards = [load_shard(blueprint, rank, pools, allowance) for rank in range(len(blueprint.shards))]
        if len(shards) == 1:
            return [DirectRank(shards[0])], shards[0].runner
        mailboxes = Mailboxes(len(shards))
        for rank, each in enumerate(shards):
            each.shard.port.link = ThreadLink(rank, mailboxes)
        ranks = [ThreadRank(each, mailboxes.abandon) for each in shards]
        self._thread_ranks += ranks
        return ranks, PartitionedRunner(blueprint.shards, ranks, threading.Lock())


def require_room(blueprints: Sequence[Blueprint], extra: budget.Bytes | None = None) -> budget.Bytes:
    """Gives what each memory has free now, plus its `extra`. Refuses if the models cannot all fit in that."""
    cap, extra = budget.gpu_cap(blueprints), extra or {}
    available = {each: max(0, available_bytes(each, cap) + extra.get(each, 0)) for each in budget.memories(blueprints)}
    require_fit(blueprints, available)
    return available


def _fill_gpus(models: Sequence[LoadedModel], estimated: budget.Bytes) -> list[LoadedModel]:
    """Sizes the pools again, from what the GPUs really have left now that every model is loaded and warm."""
    blueprints, free = [model.blueprint for model in models], dict[Device, int]()
    for device, rank in (each for model in models for each in model.gpu_ranks()):
        room = rank.call(GpuShard.room_bytes).result()
        free[device] = min(room, free.get(device, room))
    available = dict(estimated) | {gpu: size + budget.overhead_bytes(blueprints)[gpu] for gpu, size in free.items()}
    for each in (each for blueprint in blueprints for each in blueprint.footprints if each.memory.is_gpu):
        # The budget counts the weights again. The buffers of a step are yet to grow, so they are not added back.
        available[each.memory] += each.weight_bytes
    require_fit(blueprints, available)
    return [_with_pools(*each) for each in zip(models, budget.size_pools(blueprints, available), strict=True)]


def _with_pools(model: LoadedModel, pools: PoolSizes) -> LoadedModel:
    blueprint, started = model.blueprint, now()
    if any(shard.layers and not shard.device.is_gpu for shard in blueprint.shards):
        # A CPU's pools are already allocated, and one block table must serve every shard.
        pools = pools if blueprint.on_gpu and pools.tokens < model.pools.tokens else model.pools
    arguments = blueprint.name, pools, blueprint.settings.max_concurrent
    for done in [rank.call(GpuShard.take_pools, *arguments) for _, rank in model.gpu_ranks()]:
        done.result()
    return replace(model, pools=pools, warm_up_s=model.warm_up_s + now() - started)


def _report_departures(blueprint: Blueprint) -> None:
    """Logs wherever the model will not be quite what the settings say."""
    settings, precision, name = blueprint.settings, blueprint.precision, blueprint.name
    if blueprint.threshold_warning:
        _log.warning("%s", blueprint.threshold_warning)
    elif precision.below_threshold:
        message = "%s: %d tensors have fewer than %d elements (tensor_quant_threshold) and stay unquantised."
        _log.info(message, name, precision.below_threshold, settings.quant_threshold)
    elif settings.weights not in ("auto", *precision.label.split("+")):
        message = "%s is already quantised and keeps its %s weights; %s applies to checkpoints of floats."
        _log.warning(message, name, precision.label, settings.weights)
    for sentence in blueprint.conversions:
        _log.warning("%s: %s", name, sentence)
    if (settings.max_context or 0) > blueprint.max_context:
        message = "%s was trained on %d tokens, so its context is that and not %d."
        _log.warning(message, name, blueprint.max_context, settings.max_context)
