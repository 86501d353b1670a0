"""Joins the parts of telemetry in the one object that the server gives finished requests and asks for figures."""

import threading
from collections.abc import Collection

from tokenmill.config.settings import ServerSettings
from tokenmill.telemetry.background import contained, every_second
from tokenmill.telemetry.database import request_row, sample_row
from tokenmill.telemetry.documents import request_document
from tokenmill.telemetry.exporters.opensearch.shipper import Shipper
from tokenmill.telemetry.exporters.tally import Tally
from tokenmill.telemetry.history import History
from tokenmill.telemetry.ledger import Ledger
from tokenmill.telemetry.logs import log_request
from tokenmill.telemetry.reports import Reports
from tokenmill.telemetry.roster import Roster
from tokenmill.telemetry.sampler import Samplers
from tokenmill.telemetry.timings import RunningTimings
from tokenmill.telemetry.uplink import Dispatch
from tokenmill.telemetry.viewer import ADMIN, Viewer
from tokenmill.types.observation import ModelInfo, ObservedModel, RequestRecord, Sample, TelemetrySink
from tokenmill.types.usage import UsageQuery


class Telemetry:
    """Logs, stores and exports request records, and samples each model once a second.

    A cluster has only one, in its gateway. That one has no models of its own and receives what each replica's `Uplink`
    sends.
    """

    def __init__(self, models: Collection[ObservedModel], settings: ServerSettings) -> None:
        """`models` is read anew each time, so it may change while the server runs."""
        self._shipper = Shipper(settings.opensearch, settings.port) if settings.opensearch else None
        self._models = models
        self._tally = Tally(self._infos)
        self._sinks: list[TelemetrySink] = [self._tally, self._shipper] if self._shipper else [self._tally]
        self._roster = Roster(models)
        self._history = History(settings.data_dir, settings.retention_days)
        self._history.note_served(self._infos)
        self.reports = Reports(self._history, self._roster)
        self.ledger = Ledger(settings.data_dir)
        self.timings = RunningTimings()
        self._samplers = Samplers(models)
        self._closing = threading.Event()
        # The files have threads of their own, so that a slow disk cannot hold up the samples.
        self._threads = [
            every_second("sampler", self._take_samples, self._closing),
            every_second("history", self._keep_house, self._closing),
            every_second("usage", self.ledger.flush, self._closing),
        ]

    def record(self, record: RequestRecord) -> None:
        """Logs, stores and exports a finished request. It never waits for I/O, so the I/O loop may call it."""
        self.ledger.add(record)
        self._tally.watch(self._infos)
        document = request_document(record)
        log_request(document)
        self._history.add("requests", request_row(document, record))
        for sink in self._sinks:
            with contained(type(sink).__name__):
                sink.on_request(record)

    def receive(self, dispatch: Dispatch) -> None:
        """Takes in a replica's records and samples. It never waits for I/O, so the I/O loop may call it."""
        infos = [info for info, _ in dispatch.models]
        self._tally.watch(infos)
        self._roster.hear(dispatch)
        self._history.note_served(infos)
        for event in dispatch.events:
            if isinstance(event, Sample):
                self._keep_sample(event)
            else:
                self.record(event)

    def forget(self, replica: str) -> None:
        """Takes a replica that is known to be gone off the gauges. Its history stays."""
        self._roster.mark_left(replica)

    def metrics(self, replica: str | None = None, viewer: Viewer = ADMIN) -> bytes:
        """Returns the body of /metrics in Prometheus's text format, for all replicas or only the one named."""
        # The import waits for the first scrape, which keeps prometheus_client out of the start-up time.
        from tokenmill.telemetry.exporters.prometheus import render_metrics

        self._tally.watch(self._infos)
        outbox = self._shipper.outbox if self._shipper else None
        # Usage belongs to the whole cluster, so one replica's page has none.
        usage = [] if replica else self.ledger.report(UsageQuery(viewer.key_name, by=("key", "model")))["usage"]
        return render_metrics(self._roster, self._tally, outbox, replica, usage, viewer)

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self._take_samples()
        self.ledger.close()
        self._history.close()
        for sink in self._sinks:
            with contained(type(sink).__name__):
                sink.close()

    @property
    def _infos(self) -> list[ModelInfo]:
        return [model.info for model in self._models]

    def _take_samples(self) -> None:
        infos = self._infos
        self._tally.watch(infos)
        self._history.note_served(infos)
        for sample in self._samplers.take():
            self._keep_sample(sample)

    def _keep_sample(self, sample: Sample) -> None:
        self._history.add("samples", sample_row(sample))
        for sink in self._sinks:
            with contained(type(sink).__name__):
                sink.on_sample(sample)

    def _keep_house(self) -> None:
        for replica in self._roster.expire():
            self._tally.forget(replica)
            self._history.forget(replica)
        self._history.flush()
