"""Keeps the store in one SQLite file, or in memory."""

import json
import os
import shlex
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tokenmill.config.collections import DEFAULT_COLLECTION
from tokenmill.database_files import FileWatch, is_disk_full
from tokenmill.rag.store import sqlite_file
from tokenmill.rag.store.errors import (
    NoStoreError,
    StoreBusyError,
    StoreDamagedError,
    StoreError,
    StoreFullError,
    StoreGoneError,
)
from tokenmill.rag.store.matrix import Matrix, Mirror
from tokenmill.rag.store.records import FORMAT_VERSION, ChunkIds
from tokenmill.rag.store.tables import Row, Tables

FILE_NAME = "documents.db"

_KEPT_REMOVALS = 10_000  # A process that falls further behind than this reads all vectors again.
_MAX_IDLE_LOG_BYTES = 64 << 20
_CACHE_KIB = 8192  # This gives each connection room for the inner pages of the trees that every search descends.


class SqliteStore:
    """Opens its file as soon as the disk has the room that this takes.

    Until then each use tries again, and reads use a connection that writes nothing.
    """

    def __init__(self, path: Path | None, *, create: bool = True, read_only: bool = False) -> None:
        """Opens or creates the store. A file in a newer format is refused and left as it is."""
        self.location = str(path or "memory")
        self.flag = f"--data-dir {shlex.quote(str(path.parent))}" if path else ""
        self._path = path.absolute() if path else None
        self._may_create, self._is_read_only = create and not read_only, read_only
        self._idle = [] if path else [sqlite_file.empty_store_in_memory()]
        self._is_open, self._is_closed = path is None, False
        self._watch: FileWatch | None = None
        # Readers and writers take turns on a database in memory, which has one connection, and on an unopened file.
        self._turn = threading.Lock()
        self._write_lock = threading.Lock()
        self._mirrors: dict[str, Mirror] = {}  # A collection gets one when it is first searched by vector.
        with self._connection():
            pass

    @contextmanager
    def reading(self, collection: str = DEFAULT_COLLECTION, *, nearest: bool = False) -> Iterator[Tables]:
        with self._connection() as connection:
            if not connection.in_transaction:
                connection.execute("BEGIN")
            if not nearest:
                yield _SqliteTables(self.location, collection, connection)
                return
            mirror = self._mirrors.setdefault(collection, Mirror())
            # The first read fixes the transaction's moment. Under the lock, the mirror sees those moments in order.
            with mirror.lock:
                tables = _SqliteTables(self.location, collection, connection)
                num_chunks = tables.totals().chunks
                tables.matrix = mirror.catch_up(connection, tables.chunk_range(), num_chunks)
            if not num_chunks:  # Any name can be searched, and must not cost memory for good.
                self._mirrors.pop(collection, None)
            yield tables

    @contextmanager
    def writing(self, collection: str = DEFAULT_COLLECTION) -> Iterator[Tables]:
        with self._write_lock, self._connection(to_write=True) as connection:
            connection.execute("BEGIN IMMEDIATE")
            tables = _SqliteTables(self.location, DEFAULT_COLLECTION, connection)
            if tables.format < FORMAT_VERSION:
                tables.migrate()
                connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield tables.within(collection)
            connection.commit()
            self._require_in_place()  # This is checked again, so that no write to a deleted file is acknowledged.

    def save_as(self, path: Path) -> None:
        """Writes a compact copy of one snapshot, while others go on reading and writing."""
        with self._connection() as connection:
            try:
                connection.rollback()  # VACUUM begins a transaction of its own.
                connection.execute("VACUUM INTO ?", (str(path.absolute()),))
            except sqlite3.OperationalError as error:
                raise _explain(error, str(path.parent), path.parent) from error

    def close(self) -> None:
        self._is_closed = True
        with suppress(IndexError):  # Another thread may take the last connection.
            while self._idle:
                connection = self._idle.pop()
                if self._watch:
                    self._watch.before_closing(connection)
                connection.close()

    @contextmanager
    def _connection(self, *, to_write: bool = False) -> Iterator[sqlite3.Connection]:
        with self._explaining(), nullcontext() if self._path and self._is_open else self._turn:
            if self._is_closed:
                raise StoreError("The document store is closed.")
            self._require_in_place()
            if self._path and not self._is_open and not self._try_to_open(self._path, to_write):
                with sqlite_file.reading_without_room(self._path) as connection:
                    sqlite_file.require_ours(connection, self.location)
                    yield connection
            else:
                with self._pooled_connection() as connection:
                    yield connection

    @contextmanager
    def _pooled_connection(self) -> Iterator[sqlite3.Connection]:
        """Lends a connection, and rolls back whatever the borrower leaves uncommitted."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        finally:
            connection.rollback()
            self._idle.append(connection)
            if self._is_closed:
                self.close()

    def _try_to_open(self, path: Path, to_write: bool) -> bool:
        """Returns whether the file is open now. A full disk is an error only if the caller wants to write."""
        try:
            with self._explaining():
                self._open(path)
        except StoreFullError:
            if to_write:
                raise
        return self._is_open

    def _open(self, path: Path) -> None:
        if not os.path.isfile(path):  # noqa: PTH113 - never raises
            if not self._may_create:
                raise NoStoreError(self.location)
            sqlite_file.make_file(path)
        sqlite_file.refuse_emptied(path)
        self._watch = FileWatch(path, with_wal=False)
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(closing(self._connect()))
            sqlite_file.require_ours(connection, self.location)
            if not self._is_read_only:
                connection.execute("PRAGMA journal_mode = WAL")  # A backup is not in that mode yet.
            connection.execute("SELECT count(*) FROM sqlite_master").fetchall()  # The first read creates the log.
            on_failure.pop_all()
        self._watch = FileWatch(path, with_wal=True)
        self._idle.append(connection)
        self._is_open = True

    def _connect(self) -> sqlite3.Connection:
        if self._path is None:  # The only connection of a store in memory was closed.
            raise StoreError("The document store is closed.")
        with ExitStack() as on_failure:
            connection = sqlite_file.connect(self._path, "mode=ro" if self._is_read_only else "mode=rw")
            on_failure.callback(connection.close)
            # With this, an acknowledged write outlasts a power cut too.
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            connection.execute(f"PRAGMA journal_size_limit = {_MAX_IDLE_LOG_BYTES}")
            on_failure.pop_all()
        return connection

    def _require_in_place(self) -> None:
        if self._watch and (change := self._watch.change()):
            raise StoreGoneError(self.location, change)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise _explain(error, self.location, self._path.parent if self._path else None) from error


def _explain(error: sqlite3.Error, location: str, folder: Path | None) -> StoreError:
    code = getattr(error, "sqlite_errorcode", 0)
    if is_disk_full(error, folder):
        return StoreFullError(f"{location} ({error})")
    if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return StoreDamagedError(location, error)
    if code & 0xFF == sqlite3.SQLITE_BUSY:
        return StoreBusyError(location)
    return StoreError(f"The document store in {location} failed: {error}.")


class _SqliteTables(Tables):
    _JSON_EACH = "json_each"
    _NAMESPACE = "main."
    TYPES = sqlite_file.TYPES

    def __init__(self, location: str, collection: str, connection: sqlite3.Connection) -> None:
        super().__init__(location, collection, sqlite_file.format_of(connection, location))
        self._connection = connection
        self.matrix: Matrix | None = None

    def nearest(self, vector: bytes, scope: ChunkIds | None, count: int) -> list[int]:
        assert self.matrix is not None
        return self.matrix.nearest(vector, scope, count)

    def _execute(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def _run_many(self, sql: str, rows: Sequence[Row]) -> None:
        self._connection.executemany(sql, rows)

    def _among(self, values: list[Any]) -> tuple[str, object]:
        return "IN (SELECT value FROM json_each(?))", json.dumps(values, ensure_ascii=False)

    def _postings(self, keys: list[str], lowest: int, highest: int) -> list[Row]:
        """Quotes each key for FTS5. A key has no ASCII punctuation, so in quotes it can never be an operator."""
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

    def _new_keyword_index(self) -> None:
        self._run("INSERT INTO keywords (keywords) VALUES ('delete-all')")


def _joined(keys: Mapping[int, list[str]]) -> list[Row]:
    return [(id_, " ".join(each)) for id_, each in keys.items()]
