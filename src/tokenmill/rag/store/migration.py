"""Brings a store of format 1 to format 2, within the transaction of its first write, so that a kill undoes all of it.

Format 2 has collections, places and sources, and other terms. Texts, chunks and vectors stay as they are.
"""

import logging
from typing import TYPE_CHECKING

from tokenmill.rag.store.errors import StoreBusyError, StoreFullError
from tokenmill.rag.store.records import FORMAT_VERSION, Record
from tokenmill.rag.store.schema import format_1_views

if TYPE_CHECKING:
    from tokenmill.rag.store.tables import Store

_REPLACED = ("state", "documents", "labels", "list_lengths")

_log = logging.getLogger("tokenmill.store")


def statements(collection_tables: str) -> list[str]:
    """Returns the SQL that moves the rows. It leaves the keyword index to be built again."""
    views = format_1_views("old_")
    return [
        *(f"ALTER TABLE {table} RENAME TO old_{table}" for table in _REPLACED),
        *filter(str.strip, collection_tables.split(";")),
        "INSERT INTO state SELECT embedder, probe FROM old_state",
        *(f"INSERT INTO {table} {views[table]}" for table in ("collections", "documents", "labels")),
        *(f"DROP TABLE old_{table}" for table in _REPLACED),
    ]


def current_terms(text: str) -> str:
    from tokenmill.rag.search.terms import term_lines  # A store of today's format opens without the stemmer.

    return term_lines(text)


def with_current_terms(record: Record) -> Record:
    return record._replace(chunks=[chunk._replace(terms=current_terms(chunk.text)) for chunk in record.chunks])


def migrate(store: "Store") -> None:
    """Migrates the store now, if it needs that, rather than when it is first written.

    Replicas start together, and the others wait for the one that does it. On a full disk the store stays as it is.
    """
    while True:
        try:
            with store.reading() as tables:
                if tables.format == FORMAT_VERSION:
                    return
                num_chunks = tables.totals().chunks
            _log.warning("Migrating the %d chunks in %s to format %d.", num_chunks, store.location, FORMAT_VERSION)
            with store.writing():
                return
        except StoreBusyError:
            continue
        except StoreFullError as error:
            _log.warning("%s Until then, keywords miss identifiers and letters with a stroke.", error)
            return
