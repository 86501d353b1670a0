"""Defines the history's SQLite format, upgrades older files, and keeps the history within its age and size limits."""

import json
import logging
import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tokenmill.telemetry.documents import Document, sample_document
from tokenmill.types.observation import RequestRecord, Sample

FORMAT_VERSION = 4
GAP_DTYPE = "<f4"  # This is the element type of the `gaps_ms` blob.

_APPLICATION_ID = int.from_bytes(b"TKMH")
_BUSY_TIMEOUT_S = 1.0
_END_COLUMNS = {"requests": "ended_unix", "samples": "end_unix", "loads": "end_unix"}

# A file in format 1 lacks these columns, and gains them when it is opened.
_SINCE_FORMAT_2 = {
    "requests": (
        "replica TEXT", "choices INTEGER DEFAULT 1", "drafted_tokens INTEGER DEFAULT 0",
        "accepted_tokens INTEGER DEFAULT 0", "num_hits INTEGER", "chunk_size INTEGER", "chunks_used INTEGER",
        "raw_text_tokens INTEGER", "timings TEXT",
    ),
    "samples": (
        "replica TEXT", "gpu_utilization_percent REAL", "gpu_memory_used_bytes INTEGER",
        "gpu_memory_total_bytes INTEGER", "prefill_steps INTEGER", "decode_steps INTEGER", "op_seconds TEXT",
    ),
    "loads": ("replica TEXT",),
}  # fmt: skip
_SINCE_FORMAT_3 = {
    "requests": (
        "error_param TEXT", "parted_at_token INTEGER", "parted_at_message INTEGER", "parted_within TEXT",
        "repeated_tokens INTEGER",
    ),
}  # fmt: skip
_SINCE_FORMAT_4 = {
    "requests": (
        "load_ms REAL DEFAULT 0", "key_name TEXT", "user TEXT", "priority TEXT", "engine_ms REAL", "prefix_hashes BLOB",
        "image_encoding_ms REAL DEFAULT 0", "image_tokens INTEGER DEFAULT 0",
    ),
}  # fmt: skip
# Each format added these columns to these tables.
_NEW_COLUMNS: dict[int, Mapping[str, Sequence[str]]] = {2: _SINCE_FORMAT_2, 3: _SINCE_FORMAT_3, 4: _SINCE_FORMAT_4}
_ADDED = {
    table: ", ".join(column for tables in _NEW_COLUMNS.values() for column in tables.get(table, ()))
    for table in _END_COLUMNS
}

_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};

-- A row is a request document. The blob comes last, so that reading the other columns never walks through it.
CREATE TABLE requests (
    id TEXT, model_name TEXT, route TEXT, stream INTEGER, status INTEGER, outcome TEXT, finish_reason TEXT,
    error_code TEXT, started_unix REAL, ended_unix REAL, end_to_end_ms REAL, ttft_ms REAL,
    receive_ms REAL, validation_ms REAL, queue_ms REAL, prefill_ms REAL, decode_ms REAL, post_processing_ms REAL,
    transmit_ms REAL, mean_gap_ms REAL, max_gap_ms REAL, prompt_tokens INTEGER, cached_tokens INTEGER,
    output_tokens INTEGER, max_tokens INTEGER, sampler TEXT, concurrency INTEGER, preemptions INTEGER,
    {_ADDED["requests"]}, gaps_ms BLOB
);
CREATE INDEX requests_by_end ON requests (ended_unix);
CREATE INDEX requests_by_id ON requests (id);

-- A row is a sample document, and how far the engine's counters moved in its interval.
CREATE TABLE samples (
    model_name TEXT, start_unix REAL, end_unix REAL, running INTEGER, pending INTEGER, swapped INTEGER,
    gpu_kv_cache_percent REAL, cpu_kv_cache_percent REAL, prompt_tokens_per_s REAL, generation_tokens_per_s REAL,
    memory_weights_bytes INTEGER, memory_kv_live_bytes INTEGER, memory_kv_cached_bytes INTEGER,
    memory_swap_bytes INTEGER, memory_scratch_bytes INTEGER,
    preemptions INTEGER, swap_outs INTEGER, prefill_seconds REAL, decode_seconds REAL, decode_bytes INTEGER,
    {_ADDED["samples"]}
);
CREATE INDEX samples_by_end ON samples (end_unix);

