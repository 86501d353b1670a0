"""An SQLite store whose files are deleted, replaced or emptied, or whose disk is full when it is opened."""

import json
import os
import resource
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from support.server import TOKENMILL, run_tokenmill, running_server, wait_for
from support.stores import NOTES, Place
from tokenmill.rag.store import sqlite_file
from tokenmill.rag.store.errors import StoreDamagedError, StoreError, StoreGoneError
from tokenmill.rag.store.sqlite import FILE_NAME, SqliteStore

BACKUP = Path(__file__).with_name("formats") / "version-1.db"  # it holds NOTES, and one more
NUM_STORED = len(NOTES) + 1

needs_prlimit = pytest.mark.skipif(not shutil.which("prlimit"), reason="needs Linux's prlimit")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return Path(shutil.copy(BACKUP, tmp_path / "data" / FILE_NAME))


def count(store):
    with store.reading() as tables:
        return tables.totals().documents


def delete(store, document_id):
    with store.writing() as tables:
        tables.delete([document_id])


def count_in(path):
    with closing(SqliteStore(path, create=False)) as store:
        return count(store)


def replace_folder(path):
    shutil.rmtree(path.parent)
    SqliteStore(path).close()


@pytest.mark.parametrize(
    ("harm", "change"),
    [
        (lambda path: shutil.rmtree(path.parent), "documents.db was deleted or moved"),
        (replace_folder, "documents.db was replaced"),
        (lambda path: os.truncate(path, 0), "documents.db was emptied"),
        (lambda path: Path(f"{path}-wal").unlink(), "documents.db-wal was deleted"),
        (lambda path: Path(f"{path}-shm").unlink(), "documents.db-shm was deleted"),
    ],
    ids=["deleted", "replaced", "emptied", "log", "index"],
)
def test_files_that_are_gone_are_neither_written_nor_read(path, harm, change):
    with closing(SqliteStore(path)) as store:
        with pytest.raises(StoreGoneError, match=change), store.writing():
            harm(path)  # in the middle of a write
        with pytest.raises(StoreGoneError, match=change):
            delete(store, "cats")
        with pytest.raises(StoreGoneError, match=change):
            count(store)


def test_a_folder_that_is_put_back_is_used_again(path):
    with closing(SqliteStore(path)) as store:
        away = path.parent.rename(path.parent.with_name("away"))
        with pytest.raises(StoreGoneError):
            delete(store, "cats")
        away.rename(path.parent)
        delete(store, "owls")
    assert count_in(path) == NUM_STORED - 1


def test_the_log_stays_with_a_file_that_was_swapped_for_a_backup(path):
    with closing(SqliteStore(path)) as store:
        delete(store, "cats")
        old = path.rename(path.with_name("old.db"))
        shutil.copy(BACKUP, path)
    assert (count_in(path), count_in(old)) == (NUM_STORED, NUM_STORED - 1)


