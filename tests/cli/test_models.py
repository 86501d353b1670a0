"""`tokenmill models`, against a stand-in for the hub and Hugging Face's own reader of the cache."""

import json

import pytest
from huggingface_hub import scan_cache_dir
from typer.testing import CliRunner

from support.file_server import file_server, table
from support.gguf_files import write_gguf
from support.hub import files_of, running_hub
from tokenmill.cli.models import models_app
from tokenmill.errors import TokenmillError


def models(*arguments):
    return CliRunner().invoke(models_app, list(map(str, arguments)), catch_exceptions=False).stdout


def listed():
    return {each.pop("name"): each for each in json.loads(models("list", "--json"))["models"]}


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with running_hub(files_of(tiny_model), tmp_path, monkeypatch) as hub:
        yield hub


def test_a_model_is_pulled_listed_and_removed(hub, tmp_path):
    assert listed() == {}
    models("pull", "owner/model")
    (repository,) = scan_cache_dir(tmp_path / "cache").repos
    assert listed()["owner/model"]["complete"]
    assert listed()["owner/model"]["bytes"] == pytest.approx(repository.size_on_disk, abs=2000)  # It counts notes too.
    with pytest.raises(TokenmillError, match=r"Did you mean owner/model\?"):
        models("remove", "owner/model", "owner/modle")
    for name in ("../cache", "owner/..", tmp_path):
        with pytest.raises(TokenmillError, match="OWNER/NAME"):
            models("remove", name)
    models("remove", "owner/model")
    assert not listed()
    assert not scan_cache_dir(tmp_path / "cache").repos


def test_a_model_on_demand_is_downloaded_by_its_first_request_or_by_pull(hub, tmp_path):
    tables = [table(f"models.{name}", source=f"owner/model-{name}", load="on_demand") for name in "ab"]
    with file_server(tmp_path, 'embedder = "./local"\n', *tables) as server:
        server.text("a")
        assert [each["complete"] for each in listed().values()] == [True, False]
        models("pull", server.path)
        assert [each["complete"] for each in listed().values()] == [True, True]


def test_one_gguf_type_is_removed_and_the_other_stays(hub, tiny_model, tmp_path):
    for dtype in ("Q8_0", "Q4_0"):
        write_gguf(tiny_model, tmp_path / "file.gguf", dtype)
        hub.files[f"tiny-{dtype}.gguf"] = (tmp_path / "file.gguf").read_bytes()
    models("pull", "owner/model:Q8_0", "owner/model:Q4_0")
    before = listed()["owner/model"]["bytes"]
    models("remove", "owner/model:Q8_0")
    left = before - len(hub.files["tiny-Q8_0.gguf"])
    assert listed()["owner/model"] == {"bytes": left, "complete": True, "gguf_files": ["tiny-Q4_0"]}
