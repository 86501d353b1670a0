"""The real client, against a stand-in for the hub on a loopback port."""

import json
import shutil
import socket
import subprocess
import sys

import gguf
import numpy as np
import pytest
from huggingface_hub import HfApi, constants, scan_cache_dir
from safetensors.numpy import save

from support.gguf_files import finish
from support.hub import COMMIT, files_of, running_hub
from support.models import SMOL
from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import ModelError

NEXT_COMMIT = "b" * 40
WEIGHTS = save({"w": np.ones((2, 2), np.float32)})
SMALL_FILES = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"eos_token_id": 7}',
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
}
UNNEEDED = ["README.md", "pytorch_model.bin", "onnx/model.onnx", "vocab.json", "merges.txt", "consolidated.safetensors"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = SMALL_FILES | {"model.safetensors": WEIGHTS} | dict.fromkeys(UNNEEDED, b"unneeded")
    with running_hub(files, tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def other_program(hub, tmp_path):
    """Calls a download method of the client, on the same hub and cache."""
    client = HfApi(endpoint=f"http://127.0.0.1:{hub.server_port}")
    return lambda method, **options: getattr(client, method)("owner/model", cache_dir=tmp_path / "cache", **options)


@pytest.fixture(params=["with a listing", "without a listing"])
def forget_listing(request, tmp_path):
    """Other programs may leave no list of a repository's files in the cache."""

    def forget():
        if request.param == "without a listing":
            shutil.rmtree(tmp_path / "cache" / "models--owner--model" / "tokenmill")

    return forget


def test_only_what_is_needed_is_fetched_and_only_once(hub, forget_listing):
    checkpoint = open_checkpoint("owner/model")
    assert (checkpoint.name, checkpoint.generation_config) == ("owner/model", {"eos_token_id": 7})
    assert sorted(hub.downloads) == sorted([*SMALL_FILES, "model.safetensors"])
    forget_listing()
    hub.requests.clear()
    assert open_checkpoint("owner/model").tensors["w"].shape == (2, 2)
    assert hub.requests == []


def test_sentence_transformers_files_are_fetched_even_beside_another_programs_download(hub, forget_listing, tmp_path):
    names = ["1_Pooling/config.json", "modules.json", "sentence_bert_config.json"]
    hub.files |= dict.fromkeys(names, b"{}") | {
        "config.json": b'{"model_type": "bert", "architectures": ["BertModel"]}'
    }
    for path in open_checkpoint("owner/model").sentence_files.values():
        path.unlink()  # which leaves what transformers fetches
    forget_listing()
    assert sorted(open_checkpoint("owner/model").sentence_files) == names


def test_a_push_during_a_download_does_not_split_the_model(hub):
    hub.pushes_after = {"config.json": NEXT_COMMIT}
    checkpoint = open_checkpoint("owner/model")
    assert (list(checkpoint.tensors), checkpoint.tokenizer_files["tokenizer.json"].parent.name) == (["w"], COMMIT)


def test_a_mirror_need_not_list_trees(hub):
    hub.lists_trees = False
    assert list(open_checkpoint("owner/model").tensors) == ["w"]


@pytest.mark.parametrize("commit", [None, "", "main", "../../elsewhere"])
def test_a_commit_that_is_no_hash_is_refused(hub, tmp_path, commit):
    hub.main = commit
    with pytest.raises(ModelError, match="no valid commit for owner/model"):
        open_checkpoint("owner/model")
    assert list(tmp_path.iterdir()) == []


def test_other_programs_find_a_download(hub, other_program, tmp_path):
    open_checkpoint("owner/model")
    assert COMMIT in other_program("hf_hub_download", filename="model.safetensors", local_files_only=True)
    cache = scan_cache_dir(tmp_path / "cache")
    assert (cache.warnings, [set(repository.refs) for repository in cache.repos]) == ([], [{"main"}])


def test_the_clients_own_listing_shows_what_its_download_lacks(hub, other_program):
    other_program("snapshot_download", allow_patterns=["config.json", "tokenizer.json", "model.safetensors"])
    assert "chat_template.jinja" in open_checkpoint("owner/model").tokenizer_files


@pytest.mark.parametrize("fetched", [["config.json"], ["config.json", "tokenizer.json", "model.safetensors"]])
def test_half_an_update_is_completed_or_else_passed_over(hub, other_program, monkeypatch, caplog, fetched):
    def commit_of_the_template():
        return open_checkpoint("owner/model").tokenizer_files["chat_template.jinja"].parent.name

    assert commit_of_the_template() == COMMIT
    hub.main = NEXT_COMMIT
    for name in fetched:
        other_program("hf_hub_download", filename=name)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert commit_of_the_template() == COMMIT
    assert f"Using the cached revision {COMMIT}" in caplog.text
    assert commit_of_the_template() == NEXT_COMMIT


@pytest.mark.parametrize("damage", ["", "[]", '{"format_version": 1, "files": 7}', '{"files": ["other"]}'])
def test_a_damaged_listing_counts_as_none(hub, tmp_path, damage):
    open_checkpoint("owner/model")
    (tmp_path / "cache" / "models--owner--model" / "tokenmill" / f"{COMMIT}.json").write_text(damage)
    hub.requests.clear()
    assert (list(open_checkpoint("owner/model").tensors), hub.requests) == (["w"], [])


@pytest.mark.parametrize("damage", ["", "[]", '{"format_version": 1, "files": 7}', '{"format_version": 9}'])
def test_a_damaged_listing_of_the_clients_counts_as_none(hub, tmp_path, damage):
    open_checkpoint("owner/model")
    folder = tmp_path / "cache" / "models--owner--model"
    (folder / "tokenmill").rename(folder / "trees")
    (folder / "trees" / f"{COMMIT}.json").write_text(damage)
    hub.requests.clear()
    assert (list(open_checkpoint("owner/model").tensors), hub.requests) == (["w"], [])


def test_another_programs_download_opens_where_nothing_can_be_noted(hub, other_program, tmp_path):
    other_program("snapshot_download")
    (tmp_path / "cache" / "models--owner--model" / "tokenmill").touch()  # unlike permissions, this stops root too
    hub.requests.clear()
    assert (list(open_checkpoint("owner/model").tensors), hub.requests) == (["w"], [])


def test_a_download_shows_its_progress(hub, capsys):
    open_checkpoint("owner/model")
    assert "100%" in capsys.readouterr().err


def test_weights_wait_until_they_are_asked_for(hub, forget_listing):
    checkpoint = open_checkpoint("owner/model", weights=False)
    assert (checkpoint.tensors["w"].shape, checkpoint.has_weights) == ((2, 2), False)
    assert sorted(hub.downloads) == sorted(SMALL_FILES)
    forget_listing()
    assert list(open_checkpoint("owner/model").tensors) == ["w"]


def test_an_interrupted_download_of_shards_is_completed(hub, forget_listing):
    del hub.files["model.safetensors"]
    index = {"weight_map": {"w": "a.safetensors", "v": "b[2].safetensors"}}
    hub.files |= {"model.safetensors.index.json": json.dumps(index).encode(), "a.safetensors": WEIGHTS}
    hub.files["b[2].safetensors"] = save({"v": np.ones(3, np.float32)})
    hub.gated = {"b[2].safetensors"}
    with pytest.raises(ModelError, match=r"owner/model is gated.*hf auth login"):
        open_checkpoint("owner/model")
    hub.gated = set()
    forget_listing()
    assert sorted(open_checkpoint("owner/model").tensors) == ["v", "w"]
    assert "pytorch_model.bin" not in hub.downloads


def test_without_the_hub_a_cached_config_stands_in_for_the_headers(hub, monkeypatch):
    open_checkpoint("owner/model", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint("owner/model", weights=False)
    assert (checkpoint.architecture, checkpoint.tensors) == ("llama", {})
    assert "HF_HUB_OFFLINE" in checkpoint.missing_weights


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_long_gguf_header_and_a_late_tensor_are_read_in_place(hub, tmp_path, serves_ranges):
    words, late = [f"word {number}" for number in range(150_000)], np.arange(8, dtype=np.float32)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    writer.add_token_list(words)
    writer.add_tensor("large", np.ones(4 << 20, np.float32))
    writer.add_tensor("late", late)
    finish(writer)
    hub.files, hub.serves_ranges = {"m.gguf": (tmp_path / "m.gguf").read_bytes()}, serves_ranges
    checkpoint = open_checkpoint("owner/model", weights=False)
    assert list(checkpoint.config["tokenizer.ggml.tokens"]) == words
    assert checkpoint.tensors["late"].read_rows(0, 1).tobytes() == late.tobytes()
    header_bytes = len(hub.files["m.gguf"]) - (16 << 20)
    assert (hub.downloads, sum(length for _, length in hub.ranges) < 2 * header_bytes) == ([], True)


@pytest.fixture
def gguf_hub(hub, tmp_path):
    stems = ["m-Q4_K_M", "m-Q6_K", "m-Q6_K_L", "m.f16", "m-BF16", "mmproj-m-f16", "Q8_0/m-Q8_0"]
    for stem in stems:
        path = tmp_path / "repository" / f"{stem}.gguf"
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, "llama", split_max_tensors=1 if "/" in stem else 0)
        writer.add_name(stem)
        for name in "ab":
            writer.add_tensor(name, np.ones(2, np.float32))
        finish(writer)
    hub.files = files_of(tmp_path / "repository")
    return hub


def test_a_type_picks_its_gguf_file(gguf_hub, forget_listing):
    choices = {"q4_k_m": "m-Q4_K_M", "Q6_K_L": "m-Q6_K_L", "Q6_K": "m-Q6_K", "F16": "m.f16", "Q8_0": "Q8_0/m-Q8_0"}
    for quantisation, stem in choices.items():
        gguf_hub.downloads.clear()
        checkpoint = open_checkpoint(f"owner/model:{quantisation}")
        assert (checkpoint.config["general.name"], len(checkpoint.tensors)) == (stem, 2)
        assert len(gguf_hub.downloads) == (2 if "/" in stem else 1)
        forget_listing()
        gguf_hub.requests.clear()
        assert open_checkpoint(f"owner/model:{quantisation}").name == f"owner/model:{quantisation}"
        assert gguf_hub.requests == []


@pytest.mark.parametrize(("source", "fault"), [("owner/model", "several"), ("owner/model:Q4", "no GGUF file for Q4")])
def test_an_unclear_choice_lists_the_files(gguf_hub, source, fault):
    with pytest.raises(ModelError, match=f"{fault}.*m-Q4_K_M, m-Q6_K"):
        open_checkpoint(source)
    assert gguf_hub.downloads == []


@pytest.mark.parametrize(
    "source",
    ["", "model", "./owner/model", "/owner/model", "~/owner", "~nobody9/x", "a/b/c", "owner/model.gguf", "models/lama"],
)
def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path, source):
    (tmp_path / "models").mkdir()
    with pytest.raises(ModelError, match="There is no file or folder"):
        open_checkpoint(source)
    assert hub.requests == []


def test_an_unknown_repository(hub):
    with pytest.raises(ModelError, match="owner/other is neither a path on this machine nor a model"):
        open_checkpoint("owner/other")


def test_no_network(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ModelError, match=r"Cannot download owner/model.*Check the network"):
            open_checkpoint("owner/model")


def test_a_cache_that_lacks_an_optional_file_is_completed_or_else_used(hub, monkeypatch, caplog):
    template = open_checkpoint("owner/model").tokenizer_files["chat_template.jinja"]
    template.unlink()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert list(open_checkpoint("owner/model").tokenizer_files) == ["tokenizer.json"]
    assert "Using the cached files" in caplog.text
    assert template in open_checkpoint("owner/model").tokenizer_files.values()


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        open_checkpoint("owner/model")


def test_a_real_model_opens_by_name():
    assert len(open_checkpoint(SMOL).tensors) == 272


@pytest.mark.parametrize("by_other_program", [False, True])
def test_a_cached_model_opens_without_the_slow_imports(hub, tiny_model, other_program, by_other_program):
    hub.files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    if by_other_program:
        other_program("snapshot_download")
    open_checkpoint("owner/model")
    program = (
        "import sys; from tokenmill.checkpoint import open_checkpoint; from tokenmill.text import load_tokenizer;"
        "load_tokenizer(open_checkpoint('owner/model')).encode('a');"
        "print({'huggingface_hub.hf_api', 'huggingface_hub.utils', 'jinja2', 'torch', 'gguf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
