"""A worker process: it holds one share of each of its models, and does what its parent asks, in order."""

import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from tokenmill.config.devices import Device
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import EngineError, SettingsError, TokenmillError
from tokenmill.ops.backend import KvPool
from tokenmill.parallel.members import LoadedShare
from tokenmill.parallel.workers import Request
from tokenmill.runner.blueprint import draw_blueprint
from tokenmill.runner.loading import Allowance, load_share


class Worker:
    def __init__(self, meeting_file: str) -> None:
        self._meeting_file = meeting_file
        self.shares: dict[int, LoadedShare] = {}

    def join(self, devices: Sequence[Device], rank: int, cpus: set[int], allowance: Allowance) -> None:
        """Threads and memory that come after the pinning stay on its cores, and on their NUMA node."""
        if cpus:
            for thread in threading.enumerate():
                os.sched_setaffinity(thread.native_id or 0, cpus)
        try:
            from tokenmill.parallel.distributed import World
        except ImportError as error:
            raise SettingsError(f"PyTorch cannot be imported ({error}). Install the `cluster` extra.") from error
        self._world, self._allowance = World(devices, rank, self._meeting_file), allowance

    def connect(self, groups: Sequence[tuple[int, ...]]) -> None:
        self._world.connect(groups)

    def load(self, key: int, settings: ModelSettings, rank: int, world_ranks: Sequence[int], pool: KvPool) -> None:
        """A graph refers to open files and cannot be sent, so each worker draws the same blueprint for itself."""
        from tokenmill.parallel.distributed import DistributedLink

        loaded = load_share(draw_blueprint(settings), rank, pool, self._allowance)
        loaded.share.port.link = DistributedLink(rank, self._world, world_ranks)
        self.shares[key] = loaded

    def unload(self, key: int) -> None:
        self.shares.pop(key, None)

    def answer(self, request: Request) -> tuple[TokenmillError | None, Any]:
        key, method, arguments = request
        try:
            return None, getattr(self if key is None else self.shares[key], method)(*arguments)
        except TokenmillError as error:
            return error, None
        except Exception as error:
            failure = EngineError(f"{type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            return failure, None


def _read_until_orphaned(parent: Connection, requests: "SimpleQueue[Request]", meeting_file: str) -> NoReturn:
    """On a thread of its own, it notices the parent's end even while the worker waits for a peer."""
    try:
        while True:
            requests.put(parent.recv())
    finally:
        with suppress(OSError):
            Path(meeting_file).unlink()
        os._exit(1)


def main() -> None:
    parent, meeting_file = Connection(int(sys.argv[1])), sys.argv[2]
    requests: SimpleQueue[Request] = SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(parent, requests, meeting_file), daemon=True).start()
    worker = Worker(meeting_file)
    while True:
        reply = worker.answer(requests.get())
        with suppress(OSError):  # the reader is about to end the process
            parent.send(reply)


if __name__ == "__main__":
    main()
