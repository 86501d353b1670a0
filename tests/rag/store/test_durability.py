"""A real server that is killed, or runs out of disk, while it ingests."""

import itertools
import random
import resource
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from support.server import running_server, wait_for
from support.stores import filler
from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.store.sqlite import FILE_NAME

# The same few paragraphs over and over need no embedding, so the server spends its time writing.
PARAGRAPHS = [filler(8, topic) for topic in ("ledger", "journal", "log")]
CHUNKS = 60


def text_of(version):
    return "\n\n".join(random.Random(version).choices(PARAGRAPHS, k=CHUNKS))


def post(server, document_id, version):
    return server.post("/v1/documents", {"id": document_id, "text": text_of(version), "metadata": {"v": version}})


def stored_versions(place):
    """Checks that each document is whole, and that both indexes hold exactly their chunks."""
    records = place.records()
    for info, text, chunks, _ in records:
        assert text == text_of(info.metadata["v"]) == "\n\n".join(chunk.text for chunk in chunks)
    with place.open() as store, store.reading(nearest=True) as tables:
        ids = tables.scope(None, {}).tolist()
        assert len(ids) == tables.totals().chunks == CHUNKS * len(records)
        assert sorted(KeywordSearch("delivery", tables, []).candidates(None, 10**6)) == ids
        scope = tables.scope(None, {}) if place.url else None  # pgvector's index is approximate
        assert sorted(tables.nearest(records[0].chunks[0].vector, scope, 10**6)) == ids
    return {record.info.id: record.info.metadata["v"] for record in records}


@pytest.mark.parametrize(
    ("kind", "kills"),
    [("sqlite", 2), *(pytest.param(kind, 12, marks=pytest.mark.slow) for kind in ("sqlite", "postgres"))],
)
def test_sigkill_during_ingest_loses_nothing_acknowledged(tiny_model, new_place, kind, kills):
    place, versions, acknowledged, chance = new_place(kind), itertools.count(), {}, random.Random(0)

    def ingest(server, writer, done):
        with suppress(httpx.TransportError):
            for version in versions:
                document_id = f"{writer}-{version % 5}"
                post(server, document_id, version).raise_for_status()
                acknowledged[document_id] = version
                done.append(version)

    for _ in range(kills):
        with running_server(tiny_model, "--threads", 1, *place.flags) as server, ThreadPoolExecutor(3) as pool:
            done = []
            writers = [pool.submit(ingest, server, writer, done) for writer in range(3)]
            try:
                wait_for(lambda: len(done) >= 4 or any(each.done() for each in writers))  # noqa: B023
                time.sleep(chance.uniform(0, 0.2))  # any moment must do
            finally:
                server.process.kill()
            for writer in writers:
                writer.result()
        stored = stored_versions(place)
        assert all(stored[document_id] >= version for document_id, version in acknowledged.items())
    if place.data_dir:
        with closing(sqlite3.connect(place.data_dir / FILE_NAME)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_is_a_clear_error_and_passes(tiny_model, new_place):
    place = new_place("sqlite")
    with running_server(tiny_model, "--threads", 1, *place.flags) as server:
        post(server, "kept", 0).raise_for_status()
        room = (place.data_dir / f"{FILE_NAME}-wal").stat().st_size + 20_000
        before = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        for document_id in ("kept", "new"):
            refusal = post(server, document_id, 1)
            assert refusal.status_code == 507
            assert "disk is full" in refusal.json()["error"]["message"]
        assert stored_versions(place) == {"kept": 0}
        assert server.post("/v1/search", {"query": "ledger"}).json()["hits"]

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, before)
        post(server, "new", 1).raise_for_status()
    assert stored_versions(place) == {"kept": 0, "new": 1}
