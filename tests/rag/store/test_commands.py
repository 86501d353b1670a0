"""`tokenmill store`, on stores that a library has open as a server would."""

import json
import sqlite3

import pytest
from typer.testing import CliRunner

from support.encoders import MINILM
from support.server import run_tokenmill
from support.stores import NOTES, found_ids, hits
from tokenmill.cli.store import store_app
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import SettingsError, TokenmillError
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.reembedding import reembed
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.errors import StoreError, WrongEmbedderError
from tokenmill.rag.store.sqlite import FILE_NAME


def store(*arguments):
    result = CliRunner().invoke(store_app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_backup_taken_during_a_write_restores_under_a_running_server(library, place, tmp_path):
    library.put(NOTES)
    records, found, backup = place.records(), hits(library, "owls and cats"), tmp_path / "a backup?.db"
    with place.open() as other, other.writing() as unfinished:
        unfinished.delete(["cats"])
        assert "4 documents" in store("backup", backup, *place.flags)
    assert list(tmp_path.iterdir()) == [backup]
    with pytest.raises(StoreError, match="exists already"):
        store("backup", backup, *place.flags)

    library.put([Document("later", "Owls and cats.")])
    saved = backup.read_bytes()
    with pytest.raises(StoreError, match="--replace"):
        store("restore", backup, *place.flags)
    store("restore", backup, "--replace", *place.flags)
    assert place.records() == records
    assert hits(library, "owls and cats") == found
    assert (list(tmp_path.iterdir()), backup.read_bytes()) == ([backup], saved)


@pytest.mark.parametrize(
    "damage",
    [
        "cut short",
        "UPDATE documents SET text = x'ff'",
        "UPDATE documents SET metadata = '{'",
        "UPDATE vectors SET codes = x'01' WHERE chunk = 2",
        "DELETE FROM vectors",
        "DELETE FROM state",
    ],
)
def test_a_damaged_backup_changes_nothing(damage, new_place, open_library, tmp_path):
    place, backup = new_place("sqlite"), tmp_path / "backup.db"
    open_library(place).put(NOTES)
    records = place.records()
    store("backup", backup, *place.flags)
    if damage == "cut short":
        backup.write_bytes(backup.read_bytes()[:20_000])
    else:
        sqlite3.connect(backup, isolation_level=None).execute(damage).connection.close()
    with pytest.raises(StoreError, match="damaged"):
        store("restore", backup, "--replace", *place.flags)
    assert place.records() == records


def test_a_copy_to_postgres_and_back_is_the_same_store(new_place, open_library):
    first, shared, last = map(new_place, ("sqlite", "postgres", "sqlite"))
    library = open_library(first)
    library.put(NOTES)
    store("copy", first.data_dir, shared.url)
    store("copy", shared.url, last.data_dir)
    for each in (shared, last):
        assert each.records() == first.records()
        assert hits(open_library(each), "when do cats hunt") == hits(library, "when do cats hunt")
    facts = json.loads(run_tokenmill("store", "info", "--json", *shared.flags).stdout)
    assert facts.items() >= {"format": 2, "embedder": MINILM, "documents": 4, "chunks": 4}.items()


def test_reembed(library, place, open_library, other_embedder):
    library.put(NOTES)
    infos = library.list()
    assert f"--embedder {other_embedder}" in store("reembed", "--embedder", other_embedder, *place.flags)
    renewed = open_library(place, embedder=other_embedder)
    assert renewed.list() == infos
    assert found_ids(renewed, "drowsy felines", mode="vector")[0] == "cats"
    with pytest.raises(WrongEmbedderError):
        hits(library, "cats")


def test_reembed_keeps_what_is_written_meanwhile(library, place, load_encoder, other_embedder):
    library.put(NOTES)

    def write_meanwhile(done, _total):
        if done == 0:
            library.put([Document("late", "Bees dance.")])
            library.delete("owls")

    with place.open() as opened:
        reembed(opened, Embedder(load_encoder(ModelSettings(source=other_embedder))), None, write_meanwhile)
    widths = {record.info.id: len(record.chunks[0].vector) for record in place.records()}
    assert widths == dict.fromkeys(["cats", "invoices", "late", "长城"], 768)


def test_a_place_without_a_store_is_no_source(new_place, open_library, place):
    """It would pass for an empty store, and replace a full one."""
    target = new_place("sqlite")
    open_library(target).put(NOTES)
    if place.data_dir:
        (place.data_dir / FILE_NAME).touch()
    with pytest.raises(StoreError, match="it has 0 bytes" if place.data_dir else "no document store"):
        store("copy", place.flags[1], target.data_dir, "--replace")
    assert (len(target.records()), place.contents()) == (len(NOTES), {})


def test_a_variable_does_not_take_the_place_of_a_named_folder(new_place, monkeypatch):
    place, shared = new_place("sqlite"), new_place("postgres")
    place.records()
    monkeypatch.setenv("TOKENMILL_STORE", shared.url)
    with pytest.raises(SettingsError, match="TOKENMILL_STORE"):
        store("restore", place.data_dir / FILE_NAME, "--replace", *place.flags)
    monkeypatch.setenv("TOKENMILL_DATA_DIR", str(place.data_dir))  # as in the server's own environment
    assert "PostgreSQL" in store("restore", place.data_dir / FILE_NAME)


def test_a_wrong_place_is_named_and_not_created(tmp_path):
    for arguments, message in (
        (["info"], "--data-dir"),
        (["info", "--data-dir", tmp_path / "typo"], "typo"),
        (["restore", tmp_path / "absent.db", "--data-dir", tmp_path], "absent.db"),
        (["copy", "mysql://localhost/x", tmp_path], "postgresql://"),
    ):
        with pytest.raises(TokenmillError, match=message):
            store(*arguments)
    assert not list(tmp_path.iterdir())
