"""Keeps what each key used of each model on each day. Adding never waits, and no fault of the disk reaches a request.

This has a file of its own, because the history drops what is old and may be deleted to free a disk.
"""

import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from tokenmill.telemetry.database import readable_version
from tokenmill.telemetry.documents import Document
from tokenmill.types.observation import RequestRecord
from tokenmill.types.usage import COLUMNS, Usage, UsageQuery

FILE_NAME = "usage.sqlite3"
FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"TKMU")
_BUSY_TIMEOUT_S = 1.0
_SCHEMA = f"""
BEGIN IMMEDIATE;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE IF NOT EXISTS usage (
    day TEXT, key_name TEXT, model_name TEXT, requests INTEGER, prompt_tokens INTEGER, cached_tokens INTEGER,
    output_tokens INTEGER, engine_s REAL, PRIMARY KEY (day, key_name, model_name)
) WITHOUT ROWID;
COMMIT;
"""
_ADD = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (day, key_name, model_name) DO UPDATE SET " + (
    ", ".join(f"{name} = {name} + excluded.{name}" for name in Usage._fields)
)

_logger = logging.getLogger(__name__)
_Sums = dict[tuple[str, ...], Usage]


class Ledger:
    """Sums usage in memory until `flush` adds it to the file.

    While the file fails, the sums stay in memory and every flush tries again, so a repair needs no restart.
    """

    def __init__(self, data_dir: Path | None) -> None:
        self._path = data_dir / FILE_NAME if data_dir else None
        self._unwritten: _Sums = {}
        self._problem: str | None = None
        self._had_folder = bool(data_dir and os.path.isdir(data_dir))  # noqa: PTH112 - never raises
        self._has_seen_file = False
        self._memory_lock = threading.Lock()  # It guards the sums, and is never held while the disk is waited for.
        self._file_lock = threading.Lock()  # It keeps a report from seeing a sum both in memory and in the file.

    def add(self, record: RequestRecord) -> None:
        """A request belongs to the day, in UTC, on which it ended."""
        if record.usage and record.key_name and record.model_name:
            ended = datetime.fromtimestamp(record.timeline.started_unix + record.timeline.end_to_end_s, UTC)
            self._keep({(ended.date().isoformat(), record.key_name, record.model_name): record.usage})

    def flush(self) -> None:
        if not (self._path and self._unwritten):
            return
        with self._file_lock:
            with self._memory_lock:
                batch, self._unwritten = self._unwritten, {}
            try:
                if not self._had_folder:  # One that has gone since the start may be an unmounted volume.
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._opened(self._path) as connection, connection:
                    _add_to(connection, batch)
                self._problem = None
            except (sqlite3.Error, OSError) as error:
                self._keep(batch)
                self._note(error)

    def report(self, query: UsageQuery) -> Document:
        """It may wait for the disk, so call it off the I/O loop."""
        sums: _Sums = {}
        with self._file_lock:
            with self._memory_lock:
                unwritten = dict(self._unwritten)
            try:
                if self._path and self._path.exists():
                    with self._opened(self._path) as connection:
                        sums = _select(connection, query)
                if not unwritten:
                    self._problem = None
            except (sqlite3.Error, OSError) as error:
                self._note(error)
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(_SCHEMA)
            _add_to(connection, unwritten)
            _merge(sums, _select(connection, query))
        return _report(sums, query) | {"persistent": bool(self._path and not self._problem), "problem": self._problem}

    def close(self) -> None:
        self.flush()
        if self._path:  # The log is the last place where the operator can still find these.
            for names, usage in self._unwritten.items():
                fields = dict(zip(COLUMNS.values(), names, strict=True)) | usage._asdict()
                _logger.warning("unsaved usage", extra={"fields": fields})

    def _keep(self, sums: _Sums) -> None:
        with self._memory_lock:
            _merge(self._unwritten, sums)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[sqlite3.Connection]:
        """The file is opened anew each time, so that one which was moved or replaced is never written to unseen."""
        was_there = self._has_seen_file or path.exists()
        with closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_S)) as connection:
            if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                connection.executescript(_SCHEMA)
                if was_there and not self._problem:
                    _logger.warning("%s was deleted or emptied. The usage that it held is lost.", path)
            _check(connection, path)
            self._has_seen_file = True
            yield connection

    def _note(self, error: sqlite3.Error | OSError) -> None:
        cause = error.strerror if isinstance(error, OSError) else error
        problem = (
            f"Cannot keep usage in {self._path}: {cause}. New usage waits in memory, and is written as soon as the "
            "cause is fixed or the file is moved away."
        )
        if problem != self._problem:
            _logger.warning(problem)
        self._problem = problem


def read_report(data_dir: Path, query: UsageQuery) -> Document:
    """Reads the file itself, whether a server is using it or not. Raises sqlite3.Error if it cannot."""
    path = data_dir / FILE_NAME
    # This mode creates no file, but may still roll back a write that a crash cut short.
    address = f"{path.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(address, timeout=_BUSY_TIMEOUT_S, uri=True)) as connection:
        _check(connection, path)
        return _report(_select(connection, query), query) | {"persistent": True, "problem": None}


def _check(connection: sqlite3.Connection, path: Path) -> None:
    readable_version(connection, _APPLICATION_ID, FORMAT_VERSION)
    # SQLite reads the missing end of the last page as zeros, and would give wrong sums without complaint.
    if path.stat().st_size % connection.execute("PRAGMA page_size").fetchone()[0]:
        raise sqlite3.DatabaseError("it is cut short")


def _add_to(connection: sqlite3.Connection, sums: _Sums) -> None:
    connection.executemany(_ADD, [(*names, *usage) for names, usage in sums.items()])


def _select(connection: sqlite3.Connection, query: UsageQuery) -> _Sums:
    names, sums = ", ".join(query.columns), ", ".join(f"sum({name})" for name in Usage._fields)
    rows = connection.execute(
        f"SELECT {names}, {sums} FROM usage WHERE day BETWEEN ? AND ? "
        f"AND key_name = ifnull(?, key_name) AND model_name = ifnull(?, model_name) GROUP BY {names}",
        (query.since.isoformat(), query.until.isoformat(), query.key_name, query.model_name),
    )
    num_names = len(query.columns)
    return {row[:num_names]: Usage._make(row[num_names:]) for row in rows}


def _merge(sums: _Sums, more: _Sums) -> None:
    for names, usage in more.items():
        sums[names] = sums.get(names, Usage()).plus(usage)


def _report(sums: _Sums, query: UsageQuery) -> Document:
    columns = query.columns
    rows = [dict(zip(columns, names, strict=True)) | _figures(usage) for names, usage in sorted(sums.items())]
    return {"usage": rows, "total": _figures(Usage(*map(sum, zip(*sums.values(), strict=True))))}


def _figures(usage: Usage) -> Document:
    return usage._asdict() | {"engine_s": round(usage.engine_s, 6)}
