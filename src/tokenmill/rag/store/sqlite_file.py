"""Makes and recognises the store's SQLite file, and reads it while its disk is full."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from tokenmill.database_files import is_disk_full, wal_files
from tokenmill.rag.store.errors import StoreDamagedError, StoreError, StoreFullError, check_format
from tokenmill.rag.store.records import FORMAT_VERSION
from tokenmill.rag.store.schema import SCHEMA
from tokenmill.rag.store.tables import WRITE_WAIT_S

TYPES = {"name": "TEXT", "bytes": "BLOB", "id": "INTEGER", "packed": "WITHOUT ROWID"}

_APPLICATION_ID = int.from_bytes(b"TKMD")
_HEADER_BYTES = 100
_INDEX_WAIT_S = 5

# FTS5's `ascii` tokenizer takes every other character for a letter, so it leaves our keys as they are.
_SCHEMA = f"""
BEGIN;
{SCHEMA.format_map(TYPES)}
CREATE VIRTUAL TABLE keywords USING fts5(keys, content='', detail=none, columnsize=0, tokenize=ascii);
CREATE TABLE removals (id INTEGER PRIMARY KEY, first_chunk INTEGER, last_chunk INTEGER);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, timeout=WRITE_WAIT_S, isolation_level=None, check_same_thread=False, uri=True)


def empty_store_in_memory() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    connection.executescript(_SCHEMA)
    return connection


def make_file(path: Path) -> None:
    """The file gets its name only once it is a whole store, so an empty file of that name is always a damaged one."""
    target, (wal, _) = Path(os.path.realpath(path)), wal_files(path)
    # The log is checked first, since another process that makes the store at this moment makes the log last.
    if os.path.exists(wal) and not os.path.exists(target):  # noqa: PTH110 - never raises
        raise StoreError(
            f"{path} is missing, but its latest changes are still there, in {wal.name}. Put the file back, or delete "
            f"{wal.name} to start without documents."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f"{path.name}.partial-", dir=target.parent) as folder:
            (draft := Path(folder, path.name)).touch(0o600)
            with closing(connect(draft, "mode=rw")) as connection:
                connection.executescript(f"{_SCHEMA} PRAGMA journal_mode = WAL;")
            _name_unless_taken(draft, target)
    except OSError as error:
        if is_disk_full(error, path.parent):
            raise StoreFullError(f"{path} ({error.strerror})") from None
        cause = "that is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StoreError(f"Cannot keep documents in {path.parent}: {cause}. Choose another --data-dir.") from None


def refuse_emptied(path: Path) -> None:
    """Refuses a file that was cut to nothing. Call it before connecting.

    SQLite would take an empty file for a new database, and delete the log beside it.
    """
    if path.is_file() and (size := path.stat().st_size) < _HEADER_BYTES:
        raise StoreDamagedError(str(path), f"it has {size} bytes; to start without documents, delete it")


def require_ours(connection: sqlite3.Connection, location: str) -> None:
    if connection.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise StoreError(f"{location} is not a document store of Tokenmill's. Name another place.")
    format_of(connection, location)


def format_of(connection: sqlite3.Connection, location: str) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    check_format(location, version)
    return version


@contextmanager
def reading_without_room(path: Path) -> Iterator[sqlite3.Connection]:
    """Gives a connection that writes no byte. It serves one transaction, which it may have begun already.

    An ordinary connection needs 32 KiB for the log's index. The process must have no other connection to the file
    meanwhile, since they would share the index.
    """
    wal, index = wal_files(path)
    if not path.exists():
        with closing(empty_store_in_memory()) as connection:
            yield connection
    elif wal.exists() and index.exists():
        with closing(_begin_with_own_index(path)) as connection:
            yield connection
    elif wal.exists() and wal.stat().st_size:
        raise StoreFullError(f"{path} (there is no room for {index.name})")
    else:
        # Some file systems refuse even an empty file. With nothing in the log, the database alone is the whole store.
        changed_ns = path.stat().st_mtime_ns
        with closing(connect(path, "mode=ro&immutable=1")) as connection:
            yield connection
        # Such a connection takes no locks, so only the file's time shows a change.
        if path.stat().st_mtime_ns != changed_ns:
            raise StoreError(f"Another process changed {path} while it was being read. Try again.")


def _begin_with_own_index(path: Path) -> sqlite3.Connection:
    """With `readonly_shm`, SQLite builds the log's index in memory, and still takes the locks that others heed.

    It uses the index on disk if another process has that open, and so fails for the moment in which a replica tries to
    make it. A transaction that has begun is safe from that.
    """
    deadline = time.monotonic() + _INDEX_WAIT_S
    while True:
        try:
            with ExitStack() as on_failure:
                connection = on_failure.enter_context(closing(connect(path, "mode=ro&readonly_shm=1")))
                connection.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
                on_failure.pop_all()
                return connection
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_READONLY or time.monotonic() > deadline:
                raise
        time.sleep(0.005)


def _name_unless_taken(draft: Path, path: Path) -> None:
    """Gives the draft its name unless that exists, because replicas start together and the first must win."""
    try:
        with suppress(FileExistsError):
            os.link(draft, path)
    except OSError:  # Some file systems have no hard links.
        if not path.exists():
            draft.rename(path)
