"""Starts workers for the models that span several devices, and has them load their shares."""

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
from tokenmill.ops.backend import KvPool
from tokenmill.parallel.members import Member
from tokenmill.parallel.workers import WorkerMember, WorkerPool
from tokenmill.runner import budget
from tokenmill.runner.blueprint import Blueprint
from tokenmill.runner.loading import Allowance


class Crews:
    """A model joins workers that are already on its devices, if there are any."""

    def __init__(self, threads: int) -> None:
        self._threads = threads  # for all CPU workers together
        self._pools: list[WorkerPool] = []
        self._keys = count()

    @property
    def fault(self) -> str | None:
        return next((pool.fault for pool in self._pools if pool.fault), None)

    def load(
        self, blueprint: Blueprint, kv_pool: KvPool, everyone: Sequence[Blueprint]
    ) -> tuple[Sequence[Member], threading.Lock]:
        """The members, and the turn that their callers must hold. `everyone` is loaded along with this model."""
        devices = [share.device for share in blueprint.shares]
        pool = next((pool for pool in self._pools if pool.seat(devices)), None) or self._start(devices, everyone)
        ranks, key = pool.seat(devices) or [], next(self._keys)
        groups = sorted({tuple(ranks[rank] for rank in share.port.group) for share in blueprint.shares})
        with pool.turn:
            connected = [pool.call(rank, (None, "connect", (groups,))) for rank in range(len(pool.devices))]
        _wait(connected)
        settings = replace(blueprint.settings, devices=format_groups(blueprint.groups))
        loads = [(None, "load", (key, settings, rank, ranks, kv_pool)) for rank in range(len(ranks))]
        try:
            _wait([pool.call(rank, load, may_fail=True) for rank, load in zip(ranks, loads, strict=True)])
        except TokenmillError:
            for rank in ranks:
                pool.call(rank, (None, "unload", (key,)))
            raise
        return [WorkerMember(pool, rank, key) for rank in ranks], pool.turn

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _start(self, devices: Sequence[Device], everyone: Sequence[Blueprint]) -> WorkerPool:
        pool = WorkerPool(devices, "tokenmill.runner.worker")
        self._pools.append(pool)
        _wait(
            [
                pool.call(rank, (None, "join", (devices, rank, *self._allot(device, everyone))))
                for rank, device in enumerate(devices)
            ]
        )
        return pool

    def _allot(self, device: Device, everyone: Sequence[Blueprint]) -> tuple[set[int], Allowance]:
        """The processors that a worker is pinned to, if any, and what it may use."""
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
