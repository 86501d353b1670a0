"""Starts workers for the models that span several devices, and has them load their shards."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from typing import Any

from tokenmill.config.devices import HOST, Device, format_groups
from tokenmill.config.machine import worker_cores
from tokenmill.errors import TokenmillError
from tokenmill.ops.cache import PoolSizes
from tokenmill.parallel.ranks import Rank
from tokenmill.parallel.workers import Remote, WorkerGroup
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.loading import Allowance
from tokenmill.runner.worker import Worker


class WorkerGroups:
    """A model joins workers that are already on its devices, if there are any."""

    def __init__(self, threads: int) -> None:
        self._threads = threads  # All CPU workers share this many.
        self._groups: list[WorkerGroup] = []
        self._keys = count()

    @property
    def fault(self) -> str | None:
        return next((group.fault for group in self._groups if group.fault), None)

    def load(
        self, blueprint: Blueprint, pools: PoolSizes, everyone: Sequence[Blueprint]
    ) -> tuple[Sequence[Rank], threading.Lock]:
        """Gives the ranks, and the turn that their callers must hold. `everyone` is loaded along with this model."""
        devices = [shard.device for shard in blueprint.shards]
        group = next((each for each in self._groups if each.seat(devices)), None) or self._start(devices, everyone)
        seats, key = group.seat(devices) or [], next(self._keys)
        tensor_groups = sorted({tuple(seats[rank] for rank in shard.port.group) for shard in blueprint.shards})
        with group.turn:
            connected = [Remote(group, seat).call(Worker.connect, tensor_groups) for seat in range(len(group.devices))]
        _wait(connected)
        settings = replace(blueprint.settings, devices=format_groups(blueprint.groups))
        workers = [Remote(group, seat, may_fail=True) for seat in seats]
        try:
            _wait([each.call(Worker.load, key, settings, rank, seats, pools) for rank, each in enumerate(workers)])
        except TokenmillError:
            for worker in workers:
                worker.call(Worker.unload, key)
            raise
        return [Remote(group, seat, key) for seat in seats], group.turn

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def _start(self, devices: Sequence[Device], everyone: Sequence[Blueprint]) -> WorkerGroup:
        group = WorkerGroup(devices, Worker.__module__)
        self._groups.append(group)
        _wait(
            [
                Remote(group, rank).call(Worker.join, devices, rank, *self._allot(device, everyone))
                for rank, device in enumerate(devices)
            ]
        )
        return group

    def _allot(self, device: Device, everyone: Sequence[Blueprint]) -> tuple[set[int], Allowance]:
        """Gives the processors that a worker is pinned to, if any, and what it may use."""
        processes, cap = budget.processes(everyone), budget.gpu_cap(everyone)
        if device.is_gpu:
            return set(), Allowance(1, cap and cap // processes[device])
        if device == HOST:
            return set(), Allowance(self._threads)
        workers = 1 + max(each.index or 0 for each in processes if not each.is_gpu)
        threads = max(1, self._threads // workers)
        if not hasattr(os, "sched_setaffinity"):
            return set(), Allowance(threads)
        cores = worker_cores(device.index or 0, workers)
        return set[int]().union(*cores), Allowance(min(threads, len(cores)))


def _wait(futures: Sequence[Future[Any]]) -> None:
    for future in futures:
        future.result()
