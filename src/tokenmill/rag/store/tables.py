"""Runs one transaction on a store, with the SQL that SQLite and PostgreSQL have in common.

A document's chunks have consecutive ids, and no id is used twice. Texts are stored as UTF-8 bytes, since PostgreSQL's
text cannot hold a NUL. Nothing that a search reads depends on another collection, so none can sway its scores.
"""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from tokenmill.config.collections import DEFAULT_COLLECTION
from tokenmill.rag.places import Place, PlaceMark
from tokenmill.rag.store import migration
from tokenmill.rag.store.documents import DocumentInfo, Source, as_json
from tokenmill.rag.store.errors import StoreDamagedError
from tokenmill.rag.store.postings import keys_of_chunk
from tokenmill.rag.store.records import FORMAT_VERSION, Chunk, ChunkIds, EmbedderMark, Prompts, Record, Totals
from tokenmill.rag.store.schema import CHUNK_BITS, COLLECTION_TABLES, format_1_views

Row = tuple[Any, ...]

WRITE_WAIT_S = 60.0  # A writer waits this long for another process to finish its write.

_INFO = (
    "SELECT id, metadata, characters, chunks, sha256, updated_unix, source, source_metadata FROM documents "
    "WHERE collection = ?"
)
_CHUNK = "SELECT document, position, start, stop, text, terms, codes FROM chunks JOIN vectors ON chunk = id"
_BETWEEN = "WHERE id BETWEEN ? AND ?"
_PAGE_DOCUMENTS = 256
_PAGE_CHUNKS = 2000
_NO_NUMBER = -1  # A collection has this until its first document. No row has it.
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

    def reading(
        self, collection: str = DEFAULT_COLLECTION, *, nearest: bool = False
    ) -> AbstractContextManager["Tables"]:
        """Gives a snapshot of the store. Pass `nearest` if `Tables.nearest` will be called on it."""

    def writing(self, collection: str = DEFAULT_COLLECTION) -> AbstractContextManager["Tables"]:
        """Admits one writer at a time. Its changes are on disk when the block ends, or undone if it raises.

        A store of an earlier format is migrated as the first of those changes.
        """

    def close(self) -> None: ...


