"""A replica's telemetry. It keeps nothing: all goes to the cluster's one `Telemetry`, which can then merge samples."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tokenmill.telemetry.background import every_second
from tokenmill.telemetry.sampler import Sampler
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.types.observation import EngineSnapshot, ModelInfo, ObservedModel, RequestRecord, Sample

PAUSE_S = 0.1  # after each dispatch, so that a busy replica sends batches


@dataclass(frozen=True)
class Dispatch:
    replica: str
    models: tuple[tuple[ModelInfo, EngineSnapshot], ...]
    events: tuple[RequestRecord | Sample, ...]


class Uplink:
    """`send` is called from other threads, one call at a time. It must not wait."""

    def __init__(self, replica: str, models: Sequence[ObservedModel], send: Callable[[Dispatch], object]) -> None:
        self.timings = RunningTimings()
        self._replica, self._models, self._send = replica, models, send
        self._samplers = [Sampler(model, replica) for model in models]
        self._waiting: deque[RequestRecord | Sample] = deque()
        self._has_news, self._closing = threading.Event(), threading.Event()
        self._has_news.set()  # the first news is that the replica exists
        self._sampling = every_second("sampler", self._sample, self._closing)
        self._sending = threading.Thread(target=self._run, name="tokenmill-uplink", daemon=True)
        self._sending.start()

    def record(self, record: RequestRecord) -> None:
        """Never waits for I/O."""
        self._post(replace(record, replica=self._replica))

    def close(self) -> None:
        """Sends what is left, with the final counts."""
        self._closing.set()
        self._sampling.join()
        self._has_news.set()
        self._sending.join()
        self._send(self._pack())

    def _sample(self) -> None:
        for sampler in self._samplers:
            self._post(sampler.take())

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
        # Events first, so that the snapshots already reflect the end of every request among them.
        events = tuple(self._waiting.popleft() for _ in range(len(self._waiting)))
        models = tuple((replace(model.info, replica=self._replica), model.snapshot()) for model in self._models)
        return Dispatch(self._replica, models, events)
