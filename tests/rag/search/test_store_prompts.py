"""A new store uses the embedder's prompts for queries and documents, and an older one goes on without them."""

import sqlite3
from contextlib import closing

import pytest

from support.encoders import MINILM, variant_of
from tokenmill.config.settings import ModelSettings, RetrievalSettings
from tokenmill.rag.library import Library
from tokenmill.rag.search.encoders import Embedder
from tokenmill.rag.search.query import Query
from tokenmill.rag.search.reembedding import reembed
from tokenmill.rag.store.documents import Document
from tokenmill.rag.store.errors import WrongEmbedderError
from tokenmill.rag.store.opening import open_store
from tokenmill.rag.store.records import Prompts
from tokenmill.rag.store.sqlite import FILE_NAME

PROMPTS = Prompts(query="Find this: ", document="A note about travel: ")
TEXT, QUESTION = "The ferry leaves at noon.", "When does the boat go?"


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    files = {"config_sentence_transformers.json": {"prompts": PROMPTS._asdict()}}
    return str(variant_of(MINILM, tmp_path_factory.mktemp("prompted"), files))


@pytest.fixture
def opened(load_encoder):
    return lambda folder, embedder: closing(Library.open(RetrievalSettings(embedder=embedder), folder, load_encoder))


def score(library, question=QUESTION):
    return library.search(Query(text=question, mode="vector")).hits[0].score


def test_a_new_store_puts_each_prompt_before_its_texts(opened, prompted, tmp_path):
    with opened(None, MINILM) as by_hand:
        by_hand.put([Document("a", PROMPTS.document + TEXT, {})])
        expected = score(by_hand, PROMPTS.query + QUESTION)
    with opened(tmp_path, prompted) as library:
        library.put([Document("a", TEXT, {})])
        assert score(library) == expected
    with opened(tmp_path, MINILM) as library:  # The prompts are the store's now, whatever the model's files say.
        assert score(library) == expected
        assert library.totals().embedder.name == prompted


def test_a_store_without_prompts_stays_so_until_it_is_embedded_again(opened, prompted, load_encoder, tmp_path):
    with opened(tmp_path, MINILM) as library:
        library.put([Document("a", TEXT, {})])
        expected = score(library)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        assert database.execute("SELECT embedder FROM state").fetchall() == [(MINILM,)]
    with opened(tmp_path, prompted) as library, closing(open_store(None, tmp_path)) as store:
        library.put([Document("b", "Cats purr.", {})])
        assert score(library) == expected
        totals = reembed(store, Embedder(load_encoder(ModelSettings(source=prompted))), None, lambda *_: None)
        assert totals.embedder.prompts == PROMPTS
        with pytest.raises(WrongEmbedderError, match="other prompts"):
            score(library)
    with opened(tmp_path, prompted) as library:
        assert score(library) != expected
