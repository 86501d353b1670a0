"""The store in one SQLite file, or in memory."""

import json
import os
import shlex
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tokenmill.rag.store.errors import (
    NoStoreError,
    StoreBusyError,
    StoreDamagedError,
    StoreError,
    StoreFullError,
    check_format,
)
from tokenmill.rag.store.matrix import Matrix, Mirror
from tokenmill.rag.store.records import FORMAT_VERSION, ChunkIds
from tokenmill.rag.store.tables import SCHEMA, WRITE_WAIT_S, Row, Tables

FILE_NAME = "documents.db"

_APPLICATION_ID = int.from_bytes(b"TKMD")
_KEPT_REMOVALS = 10_000  # a process that falls further behind reads all vectors again
_MAX_IDLE_LOG_BYTES = 64 << 20
_CACHE_KIB = 8192  # of each connection: room for the inner pages of the trees that every search descends
# A quota or a limit on file size arrives as a failed write.
_FULL = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)

# FTS5's `ascii` tokenizer takes every other character for a letter, so it leaves our keys as they are.
_SCHEMA = f"""
{SCHEMA.format(name="TEXT", bytes="BLOB", id="INTEGER", packed="WITHOUT ROWID")}
CREATE VIRTUAL TABLE keywords USING fts5(keys, content='', detail=none, columnsize=0, tokenize=ascii);
CREATE TABLE removals (id INTEGER PRIMARY KEY, first_chunk INTEGER, last_chunk INTEGER);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION}
"""


