"""A worker process: it holds one shard of each of its models, and does what its parent asks, in order."""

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
from tokenmill.ops.cache import PoolSizes
from tokenmill.parallel.ranks import LoadedShard
from tokenmill.parallel.workers import Message
from tokenmill.runner.blueprint import make_blueprint
from tokenmill.runner.freeing import return_memory
from tokenmill.runner.loading import Allowance, GpuShard, load_shard


class Worker:
    def __init__(self, meeting_file: str) -> None:
        self._meeting_file = meeting_file
        self.shards: dict[int, LoadedShard] = {}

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

    def load(self, key: int, settings: ModelSettings, rank: int, world_ranks: Sequence[int], pools: PoolSizes) -> None:
        """A graph refers to open files and cannot be sent, so each worker makes the same blueprint for itself."""
        from tokenmill.parallel.distributed import DistributedLink

        loaded = load_shard(make_blueprint(settings), rank, pools, self._allowance)
        loaded.shard.port.link = DistributedLink(rank, self._world, world_ranks)
        self.shards[key] = loaded

    def unload(self, key: int) -> None:
        if loaded := self.shards.pop(key, None):
            loaded.unload()
            return_memory()
            if isinstance(loaded, GpuShard):
                loaded.room_bytes()  # Measuring empties PyTorch's cache of freed memory.

    def answer(self, message: Message) -> tuple[TokenmillError | None, Any]:
        key, call = message
        try:
            return None, call(self if key is None else self.shards[key])
        except TokenmillError as error:
            return error, None
        except Exception as error:
            failure = EngineError(f"{type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            return failure, None


def _read_until_orphaned(parent: Connection, messages: "SimpleQueue[Message]", meeting_file: str) -> NoReturn:
    """On a thread of its own, it notices the parent's end even while the worker waits for a peer."""
    try:
        while True:
            messages.put(parent.recv())
    finally:
        with suppress(OSError):
            Path(meeting_file).unlink()
        os._exit(1)


def main() -> None:
    parent, meeting_file = Connection(int(sys.argv[1])), sys.argv[2]
    messages: SimpleQueue[Message] = SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=(parent, messages, meeting_file), daemon=True).start()
    worker = Worker(meeting_file)
    while True:
        reply = worker.answer(messages.get())
        with suppress(OSError):  # If the parent is gone, the reading thread is about to end the process.
            parent.send(reply)


if __name__ == "__main__":
    main()
