"""The library as its callers see it, on both stores and with the real models."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from support.encoders import MINILM, RERANKER, variant_of
from support.server import wait_for
from support.stores import NOTES, Place, filler, found_ids, hits
from tokenmill.config.settings import ModelSettings, RetrievalSettings
from tokenmill.errors import InvalidRequestError
from tokenmill.rag.library import Library
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.query import MODES, Query
from tokenmill.rag.store.documents import Document, DocumentNotFoundError
from tokenmill.rag.store.errors import WrongEmbedderError
from tokenmill.types.observation import SEARCH_STEPS


@pytest.fixture
def notes(library):
    library.put(NOTES)
    return library


@pytest.fixture
def in_memory(open_library):
    """For what does not depend on the store."""
    return open_library(Place())


@pytest.fixture(scope="module")
def count_tokens():
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text).ids)


def test_put_get_list_and_delete(library):
    odd = Document('Z/it\'s %s? "x"', " \0 a NUL,\r\n a 🙂 and '); DROP TABLE chunks;--\n", {"\0": {"a": [None]}})
    assert [receipt.status for receipt in library.put([*NOTES, odd])] == ["created"] * 5
    assert library.get(odd.id) == odd
    assert [info.id for info in library.list(limit=2)] == [odd.id, "cats"]
    assert [info.id for info in library.list("cats")] == ["invoices", "owls", "长城"]
    (hit,) = hits(library, "nul", mode="keyword")
    assert hit.text == odd.text[hit.start : hit.end] == odd.text.strip()

    library.delete("cats")
    for call in (library.get, library.delete):
        with pytest.raises(DocumentNotFoundError, match="'cats'"):
            call("cats")
    assert library.totals().documents == 4
    assert "cats" not in found_ids(library, "cats sleep")


def test_each_mode_finds_what_it_is_for(notes):
    assert found_ids(notes, "qx-4471", mode="keyword") == ["invoices"]
    assert found_ids(notes, "防御工程有多长？", mode="keyword") == ["长城"]
    assert found_ids(notes, "sleeping", mode="keyword") == ["cats"]
    assert found_ids(notes, "drowsy felines", mode="keyword") == []
    for mode in ("vector", "hybrid"):
        assert found_ids(notes, "drowsy felines", mode=mode)[0] == "cats"
    for mode in MODES:
        scores = [hit.score for hit in hits(notes, "cats and owls by day", mode=mode)]
        assert 1 >= scores[0] > scores[-1] >= 0
        assert scores == sorted(scores, reverse=True)


def test_operators_in_a_question_are_plain_text(notes):
    for text in ('"owls', "NOT owls", "owls*", "NEAR(owls, 2)", "keys:owls", "-owls & !x", "owls'); --", "^owls\0 %s"):
        assert found_ids(notes, text, mode="keyword") == ["owls"]
    assert found_ids(notes, '"*"', mode="keyword") == []
    assert len(hits(notes, '"*"')) == len(NOTES)


def test_replaced_text_is_never_found_again_by_any_replica(library, place, open_library):
    replica = open_library(place)
    library.put([Document("rule", "The limit is 5.")])
    assert [hit.text for hit in hits(replica, "limit")] == ["The limit is 5."]
    assert library.put([Document("rule", "The limit is 9.")])[0].status == "replaced"
    for mode in MODES:
        assert [hit.text for hit in hits(replica, "The limit is 5.", mode=mode)] == ["The limit is 9."]


def test_unchanged_content_is_not_embedded_twice(library, place, open_library, monkeypatch):
    paragraphs = [filler(8, topic) for topic in ("ledger", "journal", "log")]
    original = Document("a", "\n\n".join(paragraphs))
    assert library.put([original])[0].embedded_chunks == 3

    restarted, embedded = open_library(place), []
    hits(restarted, "This loads the model.")
    embed = Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda self, texts, *_: embedded.extend(texts) or embed(self, texts))
    assert restarted.put([original])[0].status == "unchanged"
    new = filler(8, "diary")
    receipts = restarted.put(
        [Document("a", f"{new}\n\n{original.text}"), Document("copy", f"{original.text}\n\n{new}")]
    )
    assert [receipt.embedded_chunks for receipt in receipts] == [1, 0]
    assert restarted.put([Document("copy", paragraphs[0], {"new": 1})])[0].status == "replaced"
    assert embedded == [new]


def test_filters(notes):
    def among(**options):
        return sorted(found_ids(notes, "anything", **options))

    assert among(where={"kind": "animal"}) == ["cats", "owls"]
    assert among(where={"kind": "animal", "legs": 2.0}) == among(where={"tags": "b"}) == ["owls"]
    assert among(where={"kind": ["office", "animal"]}, document_ids=["cats", "长城"]) == ["cats"]
    assert among(where={"legs": "4"}) == among(where={"paid": 1}) == among(where={"kind": []}) == []
    assert among(document_ids=[]) == []
    with pytest.raises(DocumentNotFoundError):
        among(document_ids=["dogs"])
    notes.put([Document("cats", NOTES[0].text, {"kind": "pet"})])
    assert among(where={"kind": "animal"}) == ["owls"]


def test_hits_are_counted_over_all_documents_and_filters_come_first(library):
    library.put([Document(f"n{i}", f"Note {i}: {'owls' if i % 2 else 'boxes'}.", {"odd": i % 2}) for i in range(90)])
    for mode in MODES:
        found = found_ids(library, "owls note", mode=mode, num_hits=3, where={"odd": 0})
        assert [int(id_[1:]) % 2 for id_ in found] == [0, 0, 0]
        assert len(hits(library, "note", mode=mode, num_hits=1000)) == 90


def test_passing_texts_rank_with_stored_ones_and_leave_no_trace(notes, place):
    before, secret = place.records(), Document("raw", "Owls nest behind the vault, whose code is 7319.")
    for mode in MODES:
        assert found_ids(notes, "owls vault code", mode=mode, passing=[secret])[:2] == ["raw", "owls"]
        assert found_ids(notes, "owls", mode=mode, passing=[secret], document_ids=[]) == ["raw"]
        assert "raw" not in found_ids(notes, "vault code 7319", mode=mode)
    assert place.records() == before


def test_a_threshold_means_the_same_in_every_mode(in_memory, load_encoder):
    in_memory.put(NOTES)
    model, query = load_encoder(ModelSettings(source=MINILM)), "cats sleep all day"
    exact = model.run(model.encoder("embed").embedding([query, NOTES[0].text]))
    cosine = float(np.dot(*exact))
    assert hits(in_memory, query, mode="vector")[0].score == pytest.approx(cosine, abs=0.005)
    for mode in MODES:
        assert found_ids(in_memory, query, mode=mode, min_similarity=cosine - 0.01) == ["cats"]
        assert found_ids(in_memory, query, mode=mode, min_similarity=cosine + 0.01) == []


def test_the_end_of_a_long_paragraph_is_found_and_hits_can_be_narrowed(in_memory, count_tokens):
    fact = "The lighthouse keeper owns a green parrot."
    document = Document("long", f"{filler(90)} {fact}")
    in_memory.put([document])
    everything = hits(in_memory, "Which bird lives at the lighthouse?", mode="vector", num_hits=100)
    assert everything[0].text.endswith(fact)
    assert 240 < max(count_tokens(hit.text) for hit in everything) <= 256

    (narrow,) = hits(in_memory, "lighthouse parrot", num_hits=1, hit_tokens=12)
    assert narrow.text == document.text[narrow.start : narrow.end] == fact
    assert hits(in_memory, "lighthouse parrot", num_hits=1, hit_tokens=256)[0].text == everything[0].text


def test_an_embedder_that_reads_less_than_a_chunk_still_sees_its_end(open_library, other_embedder):
    library = open_library(Place(), embedder=other_embedder)
    library.put([Document("a", f"{filler(6)} Snow fell."), Document("b", f"{filler(6)} Parrots talk.")])
    assert library.totals().chunks == 2
    assert found_ids(library, "birds that speak", mode="vector") == ["b", "a"]


def test_the_reranker_lifts_an_answer_over_an_echo_of_the_question(open_library, in_memory):
    library = open_library(Place(), reranker=RERANKER)
    asks = Document("asks", "How many people live in Berlin? People in Berlin often wonder how many.")
    library.put([asks, Document("tells", "Berlin has a population of 3,520,031 registered inhabitants.")])
    question = "How many people live in Berlin?"
    plain, reranked = (library.search(Query(text=question, rerank=each)) for each in (False, None))
    assert plain.hits[0].document_id == "asks"
    assert reranked.hits[0].document_id == "tells"
    assert tuple(plain.seconds) == SEARCH_STEPS
    assert plain.seconds["reranking"] == 0 < reranked.seconds["reranking"]
    with pytest.raises(InvalidRequestError, match="--reranker"):
        hits(in_memory, question, rerank=True)


def test_another_embedder_is_refused_but_another_name_is_not(library, place, open_library, other_embedder, tmp_path):
    early = open_library(place, embedder=other_embedder)
    library.put(NOTES)
    for call in (
        lambda: open_library(place, embedder=other_embedder),
        lambda: early.put([Document("x", "Text.")]),
        lambda: hits(early, "cats"),
    ):
        with pytest.raises(WrongEmbedderError, match=f"tokenmill store reembed .* --embedder {other_embedder}"):
            call()
    renamed = open_library(place, embedder=str(variant_of(MINILM, tmp_path, {})))
    assert found_ids(renamed, "felines")[0] == "cats"


def test_a_model_of_the_same_width_is_told_apart(new_place, open_library, tmp_path):
    place = new_place("sqlite")
    open_library(place).put(NOTES)
    with pytest.raises(WrongEmbedderError):
        open_library(
            place, embedder=str(variant_of(MINILM, tmp_path, {"1_Pooling/config.json": {"pooling_mode": "cls"}}))
        )


def test_only_embedding_loads_the_embedder(notes, place):
    library = Library.open(RetrievalSettings(store=place.url), place.data_dir, lambda _: pytest.fail("loaded"))
    assert found_ids(library, "owls", mode="keyword") == ["owls"]
    assert library.put(NOTES)[0].status == "unchanged"
    library.delete("owls")
    library.close()


def test_a_change_that_is_abandoned_at_any_point_leaves_the_store_as_it_was(in_memory):
    def abandon_after(num_checks):
        checks = itertools.count()

        def check_wanted():
            if next(checks) == num_checks:
                raise TimeoutError

        return check_wanted

    for num_checks in itertools.count():
        with suppress(TimeoutError):
            in_memory.put([Document("rule", f"The limit is {num_checks}.")], abandon_after(num_checks))
            break
        assert in_memory.list() == []
    assert num_checks >= 4  # it was cut, its terms were found, it was embedded, and it was about to be written
    with pytest.raises(TimeoutError):
        in_memory.delete("rule", abandon_after(0))
    assert len(in_memory.list()) == 1


def test_an_abandoned_put_takes_its_chunks_out_of_the_engine(in_memory, load_encoder):
    model = load_encoder(ModelSettings(source=RetrievalSettings.embedder))
    in_memory.put(NOTES[:1])  # which loads the embedder
    finished_tokens = model.snapshot().prompt_tokens_total

    def until_it_is_in_the_engine():
        if model.snapshot().running:
            raise TimeoutError

    text = "\n\n".join(filler(16, f"ledger {number}") for number in range(64))  # one request, of some seconds
    with pytest.raises(TimeoutError):
        in_memory.put([Document("long", text)], until_it_is_in_the_engine)
    wait_for(lambda: not model.snapshot().running, "the engine to drop it")
    assert model.snapshot().prompt_tokens_total == finished_tokens


@pytest.mark.parametrize("kind", ["memory", "sqlite", "postgres"])
def test_a_search_during_replacements_finds_exactly_one_version(kind, new_place, open_library):
    library = open_library(new_place(kind))
    library.put([Document("rule", "The limit is 0.")])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [library.put([Document("rule", f"The limit is {n}.")]) for n in range(1, 15)])
        while not writing.done():
            assert len(hits(library, "limit", mode="vector")) == 1
        writing.result()


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("make", "param"),
    [
        (lambda: Document("", "x"), "id"),
        (lambda: Document("a\nb", "x"), "id"),
        (lambda: Document("a" * 513, "x"), "id"),
        (lambda: Document("\ud800", "x"), "id"),
        (lambda: Document("a", " \n"), "text"),
        (lambda: Document("a", "\ud800"), "text"),
        (lambda: Document("a", "x" * 20_000_001), "text"),
        (lambda: Document("a", "x", {"n": math.nan}), "metadata"),
        (lambda: Document("a", "x", {"n": "x" * 70_000}), "metadata"),
        (lambda: Document("a", "x", nested(17)), "metadata"),
        (lambda: Query(text=" "), "query"),
        (lambda: Query(text="x", num_hits=0), "num_hits"),
        (lambda: Query(text="x", mode="fuzzy"), "mode"),
        (lambda: Query(text="x", document_ids="cats"), "document_ids"),
        (lambda: Query(text="x", where={"year": {"$gt": 3}}), "filter"),
        (lambda: Query(text="x", min_similarity=math.nan), "min_similarity"),
        (lambda: Query(text="x", hit_tokens=0), "chunk_size"),
    ],
)
def test_bad_input_names_its_field(make, param):
    with pytest.raises(InvalidRequestError) as raised:
        make()
    assert raised.value.param == param
