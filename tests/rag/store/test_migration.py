"""Stores and a backup that the release 416c5d9 wrote. Never write them again: every later release must open them."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from support.server import PATIENCE_S, environment
from support.stores import Place, found_ids, layout
from tokenmill.cli.store import store_app
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.store import postgres as postgres_store
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.errors import StoreFullError
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.sqlite import FILE_NAME
from tokenmill.rag.store.tables import Tables

FORMATS = Path(__file__).with_name("formats")
DOCUMENTS = [
    Document("/tmp/handbook/by-hand", "Biuro w Łodzi zamyka się o piątej. 长城很长。\0"),
    Document("/tmp/handbook/leave.md", "Staff get twenty-five days of paid leave a year.\n", {"filename": "leave.md"}),
    Document("hosts", "The gateway is 10.0.2.1, and it is written in C++.", {"team": "network", "year": 2030}),
    Document("other hosts", "The printer is 10.0.1.2, and its driver is written in C.", {"team": "network"}),
]
# The process kills itself just before its Nth statement, or before the commit if the migration has fewer.
KILLED_MIGRATION = """
import itertools, os, signal, sys
from pathlib import Path
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.tables import Tables

url, folder, last = sys.argv[1:]
run, migrate, statements = Tables._run, Tables.migrate, itertools.count()

def run_or_die(*arguments):
    return os.kill(os.getpid(), signal.SIGKILL) if next(statements) == int(last) else run(*arguments)

def migrate_and_die(tables):
    Tables._run = run_or_die
    if not url:
        tables._execute("PRAGMA cache_size = 1")  # The changes then reach the disk before their commit.
    migrate(tables)
    os.kill(os.getpid(), signal.SIGKILL)

Tables.migrate = migrate_and_die
open_store(url or None, Path(folder))
"""


@pytest.fixture
def released(place):
    if place.url:
        place.execute((FORMATS / "416c5d9.sql").read_text(encoding="utf-8"))
    else:
        shutil.copy(FORMATS / "416c5d9.db", place.data_dir / FILE_NAME)
    return place


def store(*arguments):
    return CliRunner().invoke(store_app, list(map(str, arguments)), catch_exceptions=False).stdout


def format_of(place):
    return json.loads(store("info", "--json", *place.flags))["format"]


def require_whole(library):
    assert [library.get(info.id) for info in library.list()] == DOCUMENTS
    assert found_ids(library, "10.0.2.1", mode="keyword")[0] == "hosts"
    assert found_ids(library, "10.0.1.2", mode="keyword")[0] == "other hosts"
    assert found_ids(library, "lodzi", mode="keyword") == ["/tmp/handbook/by-hand"]
    assert found_ids(library, "holidays", mode="vector")[0] == "/tmp/handbook/leave.md"
    assert found_ids(library, "anything", where={"year": 2030}) == ["hosts"]
    assert [info.id for info in library.ingested_from("/tmp/handbook")] == ["/tmp/handbook/leave.md"]
    assert list(library.collections()) == ["default"]


def test_a_released_store_opens_whole_with_its_own_vectors(released, open_library, monkeypatch):
    vectors = released.contents()["vectors"]
    with monkeypatch.context() as patch:
        patch.delattr(Embedder, "embed")
        library = open_library(released)
    assert (format_of(released), released.contents()["vectors"]) == (2, vectors)
    require_whole(library)
    for info in library.list():
        library.delete(info.id)
    assert not any(released.contents()[table] for table in ("list_lengths", "labels", "chunks"))
    assert library.totals().terms == 0


def test_a_migrated_store_is_laid_out_and_filled_like_a_new_one(released, new_place, open_library):
    open_library(released)
    expected = layout(released), released.contents()["list_lengths"]
    fresh = new_place("postgres" if released.url else "sqlite")
    open_library(fresh).put(DOCUMENTS)
    assert (layout(fresh), fresh.contents()["list_lengths"]) == expected


def test_a_released_backup_is_restored_and_left_as_it_is(place, open_library, tmp_path):
    backup = Path(shutil.copy(FORMATS / "416c5d9-backup.db", tmp_path))
    assert "4 documents" in store("restore", backup, *place.flags)
    assert backup.read_bytes() == (FORMATS / "416c5d9-backup.db").read_bytes()
    require_whole(open_library(place))


def test_a_backup_does_not_migrate_a_store_that_the_old_release_may_be_serving(released, open_library, tmp_path):
    before = released.contents()
    store("backup", tmp_path / "backup.db", *released.flags)
    assert (format_of(released), released.contents()) == (1, before)
    store("restore", tmp_path / "backup.db", "--data-dir", tmp_path / "restored")
    require_whole(open_library(Place(data_dir=tmp_path / "restored")))


@pytest.mark.parametrize("statements", [[10**6], pytest.param(range(28), marks=pytest.mark.slow)])
def test_a_kill_during_the_migration_changes_nothing(released, open_library, statements):
    before = released.contents()
    for last in statements:
        command = [sys.executable, "-c", KILLED_MIGRATION, released.url or "", str(released.data_dir), str(last)]
        assert subprocess.run(command, env=environment(), timeout=PATIENCE_S).returncode == -signal.SIGKILL
        assert released.contents() == before
    require_whole(open_library(released))


def test_replicas_that_start_together_migrate_once(released, open_library):
    together = threading.Barrier(3)

    def start(_):
        together.wait()
        open_store(released.url, released.data_dir).close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start, range(3)))
    require_whole(open_library(released))


def test_without_room_to_migrate_a_store_is_searched_and_its_first_write_migrates(released, open_library, monkeypatch):
    def fill_the_disk(*_):
        raise StoreFullError("the test")

    with monkeypatch.context() as patch:
        patch.setattr(Tables, "_list_chunks", fill_the_disk)
        library = open_library(released)
    assert format_of(released) == 1
    assert found_ids(library, "the printer", where={"team": "network"})[0] == "other hosts"
    assert found_ids(library, "staff", mode="keyword") == ["/tmp/handbook/leave.md"]
    assert library.within("hr").list() == []
    library.within("hr").put([Document("pay", "Salaries rise in May.")])
    library.within("hr").delete("pay")
    assert format_of(released) == 2
    require_whole(library)


@pytest.mark.parametrize("place", ["postgres"], indirect=True)
def test_a_large_postgres_store_gets_an_index_of_its_own_collection(released, monkeypatch):
    monkeypatch.setattr(postgres_store, "_LEAST_INDEXED_CHUNKS", 4)
    with closing(open_store(released.url, None)):
        indexes = released.execute("SELECT indexname FROM pg_indexes WHERE indexdef LIKE '%hnsw%'")
    assert indexes == [("vectors_0_384",)]
