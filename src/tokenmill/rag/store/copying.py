"""Backs up and copies stores. Each copy reads one snapshot of its source, and takes effect whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tokenmill.rag.store.documents import DocumentInfo
from tokenmill.rag.store.errors import StoreDamagedError, StoreError
from tokenmill.rag.store.migration import with_current_terms
from tokenmill.rag.store.records import FORMAT_VERSION, EmbedderMark, Progress, Record, Totals
from tokenmill.rag.store.sqlite import SqliteStore
from tokenmill.rag.store.tables import Store, Tables

_BATCH_CHUNKS = 2000


def copy(source: Store, target: Store, *, replace: bool, progress: Progress) -> Totals:
    """Copies all documents without embedding them again. With `replace`, those that the target had are deleted."""
    with source.reading() as old, target.writing() as new:
        if (present := new.store_totals().documents) and not replace:
            raise StoreError(f"{target.location} holds {present:,} documents already. Add --replace to delete them.")
        for name, batch in batches(new):
            new.within(name).delete([info.id for info in batch])
        totals, done = old.store_totals(), 0
        if totals.embedder:
            new.set_embedder(totals.embedder)
        for name, batch in batches(old):
            records = [_checked(old.within(name).record(info), totals.embedder, source) for info in batch]
            new.within(name).put(records if old.format == FORMAT_VERSION else list(map(with_current_terms, records)))
            progress(done := done + sum(info.chunks for info in batch), totals.chunks)
        if _sizes(new) != _sizes(old):
            raise StoreDamagedError(source.location, "some of its documents are missing")
        return new.store_totals()


def back_up(store: Store, path: Path, progress: Progress) -> Totals:
    """A backup of either store is an SQLite store. It gets its name only when it is whole and on disk."""
    if path.exists():
        raise StoreError(f"{path} exists already. Name a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=f"{path.name}.partial-", dir=path.parent) as folder:
            draft = Path(folder, "backup.db")
            draft.touch(0o600)
            if isinstance(store, SqliteStore):
                store.save_as(draft)
            else:
                with closing(SqliteStore(Path(folder, "copy.db"))) as local:
                    copy(store, local, replace=False, progress=progress)
                    local.save_as(draft)
            _flush(draft)
            draft.rename(path)
        _flush(path.parent)
    except OSError as error:
        raise StoreError(f"Cannot write the backup to {path}: {error.strerror}.") from None
    with closing(SqliteStore(path, read_only=True)) as backup, backup.reading() as tables:
        return tables.store_totals()


def batches(tables: Tables) -> Iterator[tuple[str, list[DocumentInfo]]]:
    """Yields every document of the store, in groups that fit in memory, each with the name of its collection."""
    for name in tables.collections():
        batch: list[DocumentInfo] = []
        num_chunks = 0
        for info in tables.within(name).everything():
            batch.append(info)
            num_chunks += info.chunks
            if num_chunks >= _BATCH_CHUNKS:
                yield name, batch
                batch, num_chunks = [], 0
        if batch:
            yield name, batch


def _sizes(tables: Tables) -> tuple[dict[str, tuple[int, int]], int]:
    """Counts the vectors' rows too, so that a collection whose totals were lost does not pass for an empty one."""
    return {name: (each.documents, each.chunks) for name, each in tables.collections().items()}, tables.num_vectors()


def _checked(record: Record, embedder: EmbedderMark | None, store: Store) -> Record:
    width = embedder and len(embedder.probe)
    if len(record.chunks) != record.info.chunks or not all(
        chunk.text == record.text[chunk.start : chunk.end] and len(chunk.vector) == width for chunk in record.chunks
    ):
        raise StoreDamagedError(store.location, f"the chunks of {record.info.id!r} do not match its text")
    return record


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
