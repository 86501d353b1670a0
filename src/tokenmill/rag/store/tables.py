"""Runs one transaction on a store, with the SQL that SQLite and PostgreSQL have in common.

A document's chunks have consecutive ids, and no id is used twice. Texts are stored as UTF-8 bytes, since PostgreSQL's
text cannot hold a NUL.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar, Protocol

import numpy as np

from tokenmill.rag.store.documents import DocumentInfo
from tokenmill.rag.store.errors import StoreDamagedError
from tokenmill.rag.store.postings import keys_of_chunk
from tokenmill.rag.store.records import Chunk, ChunkIds, EmbedderMark, Prompts, Record, Totals

Row = tuple[Any, ...]

WRITE_WAIT_S = 60.0  # A writer waits this long for another process to finish its write.

# `name` is the type of a string that sorts by code point; `packed` ends a table that is only its primary key's tree.
SCHEMA = """
CREATE TABLE state (
    documents BIGINT, chunks BIGINT, terms BIGINT, next_chunk BIGINT, embedder TEXT, probe {bytes}
);
INSERT INTO state VALUES (0, 0, 0, 1, NULL, NULL);
CREATE TABLE documents (
    id {name} PRIMARY KEY, first_chunk BIGINT, chunks INTEGER, characters INTEGER, sha256 TEXT,
    updated_unix DOUBLE PRECISION, metadata TEXT, text {bytes}
);
CREATE TABLE labels (label {name}, document {name}, PRIMARY KEY (label, document)) {packed};
CREATE TABLE chunks (
    id {id} PRIMARY KEY, document {name}, position INTEGER, start INTEGER, stop INTEGER, text {bytes}, terms TEXT
);
CREATE TABLE vectors (chunk {id} PRIMARY KEY, digest {name}, codes {bytes});
CREATE INDEX vectors_by_digest ON vectors (digest);
CREATE TABLE list_lengths (key {name} PRIMARY KEY, chunks BIGINT) {packed};
"""

_INFO = "SELECT id, metadata, characters, chunks, sha256, updated_unix FROM documents"
_CHUNK = "SELECT document, position, start, stop, text, terms, codes FROM chunks JOIN vectors ON chunk = id"
_BETWEEN = "WHERE id BETWEEN ? AND ?"
_PAGE_DOCUMENTS = 256
# In the column `embedder`, the name may be followed by this and the prompts as JSON. A store that has none is then no
# different from one that an earlier release made. The number is the version of this form.
_PROMPTS_FOLLOW = "\nprompts/1 "


class Store(Protocol):
    """Is safe to use from several threads and processes. It raises StoreError for every failure."""

    @property
    def location(self) -> str:
        """Names the store in messages, so it never holds a password."""

    @property
    def flag(self) -> str:
        """Gives the flag by which a command names this store."""

    def reading(self, *, nearest: bool = False) -> AbstractContextManager["Tables"]:
        """Gives a snapshot of the store. Pass `nearest` if `Tables.nearest` will be called on it."""

    def writing(self) -> AbstractContextManager["Tables"]:
        """Admits one writer at a time. Its changes are on disk when the block ends, or undone if it raises."""

    def close(self) -> None: ...


class Tables(ABC):
    _JSON_EACH: ClassVar[str]  # This SQL function makes rows of key and value from a JSON object.

    def __init__(self, location: str) -> None:
        self._location = location

    def totals(self) -> Totals:
        if len(rows := self._run("SELECT documents, chunks, terms, embedder, probe FROM state")) != 1:
            raise StoreDamagedError(self._location, "its totals are missing")
        documents, chunks, terms, name, probe = rows[0]
        embedder = self._mark(name, probe) if documents else None
        return Totals(documents=documents, chunks=chunks, terms=terms, embedder=embedder)

    def describe(self, ids: Iterable[str]) -> dict[str, DocumentInfo]:
        """Returns the facts of those of the documents that exist, by id."""
        return {row[0]: self._info(row) for row in self._run_among(f"{_INFO} WHERE id", list(ids))}

    def page(self, after: str, limit: int) -> list[DocumentInfo]:
        return [self._info(row) for row in self._run(f"{_INFO} WHERE id > ? ORDER BY id LIMIT ?", after, limit)]

    def everything(self) -> Iterator[DocumentInfo]:
        after = ""
        while page := self.page(after, _PAGE_DOCUMENTS):
            yield from page
            after = page[-1].id

    def text(self, document_id: str) -> str:
        ((text, digest),) = self._run("SELECT text, sha256 FROM documents WHERE id = ?", document_id)
        if hashlib.sha256(text).hexdigest() != digest:
            raise StoreDamagedError(self._location, f"the text of {document_id!r} does not match its SHA-256")
        return str(text, "utf-8")

    def record(self, info: DocumentInfo) -> Record:
        chunks = sorted(self.chunks(self.scope([info.id], {}).tolist()))
        return Record(info, self.text(info.id), chunks)

    def chunks(self, ids: list[int]) -> list[Chunk]:
        rows = self._run_among(f"{_CHUNK} WHERE id", ids)
        try:
            return [Chunk(row[0], row[1], row[2], row[3], str(row[4], "utf-8"), row[5], row[6]) for row in rows]
        except UnicodeError:
            raise StoreDamagedError(self._location, "a chunk is not text") from None

    def vectors(self, texts: Iterable[str]) -> dict[str, bytes]:
        """Returns the stored vector of each of the texts that some chunk has."""
        by_digest = {_digest(text): text for text in texts}
        rows = self._run_among("SELECT DISTINCT digest, codes FROM vectors WHERE digest", list(by_digest))
        return {by_digest[digest]: codes for digest, codes in rows}

    def scope(self, document_ids: Sequence[str] | None, where: Mapping[str, Any]) -> ChunkIds:
        """Returns the ascending ids of the chunks whose documents pass both filters.

        A document passes `where` if its metadata has one of the accepted values for every key.
        """
        conditions, parameters = ["1 = 1"], []
        if document_ids is not None:
            among, parameter = self._among(list(document_ids))
            conditions.append(f"id {among}")
            parameters.append(parameter)
        for key, accepted in where.items():
            among, parameter = self._among(list(_labels({key: accepted})))
            conditions.append(f"id IN (SELECT document FROM labels WHERE label {among})")
            parameters.append(parameter)
        sql = f"SELECT first_chunk, chunks FROM documents WHERE {' AND '.join(conditions)} ORDER BY first_chunk"
        firsts, counts = np.array(self._run(sql, *parameters), np.int64).reshape(-1, 2).T
        # This joins the ranges of all documents without a Python loop: each place in the result is moved by the
        # distance from where its document's range starts in the result to that document's first id.
        starts = counts.cumsum() - counts
        ids: ChunkIds = np.arange(counts.sum()) + np.repeat(firsts - starts, counts)
        return ids

    def list_lengths(self, keys: list[str]) -> dict[str, int]:
        """Returns how many chunks the keyword index lists under each key. Keys without any are left out."""
        return {row[0]: row[1] for row in self._run_among("SELECT key, chunks FROM list_lengths WHERE key", keys)}

    def postings(self, keys: list[str], lowest: int, highest: int) -> list[ChunkIds]:
        """Returns, for each key, the chunks between those ids that the keyword index lists under it."""
        return [np.fromstring(ids or "", np.int64, sep=",") for (ids,) in self._postings(keys, lowest, highest)]

    @abstractmethod
    def nearest(self, vector: bytes, scope: ChunkIds | None, count: int) -> list[int]:
        """Returns the ids of the chunks with the greatest cosine, in any order."""

    def set_embedder(self, mark: EmbedderMark) -> None:
        prompts = _PROMPTS_FOLLOW + json.dumps(mark.prompts._asdict()) if mark.prompts else ""
        self._run("UPDATE state SET embedder = ?, probe = ?", mark.name + prompts, mark.probe)

    def put(self, records: Sequence[Record]) -> None:
        """Replaces documents of the same ids, which must differ among `records`."""
        self.delete([record.info.id for record in records])
        ((first,),) = self._run("SELECT next_chunk FROM state")
        chunks = dict(enumerate((chunk for record in records for chunk in record.chunks), first))
        self._insert_documents(records, first)
        rows = [(id_, *chunk[:4], chunk.text.encode(), chunk.terms) for id_, chunk in chunks.items()]
        self._run_many("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        self._insert_vectors([(id_, _digest(chunk.text), chunk.vector) for id_, chunk in chunks.items()])
        keys = {id_: keys_of_chunk(chunk.terms) for id_, chunk in chunks.items()}
        self._index(keys)
        self._count(+1, len(records), [chunk.terms for chunk in chunks.values()], keys.values())
        self._run("UPDATE state SET next_chunk = ?", first + len(chunks))

    def delete(self, ids: Sequence[str]) -> None:
        """Deletes those of the documents that exist."""
        sql = "SELECT id, first_chunk, first_chunk + chunks - 1, metadata FROM documents WHERE id"
        for document_id, first, last, metadata in self._run_among(sql, list(ids)):
            terms = {row[0]: row[1] for row in self._run(f"SELECT id, terms FROM chunks {_BETWEEN}", first, last)}
            keys = {id_: keys_of_chunk(each) for id_, each in terms.items()}
            self._unindex(keys, first, last)
            self._count(-1, 1, list(terms.values()), keys.values())
            self._run("DELETE FROM vectors WHERE chunk BETWEEN ? AND ?", first, last)
            self._run(f"DELETE FROM chunks {_BETWEEN}", first, last)
            labels = [(label, document_id) for label in _labels(self._metadata(metadata, document_id))]
            self._run_many("DELETE FROM labels WHERE label = ? AND document = ?", labels)
            self._run("DELETE FROM documents WHERE id = ?", document_id)

    def _insert_documents(self, records: Sequence[Record], first_chunk: int) -> None:
        rows, labels = [], list[Row]()
        for info, text, chunks in records:
            facts = (info.chunks, info.characters, info.sha256, info.updated_unix, json.dumps(dict(info.metadata)))
            rows.append((info.id, first_chunk, *facts, text.encode()))
            labels += [(label, info.id) for label in _labels(info.metadata)]
            first_chunk += len(chunks)
        self._run_many("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._run_many("INSERT INTO labels VALUES (?, ?)", labels)

    def _count(self, sign: int, documents: int, terms: list[str], keys: Iterable[list[str]]) -> None:
        """Keeps the figures that BM25 needs, as chunks come and go."""
        changes = (documents, len(terms), sum(len(each.split()) for each in terms))
        sql = "UPDATE state SET documents = documents + ?, chunks = chunks + ?, terms = terms + ?"
        self._run(sql, *(sign * change for change in changes))
        lengths = Counter(key for each in keys for key in each)
        self._run(
            f"INSERT INTO list_lengths SELECT key, ? * CAST(value AS BIGINT) FROM {self._JSON_EACH}(?) WHERE true "
            "ON CONFLICT (key) DO UPDATE SET chunks = list_lengths.chunks + excluded.chunks",
            sign,
            json.dumps(lengths, sort_keys=True),
        )
        if sign < 0:
            self._run_among("DELETE FROM list_lengths WHERE chunks = 0 AND key", list(lengths))

    def _mark(self, stored: str, probe: bytes) -> EmbedderMark:
        if not isinstance(stored, str) or _PROMPTS_FOLLOW not in stored:
            return EmbedderMark(stored, probe)
        name, _, prompts = stored.rpartition(_PROMPTS_FOLLOW)
        with suppress(ValueError):
            match json.loads(prompts):
                case {"query": str(query), "document": str(document)}:
                    return EmbedderMark(name, probe, Prompts(query, document))
        raise StoreDamagedError(self._location, "its embedder's prompts cannot be read")

    def _info(self, row: Row) -> DocumentInfo:
        id_, metadata = row[0], self._metadata(row[1], row[0])
        return DocumentInfo(
            id=id_, metadata=metadata, characters=row[2], chunks=row[3], sha256=row[4], updated_unix=row[5]
        )

    def _metadata(self, stored: str, document_id: str) -> dict[str, Any]:
        try:
            return dict(json.loads(stored))
        except (ValueError, TypeError):
            raise StoreDamagedError(self._location, f"the metadata of {document_id!r} is not JSON") from None

    def _run_among(self, sql: str, values: list[Any]) -> list[Row]:
        """Runs `sql`, which must end in a column's name, with the condition that this column is among `values`."""
        among, parameter = self._among(values)
        return self._run(f"{sql} {among}", parameter) if values else []

    @abstractmethod
    def _run(self, sql: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def _run_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def _among(self, values: list[Any]) -> tuple[str, object]:
        """Returns the SQL that follows a column to test for these values, and its one parameter."""

    @abstractmethod
    def _postings(self, keys: list[str], lowest: int, highest: int) -> list[Row]:
        """Returns a row for each key, with its ids joined by commas, which is far quicker than a row for each id."""

    @abstractmethod
    def _insert_vectors(self, rows: Sequence[tuple[int, str, bytes]]) -> None: ...

    @abstractmethod
    def _index(self, keys: Mapping[int, list[str]]) -> None:
        """Lists each chunk under its keys."""

    @abstractmethod
    def _unindex(self, keys: Mapping[int, list[str]], first: int, last: int) -> None: ...


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _labels(metadata: Mapping[str, Any]) -> set[str]:
    """Returns a digest of each key with its value, or with each member of its list.

    1 and 1.0 get the same digest, but 1 and "1" do not.
    """
    return {
        _digest(json.dumps([key, int(value) if isinstance(value, float) and value.is_integer() else value]))
        for key, given in metadata.items()
        for value in (given if isinstance(given, list | tuple) else [given])
        if not isinstance(value, Mapping | list | tuple)
    }
