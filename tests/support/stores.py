"""Document stores of either kind, and documents for them."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import psycopg

from tokenmill.rag.search.query import Query
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.sqlite import FILE_NAME

NOTES = [
    Document("cats", "Cats sleep for most of the day. They hunt at dusk.", {"kind": "animal", "legs": 4}),
    Document("owls", "Owls can turn their heads a long way round.", {"kind": "animal", "legs": 2, "tags": ["a", "b"]}),
    Document("invoices", "Invoice QX-4471 is due thirty days after delivery.", {"kind": "office", "paid": True}),
    Document("长城", "长城是中国古代的军事防御工程。它全长两万多公里。"),
]

_POSTGRES_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = 'tokenmill'"
_SQLITE_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'keywords%'"
_POSTGRES_LAYOUT = """
SELECT concat_ws(' ', table_name, ordinal_position, column_name, udt_name, collation_name)
    FROM information_schema.columns WHERE table_schema = 'tokenmill'
UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'tokenmill'
"""
_SQLITE_LAYOUT = "SELECT sql FROM sqlite_master WHERE sql NOT NULL AND name NOT GLOB 'keywords_*'"


@dataclass(frozen=True)
class Place:
    url: str | None = None
    data_dir: Path | None = None

    @property
    def flags(self):
        return ["--store", self.url] if self.url else ["--data-dir", self.data_dir]

    def open(self):
        return closing(open_store(self.url, self.data_dir))

    def records(self, collection="default"):
        """Everything that the collection holds."""
        with self.open() as store, store.reading(collection) as tables:
            return [tables.record(info) for info in tables.everything()]

    def execute(self, sql):
        """Behind the store's back."""
        if self.url:
            connection = psycopg.connect(self.url, autocommit=True, options="-c search_path=tokenmill,public")
        else:
            connection = sqlite3.connect(self.data_dir / FILE_NAME, isolation_level=None)
        with closing(connection):
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def contents(self):
        """The rows of every table. FTS5's are left out, since their bytes are SQLite's business."""
        sql = _POSTGRES_TABLES if self.url else _SQLITE_TABLES
        return {name: sorted(self.execute(f"SELECT * FROM {name}"), key=repr) for (name,) in self.execute(sql)}


def layout(place):
    return sorted("".join(line.split()) for (line,) in place.execute(_POSTGRES_LAYOUT if place.url else _SQLITE_LAYOUT))


def hits(library, text, **options):
    return library.search(Query(text=text, **options)).hits


def found_ids(library, text, **options):
    return [hit.document_id for hit in hits(library, text, **options)]


def filler(sentences, topic="ledger"):
    return " ".join(f"Entry {number} of the {topic} records a routine delivery." for number in range(sentences))