-- A row says how a model was set up while it was served, so that old figures keep their data types and hardware.
CREATE TABLE loads (
    model_name TEXT, start_unix REAL, end_unix REAL, info TEXT, {_ADDED["loads"]}, PRIMARY KEY (model_name, start_unix)
);
COMMIT;
"""


def connect(path: Path | None) -> sqlite3.Connection:
    """Opens the file, or a database in memory if there is no path.

    A file in an older format is upgraded. A newer format, or another program's database, is refused and left as it is.
    """
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and not path.stat().st_size:
            logging.getLogger(__name__).warning("%s is empty. Any history that it held is lost.", path)
    connection = sqlite3.connect(path or ":memory:", timeout=_BUSY_TIMEOUT_S, check_same_thread=False)
    try:
        is_new = _scalar(connection, "SELECT count(*) FROM sqlite_master") == 0
        version = FORMAT_VERSION if is_new else readable_version(connection, _APPLICATION_ID, FORMAT_VERSION)
        connection.execute("PRAGMA journal_mode = WAL")
        # With a write-ahead log this needs no fsync for each commit, and a crash still cannot damage the file.
        connection.execute("PRAGMA synchronous = NORMAL")
        if is_new:
            connection.executescript(_SCHEMA)
        elif version < FORMAT_VERSION:
            _upgrade(connection)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def connect_to_read(path: Path) -> sqlite3.Connection:
    """Opens the file as it is, whatever its format, even while a server writes to it."""
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=_BUSY_TIMEOUT_S)
    try:
        readable_version(connection, _APPLICATION_ID, FORMAT_VERSION)
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def request_row(document: Document, record: RequestRecord) -> Document:
    gaps_ms = np.diff(record.timeline.tokens) * 1000
    blobs = {"prefix_hashes": record.prefix_hashes, "gaps_ms": gaps_ms.astype(GAP_DTYPE).tobytes()}
    return document | {"timings": _as_json(document["timings"])} | blobs


def sample_row(sample: Sample) -> Document:
    ops = {kind: {op: round(s, 7) for op, s in seconds.items()} for kind, seconds in sample.op_seconds.items()}
    return {**sample_document(sample), **sample.counted, "op_seconds": _as_json(ops)}


def insert(connection: sqlite3.Connection, rows_by_table: Mapping[str, Sequence[Document]]) -> None:
    for table, rows in rows_by_table.items():
        if rows:
            columns, values = ", ".join(rows[0]), ", ".join(f":{key}" for key in rows[0])
            connection.executemany(f"INSERT OR REPLACE INTO {table} ({columns}) VALUES ({values})", rows)


def prune(connection: sqlite3.Connection, *, keep_from_unix: float, now_unix: float, max_bytes: int) -> None:
    """Deletes what is too old, and then a tenth of the remaining time span at a time until the rest fits."""
    _delete_before(connection, keep_from_unix)
    if used_bytes(connection) <= max_bytes:
        return
    oldest = oldest_unix(connection) or now_unix
    for tenth in range(1, 11):
        _delete_before(connection, oldest + (now_unix - oldest) * tenth / 10)
        if used_bytes(connection) <= max_bytes:
            return


def used_bytes(connection: sqlite3.Connection) -> int:
    pages = _scalar(connection, "PRAGMA page_count") - _scalar(connection, "PRAGMA freelist_count")
    return pages * _scalar(connection, "PRAGMA page_size")


def oldest_unix(connection: sqlite3.Connection) -> float | None:
    firsts = "SELECT min(ended_unix) AS first FROM requests UNION ALL SELECT min(end_unix) FROM samples"
    oldest: float | None = connection.execute(f"SELECT min(first) FROM ({firsts})").fetchone()[0]
    return oldest


def _as_json(value: Document | None) -> str | None:
    return json.dumps(value, separators=(",", ":")) if value else None


def readable_version(connection: sqlite3.Connection, application_id: int, newest: int) -> int:
    """Returns the file's format, and raises if it is another program's or newer than this release can read."""
    if _scalar(connection, "PRAGMA application_id") != application_id:
        raise sqlite3.DatabaseError("it is another program's database")
    if (version := _scalar(connection, "PRAGMA user_version")) > newest:
        raise sqlite3.DatabaseError(
            f"a newer Tokenmill wrote it in format {version}, and this one reads format {newest}"
        )
    return version


def _upgrade(connection: sqlite3.Connection) -> None:
    """Adds the columns of all later formats in one transaction, so that a crash leaves the old format intact.

    This is quick at any size, because SQLite rewrites no row for a new column.
    """
    later_formats = range(_scalar(connection, "PRAGMA user_version") + 1, FORMAT_VERSION + 1)
    steps = [
        f"ALTER TABLE {table} ADD {column};"
        for version in later_formats
        for table, columns in _NEW_COLUMNS[version].items()
        for column in columns
    ]
    connection.executescript(f"BEGIN IMMEDIATE; {' '.join(steps)} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;")


def _delete_before(connection: sqlite3.Connection, cutoff_unix: float) -> None:
    for table, column in _END_COLUMNS.items():
        connection.execute(f"DELETE FROM {table} WHERE {column} < ?", (cutoff_unix,))


def _scalar(connection: sqlite3.Connection, sql: str) -> int:
    return int(connection.execute(sql).fetchone()[0])
