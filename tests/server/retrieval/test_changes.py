"""Who waits for whom among uploads and deletions. The library is played by hand, so only the order of events counts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.gateway import scripted_cluster
from support.scripted import scripted_server
from support.server import read_until, wait_for
from tokenmill.rag.library import Library
from tokenmill.rag.readers import Contents
from tokenmill.rag.search.indexing import record_of
from tokenmill.rag.store.documents import Receipt
from tokenmill.server.retrieval import changes
from tokenmill.server.retrieval.changes import SIZE_BOUNDS, TURNS

DOCUMENTS = "/v1/documents"
SHORT, MEDIUM, LONG = "a", "a" * (SIZE_BOUNDS[0] + 1), "a" * (SIZE_BOUNDS[1] + 1)


class Puts:
    """A document whose id begins with "slow" is worked on until `finish` is set, or until it is abandoned."""

    def __init__(self):
        self.started, self.abandoned, self.finish = [], [], threading.Event()

    def __call__(self, documents, check_wanted):
        (document,) = documents
        self.started.append(document.id)
        try:
            while document.id.startswith("slow") and not self.finish.wait(0.01):
                check_wanted()
        except Exception:
            self.abandoned.append(document.id)
            raise
        return [Receipt(info=record_of(document, []).info, status="created", embedded_chunks=0)]


@pytest.fixture
def puts(monkeypatch):
    monkeypatch.setattr(Library, "put", puts := Puts())
    yield puts
    puts.finish.set()


@pytest.fixture
def server():
    with scripted_server() as server:
        yield server


def take_all_turns(server, puts, stack, text):
    before = len(puts.started)
    bodies = [{"id": f"slow{before + number}", "text": text} for number in range(TURNS)]
    clients = [stack.enter_context(server.send(DOCUMENTS, body)) for body in bodies]
    wait_for(lambda: len(puts.started) == before + TURNS, "the uploads to start")
    return clients


def test_smaller_changes_pass_long_uploads_and_equals_wait_their_turn(server, puts):
    with ExitStack() as stack:
        take_all_turns(server, puts, stack, LONG)
        equal = stack.enter_context(server.send(DOCUMENTS, {"id": "equal", "text": LONG}))
        assert server.post(DOCUMENTS, {"id": "medium", "text": MEDIUM}).status_code == 200
        take_all_turns(server, puts, stack, MEDIUM)
        assert server.post(DOCUMENTS, {"id": "short", "text": SHORT}).status_code == 200
        take_all_turns(server, puts, stack, SHORT)
        assert server.request("DELETE", f"{DOCUMENTS}/absent").status_code == 404
        assert "equal" not in puts.started
        puts.finish.set()
        read_until(equal, b'"created"')


def test_a_file_is_stored_by_the_length_of_its_text_and_not_by_its_size(server, puts, monkeypatch):
    texts = {"slow.docx": LONG, "pictures.pdf": SHORT}
    monkeypatch.setattr("tokenmill.server.retrieval.uploads.read_file", lambda name, *_, **__: Contents(texts[name]))

    def upload(name, data):
        return server.request("POST", DOCUMENTS, files={"file": (name, data)}).status_code

    with ThreadPoolExecutor(TURNS) as pool:
        try:
            packed = [pool.submit(upload, "slow.docx", b"small") for _ in range(TURNS)]
            wait_for(lambda: len(puts.started) == TURNS, "the uploads to start")
            assert upload("pictures.pdf", LONG.encode()) == 200
            assert server.post(DOCUMENTS, {"text": SHORT}).status_code == 200
        finally:
            puts.finish.set()
    assert [each.result() for each in packed] == [200] * TURNS


def test_a_full_queue_of_long_uploads_refuses_only_more_of_them(server, puts, monkeypatch):
    monkeypatch.setattr(changes, "MAX_PENDING", TURNS)
    with ExitStack() as stack:
        take_all_turns(server, puts, stack, LONG)
        assert server.post(DOCUMENTS, {"text": LONG}).status_code == 429
        assert server.post(DOCUMENTS, {"text": SHORT}).status_code == 200
    wait_for(lambda: server.post(DOCUMENTS, {"text": LONG}).status_code == 200, "the places to come back")


@pytest.mark.parametrize("replicated", [False, True])
def test_a_client_that_leaves_stops_its_upload_whether_it_runs_or_waits(puts, replicated, tmp_path, caplog):
    with scripted_cluster(1, data_dir=tmp_path) if replicated else scripted_server() as server, ExitStack() as stack:
        running = take_all_turns(server, puts, stack, MEDIUM)
        waiting = [stack.enter_context(server.send(DOCUMENTS, {"id": "slow-too", "text": MEDIUM})) for _ in range(9)]
        for client in (*waiting, running[0]):
            client.close()
        assert server.post(DOCUMENTS, {"id": "next", "text": MEDIUM}).status_code == 200
        wait_for(lambda: "slow0" in puts.abandoned, "the work to stop")
        puts.finish.set()
        for client in running[1:]:
            read_until(client, b'"created"')
    assert "Traceback" not in caplog.text


def test_a_shutdown_that_runs_out_of_time_stops_uploads_and_says_so(puts):
    with ExitStack() as stack:
        with scripted_server() as server:
            clients = take_all_turns(server, puts, stack, SHORT)
        for client in clients:
            read_until(client, b"shutting_down")
        wait_for(lambda: len(puts.abandoned) == TURNS, "the work to stop")
