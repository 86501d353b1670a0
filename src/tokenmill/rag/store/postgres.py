"""Keeps the store in PostgreSQL with pgvector. A process holds nothing but connections, so replicas can share it."""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from tokenmill.config.collections import DEFAULT_COLLECTION
from tokenmill.rag.store.errors import NoStoreError, StoreBusyError, StoreError, StoreFullError, check_format
from tokenmill.rag.store.records import FORMAT_VERSION, ChunkIds
from tokenmill.rag.store.schema import CHUNK_BITS, SCHEMA
from tokenmill.rag.store.tables import WRITE_WAIT_S, Row, Tables

Connection = psycopg.Connection[Row]

_CREATION_LOCK = int.from_bytes(b"TKMD")
_MAX_CONNECTIONS = 8
_MAX_WRITERS = 4  # Writers hold a connection while they wait for the lock, and searches must still get one.
_TIMEOUT_S = 10
_LEAST_PGVECTOR = (0, 8)  # From this version on, a scan of the index goes on past deleted rows.
_MAX_INDEXED_DIMENSIONS = 4000  # This is pgvector's limit. Wider vectors are scanned without an index.
_SEARCH_BREADTH = 200
# A collection of this size gets an index of its vectors. Smaller ones are scanned, since every index slows every write.
_LEAST_INDEXED_CHUNKS = 2000
_BLOCK_BITS = 10  # Chunks whose ids differ only in this many low bits are one block of the keyword index.

_TYPES = {"name": 'TEXT COLLATE "C"', "bytes": "BYTEA", "id": "BIGINT", "packed": ""}
# A row lists, in ascending order, the chunks of one block that have a key. With a GIN index, a search would have to
# visit a page of the table for each chunk. The spare room in a page lets a row grow without a new entry in its index.
_POSTINGS = """
CREATE TABLE postings (key TEXT COLLATE "C", block BIGINT, chunks BIGINT[], PRIMARY KEY (key, block))
    WITH (fillfactor = 85)"""
# Half floats hold the int8 codes exactly, so both stores see the same cosines.
_SCHEMA = f"""
CREATE SCHEMA IF NOT EXISTS tokenmill;
CREATE TABLE format (version INTEGER);
INSERT INTO format VALUES ({FORMAT_VERSION});
{SCHEMA.format_map(_TYPES)}
ALTER TABLE vectors ADD embedding halfvec;
{_POSTINGS};
"""
# Every query here has an index made for it. The planner would pass some over: it cannot see what a scan of long rows
# costs, and knows nothing of a table that was just filled.
_SESSION = f"""
SELECT set_config('search_path', 'tokenmill, ' || extnamespace::regnamespace, false)
    FROM pg_extension WHERE extname = 'vector';
SET enable_seqscan = off;
SET jit = off;
SET hnsw.ef_search = {_SEARCH_BREADTH};
SET hnsw.iterative_scan = relaxed_order;
"""
# With this much, the graph of 200,000 short vectors is built in memory. Parallel workers would take it from /dev/shm,
# which is small in a container.
_BUILDING = ("SET LOCAL maintenance_work_mem = '320MB'", "SET LOCAL max_parallel_maintenance_workers = 0")


