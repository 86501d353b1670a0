"""Worker processes, as their parent sees them. They live and die together."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Concatenate, TypeVar

from tokenmill.config.devices import Device
from tokenmill.errors import EngineError, SettingsError
from tokenmill.parallel.ranks import MethodCall, P, T

_log = logging.getLogger("tokenmill.engine")

_STANDARD_ERROR = 2
_DEATH_NOTICE_S = 2.0  # a worker may report a lost peer before that death is seen, which is the better explanation

# The key of the model whose shard is called, or None for the worker itself, and then the call.
Message = tuple[int | None, MethodCall]
Target = TypeVar("Target")


class WorkerGroup:
    """One process for each device. Any death, or any failed step, ends them all: the others would wait for ever."""

    def __init__(self, devices: Sequence[Device], module: str) -> None:
        """Each runs `module`, with the number of its socket and the file by which they find each other."""
        if find_spec("torch") is None:
            raise SettingsError(
                "Several devices need PyTorch, which joins their workers. "
                'Install the `cluster` extra (pip install ".[cluster]"), or name one device.'
            )
        self.devices = devices
        self.fault: str | None = None
        self._ending: str | None = None  # the fault, or that it was closed
        self._ended = threading.Event()
        self.turn = threading.Lock()  # held while calling several workers that will wait for each other
        self._lock = threading.Lock()
        descriptor, self._meeting_file = tempfile.mkstemp(prefix="tokenmill-workers-")
        os.close(descriptor)
        self.workers = [_Process(device, module, self._meeting_file) for device in devices]
        self._listeners = [
            threading.Thread(target=self._listen, args=[worker], name="tokenmill-listener", daemon=True)
            for worker in self.workers
        ]
        for listener in self._listeners:
            listener.start()

    def seat(self, devices: Sequence[Device]) -> list[int] | None:
        """Gives a different worker for each of these devices, or None if there are not enough."""
        if not Counter(devices) <= Counter(self.devices):
            return None
        free = {device: [rank for rank, own in enumerate(self.devices) if own == device] for device in devices}
        return [free[device].pop(0) for device in devices]

    def send(self, rank: int, message: Message, *, may_fail: bool = False) -> Future[Any]:
        """`may_fail` says that no other worker waits on this call, so an error in it concerns only the caller."""
        future: Future[Any] = Future()
        with self._lock:
            if self._ending:
                future.set_exception(EngineError(self._ending))
                return future
            self.workers[rank].pending.append((future, may_fail))
            with suppress(OSError):  # its listener is about to notice
                self.workers[rank].connection.send(message)
        return future

    def close(self) -> None:
        self._end("The model has been closed.", expected=True)
        for listener in self._listeners:
            listener.join()

    def _listen(self, worker: "_Process") -> None:
        with suppress(EOFError, OSError):
            while True:
                error, result = worker.connection.recv()
                future, may_fail = worker.pending.popleft()
                if error is None:
                    future.set_result(result)
                    continue
                if not may_fail and not self._ended.wait(_DEATH_NOTICE_S):
                    self._end(f"The worker on {worker.device} failed: {error}", error)
                future.set_exception(error if may_fail else EngineError(self._ending))
        self._end(worker.obituary())
        worker.connection.close()
        while worker.pending:
            worker.pending.popleft()[0].set_exception(EngineError(self._ending))

    def _end(self, reason: str, error: Exception | None = None, *, expected: bool = False) -> None:
        with self._lock:
            if self._ending:
                return
            self._ending, self.fault = reason, None if expected else reason
            for worker in self.workers:
                worker.process.kill()
        self._ended.set()
        if not expected:
            _log.error("%s The other workers have been stopped.", reason, exc_info=error)
        Path(self._meeting_file).unlink(missing_ok=True)


@dataclass(frozen=True)
class Remote:
    """An object in a worker process: the shard of the model with this key or, without a key, the worker itself."""

    group: WorkerGroup
    rank: int
    key: int | None = None
    may_fail: bool = False

    def call(self, method: Callable[Concatenate[Target, P], T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self.group.send(self.rank, (self.key, MethodCall(method.__name__, args, kwargs)), may_fail=self.may_fail)


class _Process:
    def __init__(self, device: Device, module: str, meeting_file: str) -> None:
        self.device = device
        self.pending: deque[tuple[Future[Any], bool]] = deque()
        self.connection, theirs = Pipe()
        with theirs:
            # In a session of its own, Ctrl-C does not reach it while the server is still finishing its answers.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), meeting_file],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,  # the parent's output may be a document that a library's chatter would spoil
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ
                | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            )

    def obituary(self) -> str:
        """Waits for its end."""
        status = self.process.wait()
        how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        hint = ", perhaps for want of memory" if status == -signal.SIGKILL else ""
        return f"The worker on {self.device} {how}{hint}."
