"""A folder stays in step with the store, through the Python API."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tokenmill import DocumentStore, SettingsError


@pytest.fixture(scope="module")
def opened():
    with DocumentStore(None, threads=1) as store:
        yield store


@pytest.fixture
def store(opened):
    yield opened
    for document_id in opened.ids():
        opened.delete(document_id)


def write(folder, *names, text="The same words need one vector."):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def records(*listed):
    return "\n".join(json.dumps({"text": "The same words need one vector.", **each}) for each in listed)


def removed(store, *paths, **options):
    return [each.id for each in store.ingest(*paths, sync=True, **options) if each.status == "removed"]


def test_a_replaced_file_is_stale_until_a_sync_removes_it(store, tmp_path, caplog):
    write(tmp_path, "leave-2029.md", text="Staff get 25 days of leave.")
    store.ingest(tmp_path)
    (tmp_path / "leave-2029.md").unlink()
    write(tmp_path, "leave-2030.md", text="Staff get 30 days of leave.")
    assert [each.status for each in store.ingest(tmp_path)] == ["created"]
    assert "1 stored document is stale" in caplog.text
    assert removed(store, tmp_path) == [str(tmp_path / "leave-2029.md")]
    assert [hit.text for hit in store.search("days of leave")] == ["Staff get 30 days of leave."]


def test_nothing_else_is_removed(store, tmp_path):
    folder, legacy = tmp_path / "docs", os.fsdecode(b"caf\xe9.txt")
    neighbours = ["docs-old/a.txt", "docs.txt", "docs0/a.txt"]
    write(tmp_path, *neighbours, "target.txt")
    write(folder, "kept.txt", "emptied.txt", ".hidden.txt", "NOTES.unknown", legacy, "sub/gone.txt")
    (folder / "link.txt").symlink_to(tmp_path / "target.txt")
    store.ingest(folder, folder / ".hidden.txt", folder / "NOTES.unknown", *(tmp_path / name for name in neighbours))
    store.add(str(folder / "by hand.txt"), "This never was a file.")
    other = store.collection("other")
    other.ingest(folder / "sub")
    before = store.ids()
    for name in (*neighbours, "target.txt", "docs/sub/gone.txt"):
        (tmp_path / name).unlink()
    (folder / "emptied.txt").write_text("")
    assert removed(store, folder) == other.ids() == [str(folder / "sub/gone.txt")]
    assert sorted([*store.ids(), *other.ids()]) == before


def test_records_follow_their_files(store, tmp_path):
    write(tmp_path, "a.jsonl", text=records({"id": "kept"}, {"id": "dropped"}, {"id": "moved"}))
    write(tmp_path, "b.jsonl", text=records({"id": "deleted with its file"}))
    write(tmp_path, "c.jsonl", text=records({"id": "in a damaged file"}))
    store.ingest(tmp_path)
    write(tmp_path, "a.jsonl", text=records({"id": "kept"}))
    write(tmp_path, "c.jsonl", text="{")
    write(tmp_path, "d.jsonl", text=records({"id": "moved"}))
    (tmp_path / "b.jsonl").unlink()
    assert removed(store, tmp_path) == ["deleted with its file", "dropped"]
    assert store.ids() == ["in a damaged file", "kept", "moved"]


@pytest.mark.parametrize(
    ("mount", "num_files", "strays"),
    [(".", 1, []), (".", 1, [".keep", "a.png"]), (".", 10, ["not-mounted.txt"]), ("sub", 10, [])],
)
def test_a_folder_that_looks_unmounted_is_not_emptied_unless_forced(store, tmp_path, mount, num_files, strays):
    write(tmp_path, "top.txt", *(f"{mount}/{number}/a.txt" for number in range(num_files)))
    store.ingest(tmp_path)
    before = set(store.ids())
    shutil.rmtree(tmp_path / mount)
    (tmp_path / mount).mkdir()
    write(tmp_path / mount, *strays)
    with pytest.raises(SettingsError, match=r"may be unmounted\. Nothing was removed"):
        store.ingest(tmp_path, sync=True)
    assert before <= set(store.ids())
    assert set(removed(store, tmp_path, force=True)) == {each for each in before if not Path(each).exists()}


def test_a_deleted_or_renamed_subfolder_is_no_accident(store, tmp_path):
    write(tmp_path, *(f"{name}/{number}.txt" for name in ("deleted", "renamed") for number in range(10)))
    store.ingest(tmp_path)
    shutil.rmtree(tmp_path / "deleted")
    (tmp_path / "renamed").rename(tmp_path / "new")
    assert len(removed(store, tmp_path)) == 20


def test_a_missing_folder_or_a_file_cannot_be_synced(store, tmp_path):
    write(tmp_path, "a.txt")
    for path, cause in ((tmp_path / "typo", "no file or folder"), (tmp_path / "a.txt", "Only a folder")):
        with pytest.raises(SettingsError, match=cause):
            store.ingest(path, sync=True)


def test_ingesting_again_keeps_what_was_set_since_and_follows_the_file(store, tmp_path):
    write(tmp_path, "a.jsonl", text=records({"id": "x", "overridden": 1, "changed": 1, "dropped": 1}))
    store.ingest(tmp_path, metadata={"year": 2029, "team": "hr"})
    document = store.get("x")
    store.add("x", document.text, {**document.metadata, "overridden": "by hand", "owner": "Ann"})
    assert [each.status for each in store.ingest(tmp_path)] == ["unchanged"]
    write(tmp_path, "a.jsonl", text=records({"id": "x", "text": "Other words.", "overridden": 1, "changed": True}))
    store.ingest(tmp_path, metadata={"year": 2030})
    expected = {"overridden": "by hand", "changed": True, "year": 2030, "team": "hr", "owner": "Ann"}
    assert json.dumps(store.get("x").metadata) == json.dumps(expected)


def test_an_encoding_is_named(store, tmp_path):
    (tmp_path / "a.txt").write_bytes("Да".encode("koi8-r"))
    store.ingest(tmp_path, encoding="koi8-r")
    assert store.get(str(tmp_path / "a.txt")).text == "Да"
    with pytest.raises(SettingsError, match="not an encoding"):
        store.ingest(tmp_path, encoding="klingon")


def test_a_collection_keeps_its_store_open():
    hr = DocumentStore(None, threads=1).collection("hr")
    assert (hr.ids(), hr.collections()) == ([], {})
    hr.close()