@pytest.mark.parametrize("size", [0, 1])
def test_an_emptied_file_is_refused_and_its_log_is_kept(path, size):
    os.truncate(path, size)
    (wal := Path(f"{path}-wal")).write_bytes(b"The latest changes.")
    with pytest.raises(StoreDamagedError, match=f"it has {size} bytes.*delete it.*restore"):
        SqliteStore(path)
    assert (path.stat().st_size, wal.read_bytes()) == (size, b"The latest changes.")

    path.unlink()
    with pytest.raises(StoreError, match=r"documents\.db is missing.*delete documents\.db-wal"):
        SqliteStore(path)
    wal.unlink()
    assert Place(data_dir=path.parent).records() == []


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_new_store_is_never_seen_half_made(tmp_path, monkeypatch, has_hard_links):
    def refuse(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    with ThreadPoolExecutor(4 if has_hard_links else 1) as replicas:
        assert list(replicas.map(lambda _: Place(data_dir=tmp_path).records(), range(4))) == [[]] * 4
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o777 == 0o600
    assert not list(tmp_path.glob("*partial*"))


def test_a_store_is_read_where_not_even_an_empty_file_can_be_made(path):
    SqliteStore(path).close()
    with sqlite_file.reading_without_room(path) as connection:
        assert connection.execute("SELECT documents FROM state").fetchall() == [(NUM_STORED,)]
        assert list(path.parent.iterdir()) == [path]
    with pytest.raises(StoreError, match="Another process changed"), sqlite_file.reading_without_room(path):
        os.utime(path, (0, 0))


def test_reading_without_room_outwaits_another_process_s_attempt_to_open(path, monkeypatch):
    connect, attempts = sqlite_file.connect, []

    def fail_at_first(*arguments):
        attempts.append(arguments)
        if len(attempts) < 3:
            error = sqlite3.OperationalError("attempt to write a readonly database")
            error.sqlite_errorcode = sqlite3.SQLITE_READONLY_RECOVERY
            raise error
        return connect(*arguments)

    with closing(SqliteStore(path)):
        monkeypatch.setattr(sqlite_file, "connect", fail_at_first)
        with sqlite_file.reading_without_room(path) as connection:
            assert connection.execute("SELECT documents FROM state").fetchall() == [(NUM_STORED,)]


def test_a_server_refuses_uploads_once_its_data_dir_is_deleted(tiny_model, path):
    with running_server(tiny_model, "--threads", 1, "--data-dir", path.parent) as server:
        assert server.get("/stats").json()["history"]["persistent"]
        shutil.rmtree(path.parent)
        for document in (NOTES[0].text, "Soup."):
            reply = server.post("/v1/documents", {"id": "cats", "text": document, "metadata": NOTES[0].metadata})
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "store_unavailable")
        assert server.post("/v1/completions", {"prompt": "Hi", "max_tokens": 1}).status_code == 200
        assert server.get("/v1/models").status_code == 200
        history = server.get("/stats").json()["history"]
        assert (history["persistent"], "history.sqlite3 was deleted" in history["problem"]) == (False, True)
        wait_for(lambda: "documents.db was deleted" in server.log(), "the error in the log")
    assert not path.parent.exists()


@needs_prlimit
@pytest.mark.parametrize("is_new", [False, True])
def test_on_a_full_disk_a_server_starts_and_refuses_only_writes_until_there_is_room(tiny_model, path, is_new):
    """A limit on the size of files stands in for the disk. It is below what a new store or a log's index needs."""
    limit = 16 * 2**10
    (log_file := path.with_name("log")).write_text("{}\n" * (limit // 3))
    if is_new:
        path.unlink()
    else:  # the last server was killed, so its latest change is only in the log
        with closing(SqliteStore(path)) as store:
            delete(store, "owls")
            killed = shutil.copytree(path.parent, path.parent.with_name("killed"))
        path = killed / FILE_NAME
    stored = 0 if is_new else NUM_STORED - 1

    command = ("prlimit", f"--fsize={limit}:", *TOKENMILL, "serve")
    flags = ("--data-dir", path.parent, "--log-file", log_file, "--log-format", "json", "--threads", 1)
    with running_server(tiny_model, *flags, command=command, env={"PYTHONDONTWRITEBYTECODE": "1"}) as server:
        assert len({hit["document_id"] for hit in search(server)}) == stored
        assert server.post("/generate", {"content": "Cats?", "num_hits": 1, "max_tokens": 1}).status_code == 200
        for reply in (server.post("/v1/documents", {"text": "Soup."}), server.request("DELETE", "/v1/documents/cats")):
            assert (reply.status_code, reply.json()["error"]["code"]) == (507, "store_full")
        assert "the disk is full" in server.get("/stats").json()["history"]["problem"]
        wait_for(lambda: "Cannot write the log" in server.log(), "the warning")

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, resource.getrlimit(resource.RLIMIT_FSIZE))
        assert server.post("/v1/documents", {"text": "Soup."}).json()["durable"]
        assert len({hit["document_id"] for hit in search(server)}) == stored + 1
        server.process.terminate()
        assert server.process.wait() == 0
        assert (server.log().count("Cannot write the log"), "Traceback" in server.log()) == (1, False)
    messages = [event["message"] for event in map(json.loads, log_file.read_text().splitlines()) if event]
    assert messages[0].startswith("Dropped ")
    assert count_in(path) == stored + 1


def search(server):
    return server.post("/v1/search", {"query": "cats", "num_hits": 99}).raise_for_status().json()["hits"]


def test_serve_refuses_an_emptied_file_before_it_looks_for_the_model(path):
    os.truncate(path, 0)
    result = run_tokenmill("serve", path.with_name("no-such-model"), "--port", 0, "--data-dir", path.parent)
    assert (result.returncode, f"{path} is damaged" in result.stderr) == (1, True)
