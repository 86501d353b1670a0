"""Sends telemetry to OpenSearch from a thread of its own, which is the only one that ever waits for the cluster."""

import itertools
import logging
import secrets
import socket
import threading

from tokenmill.telemetry.documents import Document, request_document, sample_document
from tokenmill.telemetry.exporters.opensearch.cluster import Cluster, ClusterError
from tokenmill.telemetry.exporters.opensearch.indices import TEMPLATE_NAME, Kind, bulk_entry
from tokenmill.telemetry.exporters.opensearch.outbox import Outbox, Parcel
from tokenmill.telemetry.exporters.tally import NO_MODEL
from tokenmill.types.observation import RequestRecord, Sample

FLUSH_INTERVAL_S = 2.0
MAX_RETRY_INTERVAL_S = 30.0
CLOSE_TIMEOUT_S = 2.0

_logger = logging.getLogger("tokenmill.opensearch")


class Shipper:
    def __init__(self, url: str, port: int) -> None:
        self._cluster = Cluster(url)
        self.outbox = Outbox()
        self._instance = f"{socket.gethostname()}:{port}"  # This tells apart the servers that share a cluster.
        self._run_id = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._has_template = False
        # The last failure and the last rejection are remembered, so that repeats are not logged.
        self._trouble: str | None = None
        self._rejected_with: int | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tokenmill-opensearch", daemon=True)
        self._thread.start()

    def on_request(self, record: RequestRecord) -> None:
        self._add("requests", record.timeline.started_unix, request_document(record))

    def on_sample(self, sample: Sample) -> None:
        self._add("samples", sample.end_unix, sample_document(sample))

    def close(self) -> None:
        """Makes one last attempt, and leaves the thread behind if the cluster is slow to answer."""
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)
        if unsent := self.outbox.counts().pending.total():
            _logger.warning("Stopping with %d documents that OpenSearch has not confirmed.", unsent)

    def _add(self, kind: Kind, unix: float, document: Document) -> None:
        entry = bulk_entry(kind, f"{self._run_id}-{next(self._numbers)}", unix, document | {"instance": self._instance})
        self.outbox.put(Parcel(document["model_name"] or NO_MODEL, entry))

    def _run(self) -> None:
        wait_s = FLUSH_INTERVAL_S
        while not self._closing.wait(wait_s):
            wait_s = FLUSH_INTERVAL_S if self._flush() else min(2 * wait_s, MAX_RETRY_INTERVAL_S)
        self._flush()
        self._cluster.close()

    def _flush(self) -> bool:
        """Sends all that waits. It returns False if that failed, and the caller then waits longer before it retries."""
        try:
            self._ensure_template()
            while batch := self.outbox.take():
                self._send(batch)
        except ClusterError as error:
            self._has_template = False  # The cluster may come back empty, without the template.
            self._note_trouble(str(error))
            return False
        return True

    def _ensure_template(self) -> None:
        if self._has_template:
            return
        is_installed = self._cluster.install_template()
        # Each retry during an outage comes here again, and must not repeat the warning.
        if not is_installed and not self._trouble:
            message = "This OpenSearch user may not install the index template %s; an administrator must."
            _logger.warning(message, TEMPLATE_NAME)
        self._has_template = True

    def _send(self, batch: list[Parcel]) -> None:
        try:
            verdicts = self._cluster.bulk([parcel.entry for parcel in batch])
        except ClusterError:
            self.outbox.put_back(batch)
            raise
        postponed = []
        for parcel, verdict in zip(batch, verdicts, strict=True):
            if verdict.worth_retrying:
                postponed.append(parcel)
                continue
            if not verdict.stored and verdict.status != self._rejected_with:
                self._rejected_with = verdict.status
                _logger.warning("OpenSearch rejected a document with HTTP %d: %s", verdict.status, verdict.reason)
            self.outbox.settle(parcel, "indexed" if verdict.stored else "rejected")
        if postponed:
            self.outbox.put_back(postponed)
            raise ClusterError("it is too busy or too full to take every document")
        self._note_trouble(None)

    def _note_trouble(self, trouble: str | None) -> None:
        if trouble == self._trouble:
            return
        self._trouble = trouble
        if trouble:
            _logger.warning("Cannot ship to OpenSearch at %s: %s. Will keep trying.", self._cluster.address, trouble)
        else:
            _logger.info("Shipping to OpenSearch at %s again.", self._cluster.address)
