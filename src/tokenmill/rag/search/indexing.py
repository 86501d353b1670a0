"""Turns documents into chunks with terms and vectors. A text whose vector is known is not embedded again."""

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tokenmill.rag.places import borders
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.terms import term_lines
from tokenmill.rag.store.collection import CollectionStore
from tokenmill.rag.store.documents import Document, DocumentInfo, sha256
from tokenmill.rag.store.records import CheckWanted, Chunk, Progress, Record, always_wanted

_BATCH_CHUNKS = 64
_RECENT_VECTORS = 8192


class Indexer:
    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        # This helps texts that come with a question, since they come again with each follow-up. It keeps only digests
        # and vectors, never the texts.
        self._recent: OrderedDict[tuple[str, bytes, str], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def cut(self, document: Document, check_wanted: CheckWanted) -> list[Chunk]:
        """Returns the document's chunks, which have no vectors yet."""
        chunks = []
        for position, (start, end) in enumerate(
            self.embedder.chunk(document.text, check_wanted, _chunk_borders(document))
        ):
            check_wanted()
            text = document.text[start:end]
            chunks.append(Chunk(document.id, position, start, end, text, term_lines(text), b""))
        return chunks

    def known_vectors(self, chunks: Sequence[Chunk], store: CollectionStore) -> dict[str, bytes]:
        """Returns the vectors that the collection or this process already has for these chunks, keyed by text."""
        texts = {chunk.text for chunk in chunks}
        with store.reading() as tables:
            self.embedder.require_match(tables.totals().embedder, store.whole)
            known = tables.vectors(texts)
        recent = {text: self._recent.get(_recent_key(text, store)) for text in texts - known.keys()}
        return known | {text: vector for text, vector in recent.items() if vector}

    def embed(
        self,
        chunks: Sequence[Chunk],
        known: Mapping[str, bytes],
        store: CollectionStore,
        progress: Progress | None,
        check_wanted: CheckWanted,
    ) -> list[Chunk]:
        """Returns the same chunks with their vectors, and embeds only the texts that `known` lacks."""
        vectors = dict(known)
        missing = list(dict.fromkeys(chunk.text for chunk in chunks if chunk.text not in known))
        for done in range(0, len(missing), _BATCH_CHUNKS):
            if progress:
                progress(done, len(missing))
            batch = missing[done : done + _BATCH_CHUNKS]
            fresh = dict(zip(batch, self.embedder.embed(batch, check_wanted, store.caller), strict=True))
            self._remember(fresh, store)
            vectors |= fresh
        if progress:
            progress(len(missing), len(missing))
        return [chunk._replace(vector=vectors[chunk.text]) for chunk in chunks]

    def records(
        self,
        documents: Sequence[Document],
        store: CollectionStore,
        progress: Progress | None = None,
        check_wanted: CheckWanted = always_wanted,
    ) -> list[tuple[Record, int]]:
        """Returns each document's record, with the number of its chunks that had to be embedded.

        The documents' ids must differ.
        """
        chunks = [chunk for document in documents for chunk in self.cut(document, check_wanted)]
        known = self.known_vectors(chunks, store)
        if len(chunks) - len(known) > _BATCH_CHUNKS:  # A book gives way to chats. A note is too quick to matter.
            store = CollectionStore(store.whole, store.name, replace(store.caller, priority="batch"))
        by_document: dict[str, list[Chunk]] = {document.id: [] for document in documents}
        for chunk in self.embed(chunks, known, store, progress, check_wanted):
            by_document[chunk.document_id].append(chunk)
        records, seen = [], set(known)
        for document in documents:
            fresh = {chunk.text for chunk in by_document[document.id]} - seen
            seen |= fresh
            records.append((record_of(document, by_document[document.id]), len(fresh)))
        return records

    def _remember(self, vectors: Mapping[str, bytes], store: CollectionStore) -> None:
        with self._lock:
            self._recent.update((_recent_key(text, store), vector) for text, vector in vectors.items())
            while len(self._recent) > _RECENT_VECTORS:
                self._recent.popitem(last=False)


def record_of(document: Document, chunks: list[Chunk]) -> Record:
    info = DocumentInfo(
        id=document.id,
        metadata=dict(document.metadata),
        characters=len(document.text),
        chunks=len(chunks),
        sha256=sha256(document.text),
        updated_unix=time.time(),
        source=document.source,
    )
    return Record(info, document.text, chunks, document.places)


def _recent_key(text: str, store: CollectionStore) -> tuple[str, bytes, str]:
    """Keeps callers and collections apart, or a quick answer would show that someone else has sent the same text."""
    return store.name, store.caller.cache_salt, sha256(text)


def _chunk_borders(document: Document) -> list[int]:
    """A chunk runs on to another page only within a paragraph, so that most hits have a single page."""
    new_pages = [start for start, place in document.places if place.pages and document.text.endswith("\n\n", 0, start)]
    return sorted({*borders(document.places), *new_pages})
