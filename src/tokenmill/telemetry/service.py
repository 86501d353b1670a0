"""The one object that the server feeds with finished requests and asks for figures."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tokenmill.config.settings import ServerSettings
from tokenmill.telemetry.database import GAP_DTYPE
from tokenmill.telemetry.documents import request_document
from tokenmill.telemetry.history import History
from tokenmill.telemetry.logs import log_request
from tokenmill.telemetry.reports import Reports
from tokenmill.telemetry.sampler import SAMPLE_INTERVAL_S, Sampler
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.types.observation import ObservedModel, RequestRecord, TelemetrySink

FLUSH_INTERVAL_S = 1.0

_logger = logging.getLogger(__name__)


class Telemetry:
    def __init__(
        self, models: Sequence[ObservedModel], settings: ServerSettings, sinks: Sequence[TelemetrySink] = ()
    ) -> None:
        self._history = History(settings.data_dir, settings.retention_days, [model.info for model in models])
        self.reports = Reports(self._history, models)
        self.timings = RunningTimings()
        self._samplers = [Sampler(model) for model in models]
        self._sinks = sinks
        self._closing = threading.Event()
        # Two threads, so that a slow disk cannot hold up the samples.
        self._threads = [
            self._repeat("sampler", self._sample, SAMPLE_INTERVAL_S),
            self._repeat("history", self._history.flush, FLUSH_INTERVAL_S),
        ]

    def record(self, record: RequestRecord) -> None:
        """Logs, stores and exports a finished request. Never waits for I/O."""
        document = request_document(record)
        log_request(document)
        gaps_ms = np.diff(record.timeline.tokens) * 1000
        self._history.add("requests", document | {"gaps_ms": gaps_ms.astype(GAP_DTYPE).tobytes()})
        for sink in self._sinks:
            with _contained(type(sink).__name__):
                sink.on_request(record)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._sample()
        self._history.close()
        for sink in self._sinks:
            with _contained(type(sink).__name__):
                sink.close()

    def _sample(self) -> None:
        for sampler in self._samplers:
            sample, row = sampler.take()
            self._history.add("samples", row)
            for sink in self._sinks:
                with _contained(type(sink).__name__):
                    sink.on_sample(sample)

    def _repeat(self, name: str, job: Callable[[], None], interval_s: float) -> threading.Thread:
        def run() -> None:
            while not self._closing.wait(interval_s):
                with _contained(name):
                    job()

        thread = threading.Thread(target=run, name=f"tokenmill-{name}", daemon=True)
        thread.start()
        return thread


@contextmanager
def _contained(part: str) -> Iterator[None]:
    """A fault in one part of telemetry must reach neither the other parts nor a request."""
    try:
        yield
    except Exception:
        _logger.exception("Telemetry failed in %s.", part)
