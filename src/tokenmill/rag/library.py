"""Joins a store of documents with the models that make it searchable."""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

from tokenmill.config.collections import DEFAULT_COLLECTION, check_collection
from tokenmill.config.settings import ModelSettings, RetrievalSettings
from tokenmill.errors import InvalidRequestError
from tokenmill.llm.served import ServedModel
from tokenmill.rag.places import PlaceMark
from tokenmill.rag.search.encoders import Embedder, Reranker
from tokenmill.rag.search.hits import hits_of
from tokenmill.rag.search.indexing import Indexer, record_of
from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.search.query import Found, Query
from tokenmill.rag.search.ranking import rank, rerank, shortlist_length
from tokenmill.rag.store.collection import CollectionStore
from tokenmill.rag.store.documents import (
    Document,
    DocumentInfo,
    DocumentNotFoundError,
    Receipt,
    as_json,
    check_id,
    check_path,
    merged,
    sha256,
)
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.records import CheckWanted, Chunk, Record, Totals, always_wanted
from tokenmill.rag.store.tables import Store, Tables
from tokenmill.types.caller import ANYONE, Caller
from tokenmill.types.observation import SEARCH_STEPS
from tokenmill.types.timeline import now

T = TypeVar("T")
Load = Callable[[ModelSettings], ServedModel]
_Infos = list[DocumentInfo]  # These aliases exist because `list` names a method within the class.
_Receipts = list[Receipt]

MAX_PAGE = 1000
_NO_COLLECTION = ""  # No collection can have this name.


