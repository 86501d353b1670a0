from contextlib import ExitStack, closing
from functools import cache

import pytest

from support.encoders import MINILM, variant_of
from support.postgres import postgres_server
from support.stores import Place
from tokenmill.config.settings import ModelSettings, RetrievalSettings, Settings
from tokenmill.llm.host import ModelHost
from tokenmill.rag.library import Library


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def load_encoder():
    with closing(ModelHost(Settings(models=(), threads=1))) as host:
        load = cache(lambda source: host.add(ModelSettings(source=source)))
        yield lambda settings: load(settings.source)


@pytest.fixture(scope="session")
def other_embedder(tmp_path_factory):
    """Its vectors are twice as wide as the default's, and it reads only 32 tokens at once."""
    files = {
        "1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]},
        "sentence_bert_config.json": {"max_seq_length": 32},
    }
    return str(variant_of(MINILM, tmp_path_factory.mktemp("other-embedder"), files))


@pytest.fixture
def new_place(request, tmp_path_factory):
    def new(kind):
        if kind == "postgres":
            server = request.getfixturevalue("postgres")
            server.execute("DROP SCHEMA IF EXISTS tokenmill CASCADE")  # far quicker than a new database
            return Place(url=server.url())
        return Place(data_dir=tmp_path_factory.mktemp("data") if kind == "sqlite" else None)

    return new


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, new_place):
    """Where an empty store of each kind goes."""
    return new_place(request.param)


@pytest.fixture
def open_library(load_encoder):
    with ExitStack() as opened:

        def open_(place, **settings):
            library = Library.open(RetrievalSettings(store=place.url, **settings), place.data_dir, load_encoder)
            return opened.enter_context(closing(library))

        yield open_


@pytest.fixture
def library(open_library, place):
    return open_library(place)
