"""A replica's telemetry. It keeps nothing: all goes to the cluster's one `Telemetry`, which can then merge samples."""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenmill.telemetry.background import every_second
from tokenmill.telemetry.sampler import Sampler
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.types.observation import EngineSnapshot, ModelInfo, ObservedModel, RequestRecord, Sample

MAX_WAITING_EVENTS = 20_000
MAX_DISPATCH_EVENTS = 1000
PAUSE_S = 0.1  # after each dispatch, so that a busy replica sends batches
RETRY_S = 1.0
CLOSE_TIMEOUT_S = 5.0

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dispatch:
    id: str  # the same when it is sent again, since a call that failed may still have arrived
    replica: str
    models: tuple[tuple[ModelInfo, EngineSnapshot], ...]
    events: tuple[RequestRecord | Sample, ...]


class Uplink:
    """`send` is called from a thread of its own. It may block, and it may raise."""

    def __init__(self, replica: str, models: Sequence[ObservedModel], send: Callable[[Dispatch], object]) -> None:
        self.timings = RunningTimings()
        self._replica, self._models, self._send = replica, models, send
        self._samplers = [Sampler(model, replica) for model in models]
        self._waiting: deque[RequestRecord | Sample] = deque(maxlen=MAX_WAITING_EVENTS)
        self._has_news, self._closing = threading.Event(), threading.Event()
        self._has_news.set()  # the first news is that the replica exists
        self._sampling = every_second("sampler", self._sample, self._closing)
        self._sending = threading.Thread(target=self._run, name="tokenmill-uplink", daemon=True)
        self._sending.start()

    def record(self, record: RequestRecord) -> None:
        """Never waits for I/O."""
        self._post(replace(record, replica=self._replica))

    def close(self) -> None:
        """Makes one last attempt, and leaves the thread behind if nobody answers."""
        self._closing.set()
        self._sampling.join()
        self._has_news.set()
        self._sending.join(CLOSE_TIMEOUT_S)

    def _sample(self) -> None:
        for sampler in self._samplers:
            self._post(sampler.take())

    def _post(self, event: RequestRecord | Sample) -> None:
        self._waiting.append(event)
        self._has_news.set()

    def _run(self) -> None:
        while self._waiting or not self._closing.is_set():
            if not self._waiting:
                self._has_news.wait()
            self._has_news.clear()
            if not self._deliver(self._pack()):
                return
            self._closing.wait(PAUSE_S)

    def _pack(self) -> Dispatch:
        # Events first, so that the snapshots already reflect the end of every request among them.
        events = tuple(self._waiting.popleft() for _ in range(min(len(self._waiting), MAX_DISPATCH_EVENTS)))
        models = tuple((replace(model.info, replica=self._replica), model.snapshot()) for model in self._models)
        return Dispatch(secrets.token_hex(8), self._replica, models, events)

    def _deliver(self, dispatch: Dispatch) -> bool:
        """Tries until it succeeds or the uplink closes."""
        has_warned = False
        while True:
            try:
                self._send(dispatch)
            except Exception as error:
                if not has_warned:
                    message = "Cannot report to the cluster's monitor: %s. The newest %d records wait for it."
                    _logger.warning(message, error, MAX_WAITING_EVENTS)
                has_warned = True
                if self._closing.wait(RETRY_S):
                    return False
            else:
                return True