class PostgresStore:
    flag = "--store URL"

    def __init__(self, url: str, *, create: bool = True) -> None:
        """Opens the store, which is the schema `tokenmill`. One in a newer format is refused and left as it is."""
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # Its message quotes the URL, password and all.
            raise StoreError("The store's URL must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE.") from None
        self.location = f"PostgreSQL at {given.get('host', '')}:{given.get('port', 5432)}/{given.get('dbname', '')}"
        options: dict[str, Any] = {"autocommit": True, "client_encoding": "utf8"}
        options["connect_timeout"] = given.get("connect_timeout", _TIMEOUT_S)
        with self._explaining(), psycopg.connect(url, **options) as connection:
            self._prepare(connection, create)
        self._writers = threading.Semaphore(_MAX_WRITERS)
        self._pool: ConnectionPool[Connection] = ConnectionPool(
            url,
            kwargs=options,
            min_size=1,
            max_size=_MAX_CONNECTIONS,
            timeout=_TIMEOUT_S,
            open=True,
            configure=_configure,
            check=ConnectionPool.check_connection,
        )

    @contextmanager
    def reading(self, collection: str = DEFAULT_COLLECTION, *, nearest: bool = False) -> Iterator[Tables]:
        # A snapshot does not hide changes to the tables' layout. The lock keeps it wholly before or after a migration.
        opening = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; LOCK format IN ACCESS SHARE MODE"
        with self._transaction(opening) as tables:
            yield tables.within(collection)

    @contextmanager
    def writing(self, collection: str = DEFAULT_COLLECTION) -> Iterator[Tables]:
        opening = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; LOCK state IN EXCLUSIVE MODE"
        with self._writers, self._transaction(opening) as tables:
            if tables.format < FORMAT_VERSION:
                tables.migrate()
            yield tables.within(collection)
            tables.index_vectors()

    def close(self) -> None:
        self._pool.close()

    def _prepare(self, connection: Connection, create: bool) -> None:
        with connection.transaction():
            # Replicas start together, and only one of them may create the schema.
            connection.execute("SELECT pg_advisory_xact_lock(%s)", (_CREATION_LOCK,))
            tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'tokenmill'").fetchall()
            if tables:
                sql = "SELECT version FROM tokenmill.format"
                stated = connection.execute(sql).fetchall() if ("format",) in tables else []
                check_format(self.location, stated[0][0] if stated else 0)
            elif not create:
                raise NoStoreError(self.location)
            self._require_pgvector(connection)
            if not tables:
                _configure(connection)
                connection.execute(_SCHEMA)

    def _require_pgvector(self, connection: Connection) -> None:
        remedy = "Install pgvector 0.8 or later there, and have a superuser run CREATE EXTENSION vector."
        try:
            connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
        except psycopg.Error as error:
            raise StoreError(f"{self.location} has no pgvector ({_first_line(error)}). {remedy}") from error
        ((version,),) = connection.execute("SELECT extversion FROM pg_extension WHERE extname = 'vector'")
        if tuple(map(int, version.split(".")[:2])) < _LEAST_PGVECTOR:
            raise StoreError(f"{self.location} has pgvector {version}. {remedy}")

    @contextmanager
    def _transaction(self, opening: str) -> Iterator["_PostgresTables"]:
        with self._explaining(), self._pool.connection() as connection, connection.transaction():
            connection.execute(opening, prepare=False)
            yield _PostgresTables(self.location, connection)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.DiskFull as error:
            raise StoreFullError(f"{self.location} ({_first_line(error)})") from error
        except psycopg.errors.LockNotAvailable as error:
            raise StoreBusyError(self.location) from error
        except psycopg.Error as error:
            remedy = "Check that it is running, and that --store has the right address, user and password."
            raise StoreError(f"{self.location} failed: {_first_line(error)}. {remedy}") from error


def _configure(connection: Connection) -> None:
    connection.execute(f"{_SESSION} SET lock_timeout = '{WRITE_WAIT_S}s'")


def _first_line(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0]


