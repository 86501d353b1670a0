"""Keeps request records and samples. Adding never waits, and no fault of the disk reaches a request."""

import json
import logging
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from tokenmill.database_files import FileWatch, is_disk_full
from tokenmill.telemetry import database
from tokenmill.telemetry.documents import Document
from tokenmill.types.observation import ModelInfo

FILE_NAME = "history.sqlite3"
MAX_FILE_BYTES = 1024 * 2**20
MAX_MEMORY_BYTES = 32 * 2**20
MAX_WAITING_ROWS = 20_000

_logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class History:
    """Queues rows until `flush` writes them to SQLite.

    If the file fails, the history carries on in memory, and `status` says why.
    """

    def __init__(self, data_dir: Path | None, retention_days: float) -> None:
        self._path = data_dir / FILE_NAME if data_dir else None
        self._retention_days = retention_days
        # The key is a model's name and its replica.
        self._loads: dict[tuple[str, str | None], tuple[ModelInfo, Document]] = {}
        self._waiting: deque[tuple[str, Document]] = deque()
        self._dropped = 0
        self._problem: str | None = None
        self._lock = threading.Lock()  # The lock guards the connection, and the taking of rows from the queue.
        self._watch: FileWatch | None = None
        try:
            self._connection = database.connect(self._path)
            self._watch = FileWatch(self._path, with_wal=True) if self._path else None
        except (sqlite3.Error, OSError) as error:
            self._carry_on_in_memory(error)

    def add(self, table: str, row: Document) -> None:
        if len(self._waiting) < MAX_WAITING_ROWS:
            self._waiting.append((table, row))
        else:
            self._dropped += 1

    def note_served(self, infos: Sequence[ModelInfo]) -> None:
        """Records that these models are being served now, by moving the end of each one's row in `loads` forward."""
        for info in infos:
            key = (info.name, info.replica)
            known, row = self._loads.get(key, (None, {}))
            if info != known:  # A model that is loaded again may be set up differently, so it gets a new row.
                names = {"model_name": info.name, "replica": info.replica}
                row = names | {"start_unix": time.time(), "info": json.dumps(asdict(info))}
                self._loads[key] = info, row
            self.add("loads", row | {"end_unix": time.time()})

    def forget(self, replica: str) -> None:
        """Frees what `note_served` remembers of a replica. The replica's rows stay in the database."""
        for key in [key for key in list(self._loads) if key[1] == replica]:
            del self._loads[key]

    def flush(self) -> None:
        """Writes the queued rows, which every read does before its query."""
        self.read(lambda _: None)

    def read(self, query: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """Runs `query` on everything added so far. It may wait for the disk, so call it off the I/O loop."""
        with self._lock:
            try:
                if self._watch and (change := self._watch.change()):
                    raise sqlite3.DatabaseError(change)
                self._write_waiting()
                return query(self._connection)
            except sqlite3.DatabaseError as error:
                if self._path is None:
                    raise
                self._disconnect()
                self._carry_on_in_memory(error)
                self._write_waiting()
                return query(self._connection)

    def status(self) -> Document:
        oldest_unix, used_bytes = self.read(lambda db: (database.oldest_unix(db), database.used_bytes(db)))
        return {
            "persistent": self._path is not None,
            "oldest_unix": oldest_unix,
            "retention_days": self._retention_days,
            "bytes": used_bytes,
            "max_bytes": self._max_bytes,
            "dropped_rows": self._dropped,
            "problem": self._problem,
        }

    def close(self) -> None:
        self.flush()
        with self._lock:
            self._disconnect()

    @property
    def _max_bytes(self) -> int:
        return MAX_FILE_BYTES if self._path else MAX_MEMORY_BYTES

    def _disconnect(self) -> None:
        if self._watch:
            self._watch.before_closing(self._connection)
        self._watch = None
        self._connection.close()

    def _write_waiting(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not batch:
            return
        try:
            self._write(batch)
        except sqlite3.DatabaseError as error:
            self._waiting.extendleft(reversed(batch))
            # Another program may hold the file for a while, for a backup. The next flush tries again.
            if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                raise

    def _write(self, batch: list[tuple[str, Document]]) -> None:
        now_unix = time.time()
        rows_by_table: dict[str, list[Document]] = {}
        for table, row in batch:
            rows_by_table.setdefault(table, []).append(row)
        with self._connection as connection:
            database.insert(connection, rows_by_table)
            keep_from_unix = now_unix - self._retention_days * 86_400
            database.prune(connection, keep_from_unix=keep_from_unix, now_unix=now_unix, max_bytes=self._max_bytes)

    def _carry_on_in_memory(self, error: sqlite3.Error | OSError) -> None:
        cause = error.strerror if isinstance(error, OSError) else str(error)
        if self._path and is_disk_full(error, self._path.parent):
            cause = "the disk is full, or refuses to write more"
        self._problem = (
            f"Cannot keep history in {self._path}: {cause}. Serving goes on, with history in memory only. "
            "To keep it on disk again, fix the cause or move the file away or choose another --data-dir, and restart."
        )
        _logger.warning(self._problem)
        self._path = None
        self._connection = database.connect(None)