class Tables(ABC):
    """Reads and writes one collection. A collection without documents need not exist, and reads as empty."""

    _JSON_EACH: ClassVar[str]  # This SQL function makes rows of key and value from a JSON object.
    _NAMESPACE: ClassVar[str]  # This goes before a table's name to tell it from a view of that name.
    TYPES: ClassVar[Mapping[str, str]]  # These fill the gaps in the schema.

    def __init__(self, location: str, collection: str, format_version: int) -> None:
        self.format = format_version
        self._location, self._collection = location, collection
        self._numbers: dict[str, int] = {DEFAULT_COLLECTION: 0}

    def within(self, collection: str) -> Self:
        """Returns another collection in the same transaction."""
        other = copy.copy(self)
        other._collection = collection
        return other

    def collections(self) -> dict[str, Totals]:
        """Returns the totals of each collection that has documents, in the order of their names."""
        embedder = self._embedder()
        rows = self._run("SELECT name, documents, chunks, terms FROM collections WHERE documents > 0 ORDER BY name")
        return {row[0]: Totals(documents=row[1], chunks=row[2], terms=row[3], embedder=embedder) for row in rows}

    def store_totals(self) -> Totals:
        each = self.collections().values()
        return Totals(
            documents=sum(totals.documents for totals in each),
            chunks=sum(totals.chunks for totals in each),
            terms=sum(totals.terms for totals in each),
            embedder=self._embedder(),
        )

    def num_vectors(self) -> int:
        """Counts the rows of all collections, which takes a scan."""
        return int(self._run("SELECT count(*) FROM vectors")[0][0])

    def totals(self) -> Totals:
        rows = self._run("SELECT documents, chunks, terms FROM collections WHERE name = ?", self._collection)
        documents, chunks, terms = rows[0] if rows else (0, 0, 0)
        return Totals(documents=documents, chunks=chunks, terms=terms, embedder=self._embedder())

    def chunk_range(self) -> tuple[int, int]:
        """Returns the lowest and the highest id that a chunk of this collection can have."""
        return self._number << CHUNK_BITS, ((self._number + 1) << CHUNK_BITS) - 1

    def describe(self, ids: Iterable[str]) -> dict[str, DocumentInfo]:
        """Returns the facts of those of the documents that exist, by id."""
        return {row[0]: self._info(row) for row in self._run_among(f"{_INFO} AND id", list(ids), self._number)}

    def page(self, after: str, limit: int, folder: str | None = None) -> list[DocumentInfo]:
        """With `folder`, it returns only the documents whose source lies in that folder or below it."""
        sql, parameters = f"{_INFO} AND id > ?", [self._number, after]
        if folder is not None:
            sql += " AND source > ? AND source < ?"
            parameters += [folder.rstrip("/") + "/", folder.rstrip("/") + chr(ord("/") + 1)]
        return [self._info(row) for row in self._run(f"{sql} ORDER BY id LIMIT ?", *parameters, limit)]

    def everything(self, folder: str | None = None) -> Iterator[DocumentInfo]:
        after = ""
        while page := self.page(after, _PAGE_DOCUMENTS, folder):
            yield from page
            after = page[-1].id

    def text(self, document_id: str) -> str:
        sql = "SELECT text, sha256 FROM documents WHERE collection = ? AND id = ?"
        ((text, digest),) = self._run(sql, self._number, document_id)
        if hashlib.sha256(text).hexdigest() != digest:
            raise StoreDamagedError(self._location, f"the text of {document_id!r} does not match its SHA-256")
        return str(text, "utf-8")

    def places(self, ids: Iterable[str]) -> dict[str, tuple[PlaceMark, ...]]:
        """Returns the places of those of the documents that exist, by id."""
        rows = self._run_among("SELECT id, places FROM documents WHERE collection = ? AND id", list(ids), self._number)
        try:
            return {
                id_: tuple(PlaceMark(start, Place.from_json(place)) for start, place in json.loads(places or "[]"))
                for id_, places in rows
            }
        except (ValueError, TypeError, AttributeError):
            raise StoreDamagedError(self._location, "the places of a document cannot be read") from None

    def record(self, info: DocumentInfo) -> Record:
        chunks = sorted(self.chunks(self.scope([info.id], {}).tolist()))
        return Record(info, self.text(info.id), chunks, self.places([info.id])[info.id])

    def chunks(self, ids: list[int]) -> list[Chunk]:
        rows = self._run_among(f"{_CHUNK} WHERE id", ids)
        try:
            return [Chunk(row[0], row[1], row[2], row[3], str(row[4], "utf-8"), row[5], row[6]) for row in rows]
        except UnicodeError:
            raise StoreDamagedError(self._location, "a chunk is not text") from None

    def vectors(self, texts: Iterable[str]) -> dict[str, bytes]:
        """Returns the stored vector of each of the texts that some chunk has.

        Other collections are left out, or a quick upload would show that one of them has the text.
        """
        by_digest = {_digest(text): text for text in texts}
        # `+ 0` keeps the planner from walking the collection's whole range of ids.
        sql = "SELECT DISTINCT digest, codes FROM vectors WHERE chunk + 0 BETWEEN ? AND ? AND digest"
        rows = self._run_among(sql, list(by_digest), *self.chunk_range())
        return {by_digest[digest]: codes for digest, codes in rows}

    def scope(self, document_ids: Sequence[str] | None, where: Mapping[str, Any]) -> ChunkIds:
        """Returns the ascending ids of the chunks whose documents pass both filters.

        A document passes `where` if its metadata has one of the accepted values for every key.
        """
        conditions, parameters = ["collection = ?"], list[object]([self._number])
        if document_ids is not None:
            among, parameter = self._among(list(document_ids))
            conditions.append(f"id {among}")
            parameters.append(parameter)
        for key, accepted in where.items():
            among, parameter = self._among(list(_labels({key: accepted})))
            conditions.append(f"id IN (SELECT document FROM labels WHERE collection = ? AND label {among})")
            parameters += [self._number, parameter]
        sql = f"SELECT first_chunk, chunks FROM documents WHERE {' AND '.join(conditions)} ORDER BY first_chunk"
        firsts, counts = np.array(self._run(sql, *parameters), np.int64).reshape(-1, 2).T
        # This joins the ranges of all documents without a Python loop: each place in the result is moved by the
        # distance from where its document's range starts in the result to that document's first id.
        starts = counts.cumsum() - counts
        ids: ChunkIds = np.arange(counts.sum()) + np.repeat(firsts - starts, counts)
        return ids

    def list_lengths(self, keys: list[str]) -> dict[str, int]:
        """Returns how many chunks the keyword index lists under each key. Keys without any are left out."""
        sql = "SELECT key, chunks FROM list_lengths WHERE collection = ? AND key"
        return {row[0]: row[1] for row in self._run_among(sql, keys, self._number)}

    def postings(self, keys: list[str], lowest: int, highest: int) -> list[ChunkIds]:
        """Returns, for each key, the chunks between those ids that the keyword index lists under it."""
        first, last = self.chunk_range()
        rows = self._postings(self._own(keys), max(lowest, first), min(highest, last))
        lists = (np.fromstring(ids or "", np.int64, sep=",") for (ids,) in rows)
        return [ids[(lowest <= ids) & (ids <= highest)] for ids in lists]

    @abstractmethod
    def nearest(self, vector: bytes, scope: ChunkIds | None, count: int) -> list[int]:
        """Returns the ids of the chunks with the greatest cosine, in any order. No scope means the collection."""

    def set_embedder(self, mark: EmbedderMark) -> None:
        prompts = _PROMPTS_FOLLOW + json.dumps(mark.prompts._asdict()) if mark.prompts else ""
        self._run("UPDATE state SET embedder = ?, probe = ?", mark.name + prompts, mark.probe)

    def put(self, records: Sequence[Record]) -> None:
        """Replaces documents of the same ids, which must differ among `records`."""
        if self._number == _NO_NUMBER:
            self._create_collection()
        self.delete([record.info.id for record in records])
        ((first,),) = self._run("SELECT next_chunk FROM collections WHERE name = ?", self._collection)
        chunks = dict(enumerate((chunk for record in records for chunk in record.chunks), first))
        self._insert_documents(records, first)
        rows = [(id_, *chunk[:4], chunk.text.encode(), chunk.terms) for id_, chunk in chunks.items()]
        self._run_many("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        self._insert_vectors([(id_, _digest(chunk.text), chunk.vector) for id_, chunk in chunks.items()])
        self._list_chunks(len(records), {id_: chunk.terms for id_, chunk in chunks.items()})
        self._run("UPDATE collections SET next_chunk = ? WHERE name = ?", first + len(chunks), self._collection)

    def delete(self, ids: Sequence[str]) -> None:
        """Deletes those of the documents that exist."""
        sql = "SELECT id, first_chunk, first_chunk + chunks - 1, metadata FROM documents WHERE collection = ? AND id"
        for document_id, first, last, metadata in self._run_among(sql, list(ids), self._number):
            terms = {row[0]: row[1] for row in self._run(f"SELECT id, terms FROM chunks {_BETWEEN}", first, last)}
            keys = {id_: keys_of_chunk(each) for id_, each in terms.items()}
            self._unindex({id_: self._own(each) for id_, each in keys.items()}, first, last)
            self._count(-1, 1, list(terms.values()), keys.values())
            self._run("DELETE FROM vectors WHERE chunk BETWEEN ? AND ?", first, last)
            self._run(f"DELETE FROM chunks {_BETWEEN}", first, last)
            labels = [(self._number, label, document_id) for label in _labels(self._metadata(metadata, document_id))]
            self._run_many("DELETE FROM labels WHERE collection = ? AND label = ? AND document = ?", labels)
            self._run("DELETE FROM documents WHERE collection = ? AND id = ?", self._number, document_id)

    def migrate(self) -> None:
        """Turns format 1 into today's. Call it on the collection `default`, and then record the new version."""
        self.format = FORMAT_VERSION
        for statement in migration.statements(COLLECTION_TABLES.format_map(self.TYPES)):
            self._run(statement)
        self._run("UPDATE collections SET chunks = 0, terms = 0")
        self._new_keyword_index()
        last, sql = 0, f"SELECT id, text, terms FROM chunks WHERE id > ? ORDER BY id LIMIT {_PAGE_CHUNKS}"
        while rows := self._run(sql, last):
            # A damaged chunk must not keep the rest of the store from opening.
            terms = {id_: migration.current_terms(str(text, "utf-8", "replace")) for id_, text, _ in rows}
            changed = [(terms[id_], id_) for id_, _, old in rows if terms[id_] != old]
            self._run_many("UPDATE chunks SET terms = ? WHERE id = ?", changed)
            self._list_chunks(0, terms)
            last = rows[-1][0]

    @property
    def _number(self) -> int:
        if self._collection not in self._numbers:
            rows = self._run("SELECT number FROM collections WHERE name = ?", self._collection)
            self._numbers[self._collection] = rows[0][0] if rows else _NO_NUMBER
        return self._numbers[self._collection]

    def _create_collection(self) -> None:
        """Its row is never deleted, so that the ids of its chunks are never used again."""
        ((number,),) = self._run("SELECT max(number) + 1 FROM collections")
        sql = "INSERT INTO collections VALUES (?, ?, 0, 0, 0, ?)"
        self._run(sql, self._collection, number, (number << CHUNK_BITS) + 1)
        self._numbers[self._collection] = number

    def _own(self, keys: list[str]) -> list[str]:
        """Gives the collection lists of its own in the keyword index, so that others do not slow its searches."""
        return [f"{number}\u00a6{key}" for key in keys] if (number := self._number) else keys

    def _insert_documents(self, records: Sequence[Record], first_chunk: int) -> None:
        rows, labels = [], list[Row]()
        for info, text, chunks, marks in records:
            facts = (info.chunks, info.characters, info.sha256, info.updated_unix, as_json(info.metadata))
            source = (info.source.path, as_json(info.source.metadata)) if info.source else (None, None)
            places = json.dumps([(start, place.to_json()) for start, place in marks]) if marks else None
            rows.append((self._number, info.id, first_chunk, *facts, *source, places, text.encode()))
            labels += [(self._number, label, info.id) for label in _labels(info.metadata)]
            first_chunk += len(chunks)
        self._run_many("INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._run_many("INSERT INTO labels VALUES (?, ?, ?)", labels)

    def _list_chunks(self, documents: int, terms: Mapping[int, str]) -> None:
        """Enters chunks into the keyword index, and counts them along with that many documents."""
        keys = {id_: keys_of_chunk(each) for id_, each in terms.items()}
        self._index({id_: self._own(each) for id_, each in keys.items()})
        self._count(+1, documents, list(terms.values()), keys.values())

    def _count(self, sign: int, documents: int, terms: list[str], keys: Iterable[list[str]]) -> None:
        """Keeps the figures that BM25 needs, as chunks come and go."""
        changes = (documents, len(terms), sum(len(each.split()) for each in terms))
        sql = "UPDATE collections SET documents = documents + ?, chunks = chunks + ?, terms = terms + ? WHERE name = ?"
        self._run(sql, *(sign * change for change in changes), self._collection)
        lengths = Counter(key for each in keys for key in each)
        self._run(
            f"INSERT INTO list_lengths SELECT ?, key, ? * CAST(value AS BIGINT) FROM {self._JSON_EACH}(?) WHERE true "
            "ON CONFLICT (collection, key) DO UPDATE SET chunks = list_lengths.chunks + excluded.chunks",
            self._number,
            sign,
            json.dumps(lengths, sort_keys=True),
        )
        if sign < 0:
            sql = "DELETE FROM list_lengths WHERE collection = ? AND chunks = 0 AND key"
            self._run_among(sql, list(lengths), self._number)

    def _embedder(self) -> EmbedderMark | None:
        rows = self._run("SELECT embedder, probe, EXISTS (SELECT 1 FROM collections WHERE documents > 0) FROM state")
        if len(rows) != 1:
            raise StoreDamagedError(self._location, "its totals are missing")
        name, probe, has_documents = rows[0]
        return self._mark(name, probe) if has_documents else None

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
        source = Source(row[6], self._metadata(row[7] or "{}", id_)) if row[6] else None
        return DocumentInfo(
            id=id_,
            metadata=metadata,
            characters=row[2],
            chunks=row[3],
            sha256=row[4],
            updated_unix=row[5],
            source=source,
        )

    def _metadata(self, stored: str, document_id: str) -> dict[str, Any]:
        try:
            return dict(json.loads(stored))
        except (ValueError, TypeError):
            raise StoreDamagedError(self._location, f"the metadata of {document_id!r} is not JSON") from None

    def _run_among(self, sql: str, values: list[Any], *before: object) -> list[Row]:
        """Runs `sql`, which must end in a column's name, with the condition that this column is among `values`."""
        among, parameter = self._among(values)
        return self._run(f"{sql} {among}", *before, parameter) if values else []

    def _run(self, sql: str, *parameters: object) -> list[Row]:
        """Reads format 1 through views, so that a backup or a store on a full disk is read without being changed."""
        if self.format == 1:
            views = ", ".join(f"{table} AS ({query})" for table, query in format_1_views(self._NAMESPACE).items())
            sql = f"WITH {views} {sql}"
        return self._execute(sql, *parameters)

    @abstractmethod
    def _execute(self, sql: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def _run_many(self, sql: str, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def _among(self, values: list[Any]) -> tuple[str, object]:
        """Returns the SQL that follows a column to test for these values, and its one parameter."""

    @abstractmethod
    def _postings(self, keys: list[str], lowest: int, highest: int) -> list[Row]:
        """Returns a row for each key, with its ids joined by commas, which is far quicker than a row for each id.

        It may add ids of the collection that lie near the bounds.
        """

    @abstractmethod
    def _insert_vectors(self, rows: Sequence[tuple[int, str, bytes]]) -> None: ...

    @abstractmethod
    def _index(self, keys: Mapping[int, list[str]]) -> None:
        """Lists each chunk under its keys."""

    @abstractmethod
    def _unindex(self, keys: Mapping[int, list[str]], first: int, last: int) -> None: ...

    @abstractmethod
    def _new_keyword_index(self) -> None:
        """Replaces format 1's keyword index with an empty one."""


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