class _PostgresTables(Tables):
    _JSON_EACH = "json_each_text"
    _NAMESPACE = "tokenmill."
    TYPES = _TYPES

    def __init__(self, location: str, connection: Connection) -> None:
        self._connection = connection
        ((version,),) = self._execute("SELECT coalesce(max(version), 0) FROM format")
        check_format(location, version)
        super().__init__(location, DEFAULT_COLLECTION, version)

    def nearest(self, vector: bytes, scope: ChunkIds | None, count: int) -> list[int]:
        """Scans a scope in full, because the index is approximate and could miss the few chunks of a narrow one."""
        scan = (
            "SELECT chunk FROM unnest(?::bigint[], ?::bigint[]) AS ranges (first, last), "
            "LATERAL (SELECT chunk, embedding FROM vectors WHERE chunk BETWEEN first AND last) AS scope "
            "ORDER BY embedding <=> ?::halfvec LIMIT ?"
        )
        if scope is not None:
            firsts, lasts = scope[np.diff(scope, prepend=-2) > 1], scope[np.diff(scope, append=-2) != 1]
            rows = self._run(scan, _array(firsts.tolist()), _array(lasts.tolist()), _literal(vector), count)
        elif self.totals().chunks < _LEAST_INDEXED_CHUNKS or len(vector) > _MAX_INDEXED_DIMENSIONS:
            first, last = self.chunk_range()
            rows = self._run(scan, _array([first]), _array([last]), _literal(vector), count)
        else:
            column, is_indexed = _indexed(self._number, len(vector))
            sql = f"SELECT chunk FROM vectors WHERE {is_indexed} ORDER BY {column} <=> ?::halfvec LIMIT ?"
            rows = self._run(sql, _literal(vector), count)
        return [chunk for (chunk,) in rows]

    def migrate(self) -> None:
        """Also drops format 1's index of all vectors, in which one collection would crowd out another's neighbours."""
        self._execute("LOCK format IN ACCESS EXCLUSIVE MODE")
        super().migrate()
        sql = "SELECT indexname FROM pg_indexes WHERE schemaname = 'tokenmill' AND indexname ~ '^vectors_[0-9]+$'"
        for (index,) in self._run(sql):
            self._run(f"DROP INDEX {index}")
        self._run("UPDATE format SET version = ?", FORMAT_VERSION)

    def index_vectors(self) -> None:
        """Indexes each large collection that has no index yet. After its rows are in, that is several times quicker.

        An index is for one width, since old and new rows lie side by side during re-embedding.
        """
        unindexed = self._run(
            "SELECT number, length(probe) FROM collections, state WHERE chunks >= ? AND length(probe) <= ? "
            "AND to_regclass('tokenmill.vectors_' || number || '_' || length(probe)) IS NULL",
            _LEAST_INDEXED_CHUNKS,
            _MAX_INDEXED_DIMENSIONS,
        )
        for number, width in unindexed:
            column, is_indexed = _indexed(number, width)
            index = f"vectors_{number}_{width} ON vectors USING hnsw ({column} halfvec_cosine_ops)"
            for statement in (*_BUILDING, f"CREATE INDEX {index} WHERE {is_indexed}"):
                self._run(statement)

    def _execute(self, sql: str, *parameters: object) -> list[Row]:
        cursor = self._connection.execute(sql.replace("?", "%s"), parameters)
        return cursor.fetchall() if cursor.description else []

    def _run_many(self, sql: str, rows: Sequence[Row]) -> None:
        if rows:
            self._connection.cursor().executemany(sql.replace("?", "%s"), rows)

    def _among(self, values: list[Any]) -> tuple[str, object]:
        return "= ANY(?)", values

    def _postings(self, keys: list[str], lowest: int, highest: int) -> list[Row]:
        if self.format == 1:  # That format had a row of keys for each chunk, under a GIN index.
            listed = "chunk::text, ',') FROM keywords WHERE keys @> ARRAY[wanted.key] AND chunk + 0"
        else:
            listed = "array_to_string(chunks, ','), ',') FROM postings WHERE key = wanted.key AND block"
            lowest, highest = lowest >> _BLOCK_BITS, highest >> _BLOCK_BITS
        wanted = "unnest(?::text[]) WITH ORDINALITY AS wanted (key, place)"
        sql = f"SELECT (SELECT string_agg({listed} BETWEEN ? AND ?) FROM {wanted} ORDER BY place"
        return self._run(sql, lowest, highest, keys)

    def _insert_vectors(self, rows: Sequence[tuple[int, str, bytes]]) -> None:
        self._run_many("INSERT INTO vectors VALUES (?, ?, ?, ?::halfvec)", [(*row, _literal(row[2])) for row in rows])

    def _index(self, keys: Mapping[int, list[str]]) -> None:
        for block, lists in _by_block(keys):
            self._run(
                "INSERT INTO postings SELECT key, ?, value::bigint[] FROM json_each_text(?) "
                "ON CONFLICT (key, block) DO UPDATE SET chunks = postings.chunks || excluded.chunks",
                block,
                json.dumps({key: _array(ids) for key, ids in lists.items()}, sort_keys=True),
            )

    def _unindex(self, keys: Mapping[int, list[str]], first: int, last: int) -> None:
        rows = "key = ANY(?) AND block = ?"
        emptied = "chunks[1] >= ? AND chunks[cardinality(chunks)] <= ?"
        others = "ARRAY(SELECT chunk FROM unnest(chunks) AS chunk WHERE chunk NOT BETWEEN ? AND ?)"
        for block, lists in _by_block(keys):
            self._run(f"DELETE FROM postings WHERE {emptied} AND {rows}", first, last, list(lists), block)
            self._run(f"UPDATE postings SET chunks = {others} WHERE {rows}", first, last, list(lists), block)

    def _new_keyword_index(self) -> None:
        self._run("DROP TABLE keywords")
        self._run(_POSTINGS)


def _by_block(keys: Mapping[int, list[str]]) -> Iterator[tuple[int, dict[str, list[int]]]]:
    """Takes each chunk's keys, and yields each block with its chunks under each key."""
    for block, ids in groupby(sorted(keys), lambda id_: id_ >> _BLOCK_BITS):
        lists = defaultdict(list)
        for id_ in ids:
            for key in keys[id_]:
                lists[key].append(id_)
        yield block, lists


def _array(ids: list[int]) -> str:
    """Spells an array itself, which is several times quicker than psycopg's way with a list."""
    return f"{{{','.join(map(str, ids))}}}"


def _indexed(collection: int, width: int) -> tuple[str, str]:
    """Returns what an index of vectors holds, and for which rows. A query must spell both alike to use it."""
    return (
        f"(embedding::halfvec({width}))",
        f"chunk >> {CHUNK_BITS} = {collection} AND vector_dims(embedding) = {width}",
    )


def _literal(vector: bytes) -> str:
    return str(np.frombuffer(vector, np.int8).tolist())
