from pathlib import Path

import pytest

from tokenmill.cluster.sizing import Sizing, replica_settings, shares_documents, sizing_of
from tokenmill.config.settings import ModelSettings, RetrievalSettings, ServerSettings, Settings

MODELS = (ModelSettings(source="org/model"),)


@pytest.mark.parametrize(
    ("flags", "nodes", "has_gpus", "expected"),
    [
        ({"replicas": "2"}, [16], False, Sizing(2, 2, cores=8, gpus=0)),
        ({"replicas": "1:8"}, [2], False, Sizing(1, 8, cores=1, gpus=0)),
        ({"replicas": "3"}, [0, 32, 16], False, Sizing(3, 3, cores=8, gpus=0)),
        ({"replicas": "2"}, [0], False, Sizing(2, 2, cores=1, gpus=0)),
        ({"replicas": "2", "threads": 3}, [16], True, Sizing(2, 2, cores=3, gpus=1)),
        ({"replicas": "2", "devices": "cpu"}, [2], True, Sizing(2, 2, cores=1, gpus=0)),
        ({"replicas": "2", "devices": "cpu:0&cpu:1"}, [4], True, Sizing(2, 2, cores=2, gpus=0)),
        ({"replicas": "2", "devices": "0&1;2&3"}, [2], False, Sizing(2, 2, cores=1, gpus=4)),
    ],
)
def test_what_a_replica_reserves(flags, nodes, has_gpus, expected):
    assert sizing_of(Settings(models=MODELS, **flags), nodes, has_gpus=has_gpus) == expected


def test_a_replica_gets_full_paths_and_the_keys_but_none_of_the_gateways_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("mine", "ngram"):
        Path(folder).mkdir()
    server = ServerSettings(api_key="k", data_dir=tmp_path, opensearch="http://user:secret@localhost")
    models = (*MODELS, ModelSettings(source="mine"))
    given = replica_settings(Settings(models=models, server=server, replicas="2", ray_address="auto"))
    assert [model.source for model in given.models] == ["org/model", str(tmp_path / "mine")]
    assert given.models[1].draft == "ngram"
    assert given.server == ServerSettings(api_key="k")


@pytest.mark.parametrize(
    ("ray_address", "data_dir", "store", "expected"),
    [
        (None, Path("/data"), None, True),
        (None, None, None, False),
        ("auto", Path("/data"), None, False),
        ("auto", None, "postgresql://localhost/mill", True),
    ],
)
def test_sqlite_is_shared_only_on_one_machine(ray_address, data_dir, store, expected):
    server, retrieval = ServerSettings(data_dir=data_dir), RetrievalSettings(store=store)
    settings = Settings(models=MODELS, replicas="2", ray_address=ray_address, server=server, retrieval=retrieval)
    given = replica_settings(settings)
    assert shares_documents(settings) == bool(given.server.data_dir or given.retrieval.store) == expected
