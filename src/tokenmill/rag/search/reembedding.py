"""Moves a store to another embedder."""

import dataclasses
import tempfile
from contextlib import closing
from pathlib import Path

from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.indexing import Indexer
from tokenmill.rag.store.collection import CollectionStore
from tokenmill.rag.store.copying import batches
from tokenmill.rag.store.documents import Document, DocumentInfo
from tokenmill.rag.store.records import Progress, Record, Totals
from tokenmill.rag.store.sqlite import FILE_NAME, SqliteStore
from tokenmill.rag.store.tables import Store, Tables


def reembed(store: Store, embedder: Embedder, scratch_parent: Path | None, progress: Progress) -> Totals:
    """Embeds every document again, without holding the store's lock for the slow part.

    The slow part fills a scratch store. One transaction then rewrites every document with the vectors from there, and
    embeds only what was changed in the meantime.
    """
    with (
        tempfile.TemporaryDirectory(prefix="reembed-", dir=scratch_parent) as folder,
        closing(SqliteStore(Path(folder, FILE_NAME))) as scratch,
    ):
        indexer = Indexer(embedder)
        with store.reading() as tables:
            done, total = 0, tables.store_totals().chunks
            for name, batch in batches(tables):
                records = _records(
                    tables.within(name), batch, indexer, CollectionStore(scratch, name), _within(progress, done, total)
                )
                with scratch.writing(name) as kept:
                    kept.set_embedder(embedder.mark)
                    kept.put(records)
                done += sum(info.chunks for info in batch)
        with store.writing() as tables:
            tables.set_embedder(embedder.mark)
            for name, batch in batches(tables):
                own = tables.within(name)
                own.put(_records(own, batch, indexer, CollectionStore(scratch, name), None))
            return tables.store_totals()


def _within(progress: Progress, done: int, total: int) -> Progress:
    return lambda more, _: progress(done + more, total)


def _records(
    tables: Tables, infos: list[DocumentInfo], indexer: Indexer, scratch: CollectionStore, progress: Progress | None
) -> list[Record]:
    """Cuts the documents anew, since chunks are measured in the embedder's tokens."""
    places = tables.places(info.id for info in infos)
    documents = [Document(info.id, tables.text(info.id), info.metadata, places=places[info.id]) for info in infos]
    return [
        record._replace(info=dataclasses.replace(info, chunks=len(record.chunks)))
        for info, (record, _) in zip(infos, indexer.records(documents, scratch, progress), strict=True)
    ]
