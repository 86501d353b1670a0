"""Defines the tables that SQLite and PostgreSQL have in common, in today's format and as views of format 1.

Each collection has a number, and the high bits of a chunk's id are that number. A collection's chunks so form one range
of ids, in the tables of chunks, vectors and keywords alike. `default` has the number 0.
"""

CHUNK_BITS = 40  # These low bits of a chunk's id count within its collection.

# `name` is the type of a string that sorts by code point; `packed` ends a table that is only its primary key's tree.
# The primary keys have names because PostgreSQL would choose those that format 1 still holds during its migration.
# A document's text comes last, so that SQLite need not read past it for another column.
COLLECTION_TABLES = """
CREATE TABLE state (embedder TEXT, probe {bytes});
CREATE TABLE collections (
    name {name} PRIMARY KEY, number INTEGER, documents BIGINT, chunks BIGINT, terms BIGINT, next_chunk BIGINT
);
CREATE TABLE documents (
    collection INTEGER, id {name}, first_chunk BIGINT, chunks INTEGER, characters INTEGER, sha256 TEXT,
    updated_unix DOUBLE PRECISION, metadata TEXT, source {name}, source_metadata TEXT, places TEXT, text {bytes},
    CONSTRAINT documents_key PRIMARY KEY (collection, id)
);
CREATE TABLE labels (
    collection INTEGER, label {name}, document {name}, CONSTRAINT labels_key PRIMARY KEY (collection, label, document)
) {packed};
CREATE TABLE list_lengths (
    collection INTEGER, key {name}, chunks BIGINT, CONSTRAINT list_lengths_key PRIMARY KEY (collection, key)
) {packed};
"""
SCHEMA = f"""
{COLLECTION_TABLES}
INSERT INTO state VALUES (NULL, NULL);
INSERT INTO collections VALUES ('default', 0, 0, 0, 0, 1);
CREATE TABLE chunks (
    id {{id}} PRIMARY KEY, document {{name}}, position INTEGER, start INTEGER, stop INTEGER, text {{bytes}}, terms TEXT
);
CREATE TABLE vectors (chunk {{id}} PRIMARY KEY, digest {{name}}, codes {{bytes}});
CREATE INDEX vectors_by_digest ON vectors (digest);
"""

# Each of these reads one of today's tables out of format 1. That format kept no sources, but `ingest` gave a
# file its absolute path as the id, and a filename in its metadata.
_FORMAT_1 = {
    "collections": "SELECT 'default' AS name, 0 AS number, documents, chunks, terms, next_chunk FROM {old}state",
    "documents": """
        SELECT 0 AS collection, id, first_chunk, chunks, characters, sha256, updated_unix, metadata,
            CASE WHEN substr(id, 1, 1) = '/' AND replace(metadata, '"filename":', '') <> metadata THEN id END AS source,
            NULL AS source_metadata, NULL AS places, text
        FROM {old}documents""",
    "labels": "SELECT 0 AS collection, label, document FROM {old}labels",
    "list_lengths": "SELECT 0 AS collection, key, chunks FROM {old}list_lengths",
}


def format_1_views(prefix: str) -> dict[str, str]:
    """Returns a query for each table that differs. `prefix` goes before the names of format 1's own tables."""
    return {table: query.format(old=prefix) for table, query in _FORMAT_1.items()}
