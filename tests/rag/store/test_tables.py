"""Both stores against plain Python and NumPy, on synthetic chunks."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.stores import Place
from tokenmill.rag.search import keywords
from tokenmill.rag.search.indexing import record_of
from tokenmill.rag.search.keywords import KeywordSearch
from tokenmill.rag.store import postgres as postgres_store
from tokenmill.rag.store import sqlite
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.postings import keys_of_chunk, keys_of_term
from tokenmill.rag.store.records import Chunk, EmbedderMark

WIDTH = 50  # no multiple of a vector register
WORDS = [f"w{number}" for number in range(40)]


def record(name, chance, num_chunks=3):
    weights = [1 / rank for rank in range(1, len(WORDS) + 1)]
    texts = [" ".join(chance.choices(WORDS, weights, k=chance.randint(3, 30))) for _ in range(num_chunks)]
    chunks = [Chunk(name, i, 0, len(text), text, text, chance.randbytes(WIDTH)) for i, text in enumerate(texts)]
    return record_of(Document(name, " ".join(texts)), chunks)


def put(store, *records):
    with store.writing() as tables:
        tables.set_embedder(EmbedderMark("synthetic", bytes(WIDTH)))
        tables.put(records)


def by_cosine(chunks, vector):
    rows = np.array([np.frombuffer(chunk.vector, np.int8) for chunk in chunks], float)
    return [chunks[i] for i in np.argsort(-rows @ np.frombuffer(vector, np.int8) / np.linalg.norm(rows, axis=1))]


def nearest(tables, vector, scope=None):
    return sorted(tables.chunks(tables.nearest(vector, scope, 5)))


@pytest.mark.parametrize("kept_removals", [1, 1000])
def test_a_reader_follows_the_changes_of_another_writer(place, monkeypatch, kept_removals):
    monkeypatch.setattr(sqlite, "_KEPT_REMOVALS", kept_removals)
    chance = random.Random(0)
    held = {str(number): record(str(number), chance) for number in range(20)}
    with place.open() as writer, place.open() as reader:
        put(writer, *held.values())
        for step in range(25):
            gone, replaced = chance.sample(sorted(held), 2)
            held |= {name: record(name, chance) for name in (replaced, f"new{step}")}
            put(writer, held[replaced], held[f"new{step}"])
            with writer.writing() as tables:
                tables.delete([gone])
            removed = held.pop(gone)
            chunks, vector = [chunk for each in held.values() for chunk in each.chunks], removed.chunks[0].vector
            with reader.reading(nearest=True) as tables:
                assert nearest(tables, vector) == sorted(by_cosine(chunks, vector)[:5])
                for names in (sorted(held)[:2], sorted(held)[::2]):
                    within = [chunk for chunk in chunks if chunk.document_id in names]
                    assert nearest(tables, vector, tables.scope(names, {})) == sorted(by_cosine(within, vector)[:5])
                listed = tables.chunks(KeywordSearch("w7", tables, []).candidates(None, 1000))
                assert sorted(listed) == sorted(chunk for chunk in chunks if "w7" in chunk.text.split())
                totals = tables.totals()
            assert (totals.documents, totals.chunks) == (len(held), len(chunks))
            assert totals.terms == sum(len(chunk.text.split()) for chunk in chunks)


def test_postings_are_right_across_blocks_and_none_outlives_its_chunk(place, monkeypatch):
    monkeypatch.setattr(postgres_store, "_BLOCK_BITS", 2)
    chance = random.Random(5)
    with place.open() as store:
        for number in range(8):
            put(store, record(str(number), chance, num_chunks=1 + number))
        with store.writing() as tables:
            tables.delete(["2", "5"])
            ids = [id_ for id_ in tables.scope(None, {}).tolist() if 3 <= id_ <= 30]
            own = {id_: keys_of_chunk(tables.chunks([id_])[0].terms) for id_ in ids}
            keys = [key for word in WORDS for key in keys_of_term(word)]
            listed = [sorted(each.tolist()) for each in tables.postings(keys, 3, 30)]
            assert listed == [[id_ for id_ in ids if key in own[id_]] for key in keys]
            tables.delete(list("01234567"))
    assert not place.url or place.execute("SELECT * FROM postings") == []


def test_a_search_in_progress_keeps_its_moment(place):
    chance = random.Random(1)
    old, others = record("a", chance), [record(str(number), chance) for number in range(20)]
    vector = old.chunks[0].vector
    with place.open() as store:
        put(store, old, *others)
        with store.reading(nearest=True) as before:
            before.totals()
            put(store, record("a", chance))
            with store.reading(nearest=True) as after:
                assert old.chunks[0] not in nearest(after, vector)
            assert old.chunks[0] in nearest(before, vector)


def test_a_failed_write_leaves_nothing(place):
    chance = random.Random(2)
    kept = record("a", chance)

    def interrupted(store):
        with store.writing() as tables:
            tables.put([record("a", chance), record("b", chance)])
            raise KeyboardInterrupt

    with place.open() as store:
        put(store, kept)
        with pytest.raises(KeyboardInterrupt):
            interrupted(store)
    assert place.records() == [kept]


def test_keyword_scores_are_bm25_plus_the_best_sentence(place):
    chance = random.Random(3)
    records = [record(f"d{number}", chance) for number in range(30)]
    chunks, query = [chunk for each in records for chunk in each.chunks], ["w0", "w9", "w30"]
    texts = [chunk.text.split() for chunk in chunks]
    mean_length = np.mean([len(text) for text in texts])
    having = {word: sum(word in text for text in texts) for word in query}
    idf = {word: math.log((len(texts) + 1) / (count + 0.5)) for word, count in having.items()}

    def expected(text):
        norm = 1.2 * (0.25 + 0.75 * len(text) / mean_length)
        return sum(idf[w] * (2.2 * text.count(w) / (text.count(w) + norm) + (w in text)) for w in query)

    with place.open() as store:
        put(store, *records[:20])
        with store.reading() as tables:
            scores = KeywordSearch(" ".join(query), tables, chunks[60:]).scores(chunks)
    np.testing.assert_allclose(scores * 3.2 * sum(idf.values()), [expected(text) for text in texts])


def test_a_small_budget_goes_to_rare_words_and_frequent_mentions(place, monkeypatch):
    monkeypatch.setattr(keywords, "POSTINGS_BUDGET", 5)
    texts = ["common"] * 40 + ["common rare", "common " * 9]
    records = [
        record_of(Document(f"d{i}", text), [Chunk(f"d{i}", 0, 0, len(text), text, text, bytes([1] * WIDTH))])
        for i, text in enumerate(texts)
    ]
    with place.open() as store:
        put(store, *records)
        with store.reading() as tables:
            search = KeywordSearch("common rare", tables, [])
            assert {chunk.document_id for chunk in tables.chunks(search.candidates(None, 2))} == {"d40", "d41"}
            assert len(search.candidates(tables.scope(["d1", "d3"], {}), 2)) == 2


def test_replicas_start_and_write_together(place):
    together = threading.Barrier(4)

    def replica(number):
        chance = random.Random(number)
        together.wait()
        with place.open() as store:
            for _ in range(3):
                put(store, record("shared", chance), record(f"own{number}", chance))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(replica, range(4)))
    assert [len(each.chunks) for each in place.records()] == [3] * 5
    with place.open() as store, store.reading() as tables:
        assert tables.totals().chunks == 15


def test_a_dropped_postgres_connection_is_made_again(postgres):
    url = postgres.new_database()
    with Place(url=url).open() as store:
        put(store, record("a", random.Random(4)))
        database = url.rpartition("/")[2]
        postgres.execute(f"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = '{database}'")
        with store.reading() as tables:
            assert tables.totals().documents == 1
