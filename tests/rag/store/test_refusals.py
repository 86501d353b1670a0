"""Stores that are newer, foreign, damaged or absent: each is named, and none is harmed."""

import sqlite3
from contextlib import closing

import pytest

from support.server import run_tokenmill
from support.stores import NOTES, Place, hits
from tokenmill.rag.store.errors import StoreError
from tokenmill.rag.store.sqlite import FILE_NAME
from tokenmill.server.retrieval import documents


def test_a_newer_format_is_refused_and_left_alone(place):
    place.records()
    place.execute("UPDATE format SET version = 3" if place.url else "PRAGMA user_version = 3")
    place.execute("DROP TABLE state")  # a later format need not have our tables
    before = place.contents()
    with pytest.raises(StoreError, match=r"format 3.*Upgrade"):
        place.records()
    assert place.contents() == before


def test_a_foreign_or_damaged_file_is_refused_and_left_alone(tmp_path):
    path, place = tmp_path / FILE_NAME, Place(data_dir=tmp_path)
    place.records()
    cut_short = path.read_bytes()[:10_000]
    with closing(sqlite3.connect(":memory:")) as foreign:
        foreign.execute("CREATE TABLE recipes (name)")
        for contents in (foreign.serialize(), b"Not a database. " * 100, cut_short):
            path.write_bytes(contents)
            with pytest.raises(StoreError, match="not a document store"):
                place.records()
            assert path.read_bytes() == contents


@pytest.mark.parametrize("change", ["DROP TABLE format", "DELETE FROM format"])
def test_a_postgres_schema_without_a_version_is_refused_and_left_alone(new_place, change):
    place = new_place("postgres")
    place.records()
    place.execute(change)
    before = place.contents()
    with pytest.raises(StoreError, match="damaged, or not a document store"):
        place.records()
    assert place.contents() == before


@pytest.mark.parametrize(
    ("damage", "read"),
    [
        ("DELETE FROM state", lambda library: library.totals()),
        ("UPDATE documents SET metadata = '{'", lambda library: library.list()),
        ("UPDATE documents SET sha256 = 'another'", lambda library: documents.get(library, "cats")),
        ("UPDATE documents SET text = (SELECT probe FROM state)", lambda library: library.get("cats")),
        ("UPDATE chunks SET text = (SELECT probe FROM state)", lambda library: hits(library, "cats")),
    ],
    ids=["state", "metadata", "digest", "text", "chunk"],
)
def test_damaged_rows_are_named_as_such(library, place, damage, read):
    library.put(NOTES[:1])
    place.execute(damage)
    with pytest.raises(StoreError, match=r"damaged.*restore"):
        read(library)


def test_a_long_write_elsewhere_is_named_as_the_cause(place, monkeypatch):
    monkeypatch.setattr(f"tokenmill.rag.store.{'postgres' if place.url else 'sqlite_file'}.WRITE_WAIT_S", 0.01)
    with (
        place.open() as first,
        place.open() as second,
        first.writing(),
        pytest.raises(StoreError, match="Another process has been writing"),
        second.writing(),
    ):
        pass


def test_postgres_errors_hide_the_password(postgres):
    for url in (postgres.url("absent").replace("@", ":hunter2@"), postgres.url().replace("@", ":hunter2%zz@")):
        with pytest.raises(StoreError, match=r"absent|must look like") as raised:
            Place(url=url).records()
        assert "hunter2" not in str(raised.value)


def test_serve_refuses_a_bad_store_before_it_looks_for_the_model(postgres, tmp_path):
    (file := tmp_path / "file").touch()
    for place, cause in ((Place(data_dir=file), "not a folder"), (Place(url=postgres.url("absent")), '"absent"')):
        result = run_tokenmill("serve", tmp_path / "no-such-model", "--port", 0, *place.flags)
        assert result.returncode == 1
        assert cause in result.stderr