class Library:
    """Stores and searches the documents of one collection. Every method blocks, and any thread may call it.

    It opens on `default`, and `within` gives the others. The embedder and the reranker are loaded when first needed.
    """

    def __init__(self, store: Store, settings: RetrievalSettings, load: Load, is_durable: bool = True) -> None:
        self.is_durable = is_durable
        self.has_reranker = settings.reranker is not None
        self._store = CollectionStore(store, DEFAULT_COLLECTION)
        self._indexer = _Once(lambda: self._make_indexer(load(ModelSettings(source=settings.embedder))))
        self._reranker = _Once(lambda: Reranker(load(ModelSettings(source=settings.reranker or ""))))

    @classmethod
    def open(cls, settings: RetrievalSettings, data_dir: Path | None, load: Load) -> Self:
        """Opens the store, and refuses one that another embedder filled.

        The embedder is loaded to check that only if its name differs from the stored one.
        """
        store = open_store(settings.store, data_dir)
        library = cls(store, settings, load, is_durable=bool(settings.store or data_dir))
        try:
            if (stored := library.totals().embedder) and stored.name != settings.embedder:
                library._embedder.require_match(stored, store)
        except BaseException:
            store.close()
            raise
        return library

    @property
    def collection(self) -> str:
        return self._store.name

    def within(self, collection: str | None, caller: Caller = ANYONE) -> Self:
        """Returns a library for another collection, with the same store and models.

        None gives one without documents, for a search of passing texts by someone who may read no more than those.
        """
        other = copy.copy(self)
        name = _NO_COLLECTION if collection is None else check_collection(collection)
        other._store = CollectionStore(self._store.whole, name, caller)
        return other

    def collections(self) -> dict[str, Totals]:
        """Returns the totals of each of the store's collections that has documents."""
        with self._store.reading() as tables:
            return tables.collections()

    def put(self, documents: Sequence[Document], check_wanted: CheckWanted = always_wanted) -> _Receipts:
        """Creates or replaces the documents in one transaction, so either all of them are stored or none is.

        `merged` says what a document keeps of the one that it replaces.
        """
        ids = [document.id for document in documents]
        if repeated := [id_ for id_, count in Counter(ids).items() if count > 1]:
            raise InvalidRequestError(f"Two of the documents have the id {repeated[0]!r}. Rename one.", param="id")
        with self._store.reading() as tables:
            stored, places = tables.describe(ids), tables.places(ids)
        receipts, changed, to_cut = {}, [], []
        for document in documents:
            info = stored.get(document.id)
            outcome = merged(document, info, places[info.id]) if info else document
            if info and _is_same(outcome, info) and outcome.places == places[info.id]:
                receipts[info.id] = Receipt(info=info, status="unchanged", embedded_chunks=0)
            else:
                changed.append(document)
                to_cut.append(outcome)
        if changed:
            records = self._indexer.get().records(to_cut, self._store, check_wanted=check_wanted)
            receipts |= self._write(changed, records, check_wanted)
        return [receipts[id_] for id_ in ids]

    def read(self, document_id: str) -> tuple[DocumentInfo, str]:
        """Returns a document's facts together with its text."""
        with self._store.reading() as tables:
            (info,) = _require(tables, [document_id])
            return info, tables.text(document_id)

    def get(self, document_id: str) -> Document:
        info, text = self.read(document_id)
        return Document(document_id, text, info.metadata)

    def describe(self, ids: Sequence[str]) -> _Infos:
        with self._store.reading() as tables:
            return _require(tables, ids)

    def places(self, ids: Sequence[str]) -> dict[str, tuple[PlaceMark, ...]]:
        """Returns the places of those of the documents that exist."""
        with self._store.reading() as tables:
            return tables.places(ids)

    def list(self, after: str = "", limit: int = 100, folder: str | None = None) -> _Infos:
        """Returns a page of documents in the order of their ids, beginning after the id `after`.

        With `folder`, it has only those that were ingested from there.
        """
        if folder is not None:
            check_path(folder, "folder")
        if after:
            check_id(after, "after")
        if not 1 <= limit <= MAX_PAGE:
            raise InvalidRequestError(f"limit must lie between 1 and {MAX_PAGE}, not {limit}.", param="limit")
        with self._store.reading() as tables:
            return tables.page(after, limit, folder)

    def delete(self, document_id: str, check_wanted: CheckWanted = always_wanted) -> None:
        with self._store.writing() as tables:
            check_wanted()  # The wait for other writers may have been long.
            _require(tables, [document_id])
            tables.delete([document_id])

    def ingested_from(self, folder: str) -> _Infos:
        with self._store.reading() as tables:
            return [*tables.everything(folder)]

    def totals(self) -> Totals:
        with self._store.reading() as tables:
            return tables.totals()

    def search(self, query: Query, check_wanted: CheckWanted = always_wanted) -> Found:
        if query.rerank and not self.has_reranker:
            remedy = "Serve with --reranker MODEL, such as cross-encoder/ms-marco-MiniLM-L6-v2."
            raise InvalidRequestError(f"There is no reranker. {remedy}", param="rerank")
        is_reranked = self.has_reranker and query.rerank is not False
        clock = _Clock()
        with clock.step("check_indexed_documents"), self._store.reading() as tables:
            _require(tables, query.document_ids or ())
            if not (query.passing or tables.totals().documents):
                return Found([], clock.seconds)
        needs_vectors = query.mode != "keyword" or query.min_similarity is not None
        passing = self._passing_chunks(query.passing, needs_vectors, check_wanted, clock) if query.passing else []
        with clock.step("query_embedding"):
            vector = self._embedder.embed_query(query.text, self._store.caller) if needs_vectors else None
        with clock.step("hybrid_query_search"), self._store.reading(nearest=query.mode != "keyword") as tables:
            if vector is not None:
                self._embedder.require_match(tables.totals().embedder, self._store.whole)
            keywords = KeywordSearch(query.text, tables, passing)
            ranked = rank(query, vector, keywords, tables, passing)[: shortlist_length(query, is_reranked)]
            stored = tables.describe({each.chunk.document_id for each in ranked})
            places = tables.places(list(stored))
        if is_reranked:
            with clock.step("reranking"):
                ranked = rerank(query, ranked, self._reranker.get(), check_wanted, self._store.caller)[: query.num_hits]
        metadata = {id_: info.metadata for id_, info in stored.items()}
        metadata |= {document.id: document.metadata for document in query.passing}
        with clock.step("hybrid_query_search"):
            hits = hits_of(ranked, query, keywords, lambda: self._embedder, metadata, places, check_wanted)
        return Found(hits, clock.seconds)

    def close(self) -> None:
        """Closes the store, for all of its collections."""
        self._store.whole.close()

    @property
    def _embedder(self) -> Embedder:
        return self._indexer.get().embedder

    def _make_indexer(self, model: ServedModel) -> Indexer:
        return Indexer(Embedder(model, self.totals().embedder))

    def _write(
        self, documents: Sequence[Document], indexed: Sequence[tuple[Record, int]], check_wanted: CheckWanted
    ) -> dict[str, Receipt]:
        """Writes the records. Embedding took a while, so what was read of the store before that is read again."""
        records, receipts = [], {}
        with self._store.writing() as tables:
            check_wanted()  # The wait for other writers may have been long.
            existing = tables.describe(document.id for document in documents)
            stored = tables.totals().embedder
            self._embedder.require_match(stored, self._store.whole)
            if stored is None:
                tables.set_embedder(self._embedder.mark)
            for document, (cut, embedded) in zip(documents, indexed, strict=True):
                info = existing.get(document.id)
                record = record_of(merged(document, info, cut.places), cut.chunks) if info else cut
                records.append(record)
                status: Literal["created", "replaced"] = "replaced" if info else "created"
                receipts[document.id] = Receipt(info=record.info, status=status, embedded_chunks=embedded)
            tables.put(records)
        return receipts

    def _passing_chunks(
        self, documents: Sequence[Document], needs_vectors: bool, check_wanted: CheckWanted, clock: "_Clock"
    ) -> Sequence[Chunk]:
        with clock.step("injest_and_index_documents"):
            indexer = self._indexer.get()
            chunks = [chunk for document in documents for chunk in indexer.cut(document, check_wanted)]
        if not needs_vectors:
            return chunks
        with clock.step("check_indexed_documents"):
            known = indexer.known_vectors(chunks, self._store)
        with clock.step("injest_and_index_documents"):
            return indexer.embed(chunks, known, self._store, None, check_wanted)


class _Once(Generic[T]):
    """Makes a value in the first thread that asks for it, while the others wait. A failure is tried again."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._value: T | None = None

    def get(self) -> T:
        with self._lock:
            if self._value is None:
                self._value = self._make()
            return self._value


class _Clock:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(SEARCH_STEPS, 0.0)

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        started = now()
        try:
            yield
        finally:
            self.seconds[name] += now() - started


def _require(tables: Tables, ids: Sequence[str]) -> _Infos:
    for document_id in ids:
        check_id(document_id)
    found = tables.describe(ids)
    if missing := [id_ for id_ in ids if id_ not in found]:
        raise DocumentNotFoundError(missing[0])
    return [found[id_] for id_ in ids]


def _is_same(document: Document, info: DocumentInfo) -> bool:
    is_same_text = sha256(document.text) == info.sha256
    return is_same_text and as_json(document.metadata) == as_json(info.metadata) and document.source == info.source