class SqliteStore:
    def __init__(self, path: Path | None, *, create: bool = True, read_only: bool = False) -> None:
        """A file in any other format is refused and left as it is."""
        self.path = path
        self.location = str(path or "memory")
        self.flag = f"--data-dir {shlex.quote(str(path.parent))}" if path else ""
        self._uri = f"{path.absolute().as_uri()}?mode={'ro' if read_only else 'rw'}" if path else ":memory:"
        self._idle: list[sqlite3.Connection] = []
        self._is_closed = False
        # A database in memory has one connection, which readers and writers take in turns.
        self._turn = nullcontext() if path else threading.Lock()
        self._write_lock, self._mirror_lock = threading.Lock(), threading.Lock()
        self._mirror = Mirror()
        try:
            self._prepare(create and not read_only, read_only)
        except BaseException:
            self.close()
            raise

    @contextmanager
    def reading(self, *, nearest: bool = False) -> Iterator[Tables]:
        with self._connection() as connection:
            connection.execute("BEGIN")
            # The first read fixes the transaction's moment. Under the lock, the mirror sees those moments in order.
            with self._mirror_lock if nearest else nullcontext():
                matrix = self._mirror.catch_up(connection) if nearest else None
            yield _SqliteTables(self.location, connection, matrix)

    @contextmanager
    def writing(self) -> Iterator[Tables]:
        with self._write_lock, self._connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield _SqliteTables(self.location, connection, None)
            connection.commit()

    def save_as(self, path: Path) -> None:
        """A compact copy of one moment, while others read and write."""
        with self._connection() as connection:
            try:
                connection.execute("VACUUM INTO ?", (str(path.absolute()),))
            except sqlite3.OperationalError as error:
                raise _explain(error, str(path.parent)) from error

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):  # another thread may take the last
            while self._idle:
                self._idle.pop().close()

    def _prepare(self, create: bool, read_only: bool) -> None:
        if self.path and not os.path.isfile(self.path):  # noqa: PTH113 - never raises
            if not create:
                raise NoStoreError(self.location)
            _make_file(self.path)
        with self._connection() as connection:
            if _is_blank(connection):
                if not create:
                    raise NoStoreError(self.location)
                _create(connection)
            if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise StoreError(f"{self.location} is not a document store of Tokenmill's. Name another place.")
            check_format(self.location, connection.execute("PRAGMA user_version").fetchone()[0])
            if not read_only:
                connection.execute("PRAGMA journal_mode = WAL")

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Whatever is left uncommitted is rolled back."""
        with self._turn:
            try:
                connection = self._take()
                try:
                    yield connection
                finally:
                    connection.rollback()
                    self._idle.append(connection)
                    if self._is_closed:
                        self.close()
            except sqlite3.Error as error:
                raise _explain(error, self.location) from error

    def _take(self) -> sqlite3.Connection:
        if self._is_closed:
            raise StoreError("The document store is closed.")
        try:
            return self._idle.pop()
        except IndexError:
            connection = sqlite3.connect(
                self._uri, timeout=WRITE_WAIT_S, isolation_level=None, check_same_thread=False, uri=True
            )
        connection.execute("PRAGMA synchronous = FULL")  # what was acknowledged outlasts a power cut too
        connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
        connection.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}")
        return connection


def _explain(error: sqlite3.Error, location: str) -> StoreError:
    code = getattr(error, "sqlite_errorcode", 0)
    if code in _FULL:
        return StoreFullError(f"{location} ({error})")
    if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return StoreDamagedError(location, error)
    if code & 0xFF == sqlite3.SQLITE_BUSY:
        return StoreBusyError(location)
    return StoreError(f"The document store in {location} failed: {error}.")


def _make_file(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError as error:
        cause = "that is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StoreError(f"Cannot keep documents in {path.parent}: {cause}. Choose another --data-dir.") from None


def _is_blank(connection: sqlite3.Connection) -> bool:
    return not connection.execute("SELECT 1 FROM sqlite_master").fetchall()


def _create(connection: sqlite3.Connection) -> None:
    connection.execute("BEGIN IMMEDIATE")
    if _is_blank(connection):  # unless another process was quicker
        for statement in _SCHEMA.split(";"):
            connection.execute(statement)
    connection.commit()


class _SqliteTables(Tables):
    _JSON_EACH = "json_each"

    def __init__(self, location: str, connection: sqlite3.Connection, matrix: Matrix | None) -> None:
        super().__init__(location)
        self._connection, self._matrix = connection, matrix

    def nearest(self, vector: bytes, scope: ChunkIds | None, count: int) -> list[int]:
        assert self._matrix is not None
        return self._matrix.nearest(vector, scope, count)

    def _run(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def _run_many(self, sql: str, rows: Sequence[Row]) -> None:
        self._connection.executemany(sql, rows)

    def _among(self, values: list[Any]) -> tuple[str, object]:
        return "IN (SELECT value FROM json_each(?))", json.dumps(values, ensure_ascii=False)

    def _postings(self, keys: list[str], lowest: int, highest: int) -> list[Row]:
        """A key has only letters and digits, so in quotes it can never be an operator."""
        listed = "SELECT group_concat(rowid) FROM keywords WHERE keywords MATCH wanted.value AND rowid BETWEEN ? AND ?"
        quoted = json.dumps([f'"{key}"' for key in keys], ensure_ascii=False)
        return self._run(f"SELECT ({listed}) FROM json_each(?) AS wanted", lowest, highest, quoted)

    def _insert_vectors(self, rows: Sequence[tuple[int, str, bytes]]) -> None:
        self._run_many("INSERT INTO vectors VALUES (?, ?, ?)", rows)

    def _index(self, keys: Mapping[int, list[str]]) -> None:
        self._run_many("INSERT INTO keywords (rowid, keys) VALUES (?, ?)", _joined(keys))

    def _unindex(self, keys: Mapping[int, list[str]], first: int, last: int) -> None:
        self._run_many("INSERT INTO keywords (keywords, rowid, keys) VALUES ('delete', ?, ?)", _joined(keys))
        self._run("INSERT INTO removals VALUES (NULL, ?, ?)", first, last)
        self._run("DELETE FROM removals WHERE id <= last_insert_rowid() - ?", _KEPT_REMOVALS)


def _joined(keys: Mapping[int, list[str]]) -> list[Row]:
    return [(id_, " ".join(each)) for id_, each in keys.items()]
