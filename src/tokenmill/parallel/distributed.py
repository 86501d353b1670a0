"""Links between worker processes, on torch.distributed. Only workers import this."""

import os
import sys
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tokenmill.config.devices import Device
from tokenmill.ops.graph import Rows
from tokenmill.parallel.links import Link
from tokenmill.parallel.shared_sums import SharedSums, meeting_place

_SENDS_KEPT = 8  # a send is waited for only when this many have followed it, by when it is long over


def keep_to_loopback() -> None:
    """Gloo and NCCL would otherwise listen, without any check, on the machine's network."""
    interface = "lo" if sys.platform == "linux" else "lo0"  # macOS and the BSDs number theirs
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, interface)


class World:
    """All the workers of a pool. Gloo joins any two through the host's memory, and NCCL joins different cards."""

    def __init__(self, devices: Sequence[Device], rank: int, meeting_file: str) -> None:
        keep_to_loopback()
        torch.set_num_threads(1)
        store = dist.FileStore(meeting_file)  # type: ignore[attr-defined]
        dist.init_process_group("gloo", store=store, rank=rank, world_size=len(devices))
        self._devices, self._direct = devices, dict[tuple[int, ...], Any]()
        self._rank, self._shared = rank, dict[tuple[int, ...], SharedSums | None]()
        self._cards = tuple(rank for rank, device in enumerate(devices) if device.is_gpu)
        if rank in self._cards and torch.cuda.is_available():
            torch.cuda.set_device(devices[rank].index)
        self.connect([self._cards])

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        """Every worker must be told of every group, in the same order."""
        for ranks in groups:
            if ranks not in self._direct and self._allows_nccl(ranks):
                self._direct[ranks] = dist.new_group(list(ranks), backend="nccl")
            if ranks not in self._shared and len(ranks) > 1 and set(ranks).isdisjoint(self._cards):
                self._shared[ranks] = self._share_memory(ranks)

    def shared_sums(self, ranks: Sequence[int]) -> SharedSums | None:
        """None unless these are CPU workers."""
        return self._shared.get(tuple(ranks))

    def direct_group(self, ranks: Sequence[int]) -> Any:
        """None if these must go through the host's memory."""
        return self._direct.get(tuple(ranks))

    def direct_route(self, rank: int, peer: int) -> Any:
        return self.direct_group(self._cards) if {rank, peer} <= set(self._cards) else None

    def _share_memory(self, ranks: tuple[int, ...]) -> SharedSums | None:
        """Every worker takes part, and the ranks get their ends."""
        with meeting_place(len(ranks)) if self._rank == 0 else nullcontext("") as path:
            dist.broadcast_object_list(paths := [path], src=0)
            sums = SharedSums(paths[0], ranks.index(self._rank), len(ranks)) if self._rank in ranks else None
            dist.barrier()
        return sums

    def _allows_nccl(self, ranks: Sequence[int]) -> bool:
        """It refuses two ranks on one card."""
        cards = Counter(self._devices[rank] for rank in ranks if rank in self._cards)
        return len(cards) == len(ranks) > 1 and dist.is_nccl_available() and torch.cuda.is_available()


class DistributedLink(Link):
    def __init__(self, rank: int, world: World, world_ranks: Sequence[int]) -> None:
        """`world_ranks` gives the worker of each of the model's ranks."""
        super().__init__(rank)
        self._world, self._world_ranks = world, world_ranks
        self._sends: deque[Any] = deque()

    def send(self, rows: Rows, peer: int) -> None:
        if not len(rows):
            return
        route = self._route(peer)
        tensor = (
            torch.from_numpy(rows.copy())
            if isinstance(rows, np.ndarray)
            else rows.to("cpu" if route is None else rows.device, copy=True)
        )
        self._sends.append(dist.isend(tensor, self._world_ranks[peer], route))
        if len(self._sends) > _SENDS_KEPT:
            self._sends.popleft().wait()

    def receive(self, like: Rows, peer: int) -> Rows:
        route = self._route(peer)
        tensor = torch.empty(like.shape, device="cpu" if route is None else like.device)
        if len(like):
            dist.recv(tensor, self._world_ranks[peer], route)
        return tensor.numpy() if isinstance(like, np.ndarray) else tensor.to(like.device)

    def add_up(self, rows: Rows, total: Rows, ranks: Sequence[int]) -> None:
        workers = [self._world_ranks[rank] for rank in ranks]
        if shared := self._world.shared_sums(workers):
            shared.add_up(rows, total)
        elif (group := self._world.direct_group(workers)) is None:
            super().add_up(rows, total, ranks)
        elif len(rows):
            dist.all_reduce(total.copy_(rows), group=group)

    def _route(self, peer: int) -> Any:
        return self._world.direct_route(self._world_ranks[self.rank], self._world_ranks[peer])
