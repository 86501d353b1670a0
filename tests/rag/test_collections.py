"""Collections in both kinds of store."""

import random

import numpy as np
import pytest
from typer.testing import CliRunner

from support.stores import NOTES, Place, found_ids, hits
from tokenmill.cli.store import store_app
from tokenmill.errors import InvalidRequestError
from tokenmill.rag import places
from tokenmill.rag.search.indexing import record_of
from tokenmill.rag.search.query import MODES
from tokenmill.rag.store import postgres as postgres_store
from tokenmill.rag.store.documents import Document, DocumentNotFoundError, Source
from tokenmill.rag.store.records import Chunk, EmbedderMark
from tokenmill.types.caller import Caller

PAGED = Document(
    "manual",
    "Open the valve.\n\nThen start the pump.",
    places=(places.PlaceMark(0, places.Place(sheet="Valves")), places.PlaceMark(17, places.Place(sheet="Pumps"))),
    source=Source("/manuals/manual.xlsx"),
)


def test_each_collection_has_its_own_ids_and_counts(library):
    hr, sales = library.within("hr"), library.within("sales")
    for each, text in ((library, "Lunch is at noon."), (hr, "Salaries rise in May."), (sales, "Prices fall in June.")):
        (receipt,) = each.put([Document("notes.txt", text, {"kind": "note"})])
        assert receipt.status == "created"
    for options in (*({"mode": mode} for mode in MODES), {"where": {"kind": "note"}}, {"document_ids": ["notes.txt"]}):
        assert [hit.text for hit in hits(hr, "salaries lunch prices", **options)] == ["Salaries rise in May."]
    hr.delete("notes.txt")
    with pytest.raises(DocumentNotFoundError):
        hr.get("notes.txt")
    assert (hr.list(), hits(hr, "salaries"), hits(library.within("unknown"), "salaries")) == ([], [], [])
    assert found_ids(sales, "prices", where={"kind": "note"}) == ["notes.txt"]
    assert {name: totals.documents for name, totals in library.collections().items()} == {"default": 1, "sales": 1}
    hr.put([Document("again", "Bonuses come in March.")])
    assert found_ids(hr, "bonuses", mode="vector") == ["again"]


@pytest.mark.parametrize(("ours", "theirs"), [("default", "hr"), ("hr", "default"), ("hr", "sales")])
def test_another_collection_changes_no_score(library, ours, theirs):
    def scores():
        asked = {"text": "when do cats hunt owls", "passing": [Document("raw", "Owls hunt mice.")]}
        return [hits(library.within(ours), mode=mode, **asked) for mode in MODES]

    library.within(ours).put(NOTES)
    before = scores()
    library.within(theirs).put([Document("cats", "Cats hunt owls."), Document("more", "Cats hunt and hunt.")])
    assert scores() == before
    library.within(theirs).delete("cats")
    assert scores() == before


def test_an_upload_does_not_show_that_someone_else_has_sent_the_text(library):
    def embedded(view, document):
        return view.put([document])[0].embedded_chunks

    assert embedded(library.within("hr"), NOTES[0]) == embedded(library.within("sales"), NOTES[0]) == 1
    assert embedded(library.within("sales"), Document("copy", NOTES[0].text)) == 0
    hits(library.within("sales", Caller("ann", cache_salt=b"ann")), "owls", passing=[NOTES[1]])
    assert embedded(library.within("sales", Caller("bob", cache_salt=b"bob")), NOTES[1]) == 1


def test_collections_places_and_sources_survive_a_backup_and_new_vectors(library, place, tmp_path, other_embedder):
    def store(*arguments):
        assert CliRunner().invoke(store_app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0

    def kept(where):
        return [
            (r.info.id, r.info.source, r.places, len(r.chunks))
            for name in ("default", "hr")
            for r in where.records(name)
        ]

    library.put(NOTES[:1])
    library.within("hr").put([PAGED])
    assert hits(library.within("hr"), "start the pump")[0].sheet == "Pumps"
    store("backup", tmp_path / "backup.db", *place.flags)
    library.within("later").put(NOTES[:1])
    store("restore", tmp_path / "backup.db", "--replace", *place.flags)
    assert list(library.collections()) == ["default", "hr"]
    store("copy", place.url or place.data_dir, tmp_path / "copy")
    store("reembed", "--embedder", other_embedder, "--threads", 1, "--data-dir", tmp_path / "copy")
    expected = [("cats", None, (), 1), ("manual", PAGED.source, PAGED.places, 2)]
    assert kept(place) == kept(Place(data_dir=tmp_path / "copy")) == expected


def test_places_and_the_source_last_as_long_as_the_text(library):
    library.put([PAGED])
    library.put([Document("manual", PAGED.text, {"checked": True})])
    assert (library.places(["manual"]), library.list()[0].source) == ({"manual": PAGED.places}, PAGED.source)
    library.put([Document("manual", "Do not touch the pump.")])
    assert (library.places(["manual"]), library.list()[0].source) == ({"manual": ()}, None)


def test_each_large_postgres_collection_is_searched_in_its_own_index(new_place, monkeypatch):
    monkeypatch.setattr(postgres_store, "_LEAST_INDEXED_CHUNKS", 20)
    place, chance, stored = new_place("postgres"), random.Random(0), {}
    with place.open() as store:
        for name, size in (("default", 30), ("hr", 30), ("small", 10)):
            stored[name] = [Chunk("a", i, 0, 1, "a", "a", chance.randbytes(16)) for i in range(size)]
            with store.writing(name) as tables:
                tables.set_embedder(EmbedderMark("synthetic", bytes(16)))
                tables.put([record_of(Document("a", "a"), stored[name])])
        query = chance.randbytes(16)
        for name, chunks in stored.items():
            rows = np.array([np.frombuffer(chunk.vector, np.int8) for chunk in chunks], float)
            best = np.argsort(-rows @ np.frombuffer(query, np.int8) / np.linalg.norm(rows, axis=1))[:3]
            with store.reading(name, nearest=True) as tables:
                assert sorted(tables.chunks(tables.nearest(query, None, 3))) == sorted(chunks[i] for i in best)
                sql = "SELECT pg_stat_get_xact_numscans(oid) FROM pg_class WHERE relname = 'vectors_1_16'"
                assert name != "hr" or tables._run(sql) == [(1,)]
    indexes = place.execute("SELECT indexname FROM pg_indexes WHERE indexdef LIKE '%hnsw%' ORDER BY 1")
    assert indexes == [("vectors_0_16",), ("vectors_1_16",)]


@pytest.mark.parametrize("name", ["", "HR", "a b", "../x", "*", "a" * 65, "hr\n", "é", 7])
def test_a_bad_name_is_refused(new_place, open_library, name):
    with pytest.raises(InvalidRequestError, match="collection's name"):
        open_library(new_place("memory")).within(name)
