"""Sends a replica's request records and samples to the gateway.

A replica keeps no history. The cluster has one `Telemetry`, which can therefore merge the samples of all replicas.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tokenmill.telemetry.background import every_second
from tokenmill.telemetry.sampler import Samplers
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.types.observation import EngineSnapshot, ModelInfo, ObservedModel, RequestRecord, Sample

PAUSE_S = 0.1  # The uplink pauses this long after each dispatch, so that a busy replica sends its events in batches.


@dataclass(frozen=True)
class Dispatch:
    """Carries the present state of a replica's models, and all events since the previous dispatch."""

    replica: str
    models: tuple[tuple[ModelInfo, EngineSnapshot], ...]
    events: tuple[RequestRecord | Sample, ...]


class Uplink:
    """Takes the place of `Telemetry` in a replica.

    It calls `send` from threads other than the I/O loop's, one call at a time, and `send` must not block.
    """

    def __init__(self, replica: str, models: Collection[ObservedModel], send: Callable[[Dispatch], object]) -> None:
        self.timings = RunningTimings()
        self._replica, self._models, self._send = replica, models, send
        self._samplers = Samplers(models, replica)
        self._waiting: deque[RequestRecord | Sample] = deque()
        self._has_news, self._closing = threading.Event(), threading.Event()
        self._has_news.set()  # The first dispatch goes out at once, to say that the replica exists.
        self._sampling = every_second("sampler", self._sample, self._closing)
        self._sending = threading.Thread(target=self._run, name="tokenmill-uplink", daemon=True)
        self._sending.start()

    def record(self, record: RequestRecord) -> None:
        """Queues a finished request for the next dispatch. It never waits for I/O, so the I/O loop may call it."""
        self._post(replace(record, replica=self._replica))

    def close(self) -> None:
        """Stops the threads, and sends the remaining events with the final counters."""
        self._closing.set()
        self._sampling.join()
        self._has_news.set()
        self._sending.join()
        self._send(self._pack())

    def _sample(self) -> None:
        for sample in self._samplers.take():
            self._post(sample)

    def _post(self, event: RequestRecord | Sample) -> None:
        self._waiting.append(event)
        self._has_news.set()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._has_news.wait()
            self._has_news.clear()
            self._send(self._pack())
            self._closing.wait(PAUSE_S)

    def _pack(self) -> Dispatch:
        # The events are taken first, so that the snapshots already reflect the end of every request among them.
        events = tuple(self._waiting.popleft() for _ in range(len(self._waiting)))
        models = tuple((replace(model.info, replica=self._replica), model.snapshot()) for model in self._models)
        return Dispatch(self._replica, models, events)
