import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from safetensors.numpy import save, save_file

from support.damage import damaged_copies, read_every_tensor
from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.quant import dequantize

VALUES = np.random.default_rng(0).standard_normal((2, 5, 6), np.float32)
TENSORS = {
    "cube": VALUES,
    "matrix": VALUES[0].astype(np.float16),
    "vector": VALUES[1, 1].astype(ml_dtypes.bfloat16),
    "position_ids": np.arange(4),
    "scalar": np.array(3, np.float32),
}
CONFIG = '{"model_type": "llama", "note": "é"}'


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my-model"
    folder.mkdir()
    (folder / "config.json").write_text(CONFIG, encoding="utf-8")
    save_file(TENSORS, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def shard(folder, **renamed):
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(TENSORS)}
    for file in set(weight_map.values()):
        save_file({name: TENSORS[name] for name in TENSORS if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map | renamed}))


def with_header(table, data=b""):
    header = json.dumps(table).encode()
    return len(header).to_bytes(8, "little") + header + data


@pytest.mark.parametrize("sharded", [False, True])
def test_tensors_come_back_as_they_were_saved(folder, sharded):
    if sharded:
        shard(folder)
    checkpoint = open_checkpoint(str(folder))
    assert (checkpoint.name, checkpoint.convention, checkpoint.architecture) == ("my-model", "hf", "llama")
    assert {name: tensor.shape for name, tensor in checkpoint.tensors.items()} == {
        name: array.shape for name, array in TENSORS.items()
    }
    for name, dtype, start, stop in [("cube", "F32", 3, 9), ("matrix", "F16", 4, 5), ("vector", "BF16", 0, 1)]:
        tensor = checkpoint.tensors[name]
        assert tensor.dtype == dtype
        expected = TENSORS[name].astype(np.float32).reshape(-1, 6)[start:stop]
        np.testing.assert_array_equal(dequantize(tensor.read_rows(start, stop), dtype), expected)


def test_threads_read_rows_without_mapping_the_file(folder):
    cube = open_checkpoint(str(folder)).tensors["cube"]
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda index: cube.read_rows(index % 10, index % 10 + 1), range(200)))
    assert b"".join(row.tobytes() for row in rows) == VALUES.tobytes() * 20
    assert not [mapping for mapping in psutil.Process().memory_maps() if str(folder) in mapping.path]
    with pytest.raises(IndexError):
        cube.read_rows(9, 11)


def test_the_file_is_closed_with_its_last_tensor(folder):
    def is_open():
        return any(str(folder) in file.path for file in psutil.Process().open_files())

    cube = open_checkpoint(str(folder)).tensors["cube"]
    assert is_open()
    del cube
    assert not is_open()


def test_a_file_that_shrinks_after_opening_is_reported(folder):
    cube = open_checkpoint(str(folder)).tensors["cube"]
    os.truncate(folder / "model.safetensors", 10)
    with pytest.raises(ModelError, match="became shorter"):
        cube.read_rows(0, 10)


@pytest.mark.parametrize("source", ["~/my-model", "~/my-model/", ".", "config.json", "model.safetensors"])
def test_ways_to_name_a_folder(folder, monkeypatch, source):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    checkpoint = open_checkpoint(source)
    assert (checkpoint.name, len(checkpoint.tensors)) == ("my-model", len(TENSORS))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_config_saved_on_windows(folder, encoding):
    (folder / "config.json").write_bytes(CONFIG.replace(", ", ",\r\n").encode(encoding))
    assert open_checkpoint(str(folder)).config == {"model_type": "llama", "note": "é"}


def test_weights_are_needed_only_when_asked_for(folder):
    (folder / "model.safetensors").unlink()
    assert open_checkpoint(str(folder), weights=False).tensors == {}
    with pytest.raises(ModelError, match="has no weights"):
        open_checkpoint(str(folder))


BAD_FILES = {
    "no tensors": ("model.safetensors", with_header({}), "holds no tensors"),
    "empty": ("model.safetensors", b"", "has 0 bytes"),
    "truncated": ("model.safetensors", save(TENSORS)[:-1], "would end at byte"),
    "pointer": ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
    "web page": ("model.safetensors", b"<!DOCTYPE html><html>", "does not begin as"),
    "long header": ("model.safetensors", (1 << 60).to_bytes(8, "little") + b"{}", "its header would end"),
    "size against shape": (
        "model.safetensors",
        with_header({"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 8]}}, bytes(16)),
        "does not fit",
    ),
    "negative shape": (
        "model.safetensors",
        with_header({"w": {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]}}, bytes(4)),
        "malformed",
    ),
    "invalid config": ("config.json", b'{\n"model_type": "llama",,}', "line 2"),
    "nested config": ("config.json", b"[" * 100_000, "valid JSON"),
    "list as config": ("config.json", b"[]", "JSON object"),
    "config in Latin-1": ("config.json", CONFIG.encode("latin-1"), "Save it as UTF-8"),
    "invalid generation config": ("generation_config.json", b"{", "valid JSON"),
}


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_is_refused_with_its_fault(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ModelError, match=message) as refusal:
        open_checkpoint(str(folder))
    assert str(folder) in str(refusal.value)


@pytest.mark.parametrize("make", [Path.mkdir, os.mkfifo])
def test_weights_that_are_no_regular_file_do_not_block(folder, make):
    (folder / "model.safetensors").unlink()
    make(folder / "model.safetensors")
    with pytest.raises(ModelError, match="not a regular file"):
        open_checkpoint(str(folder))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../outside.safetensors", "not a file inside"),
        ("{tmp}/outside.safetensors", "not a file inside"),
        ("model-00003-of-00002.safetensors", "is missing"),
        ("model-00002-of-00002.safetensors", "lacks tensor 'cube'"),
    ],
)
def test_an_index_that_points_to_the_wrong_place(folder, tmp_path, name, message):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    shard(folder, cube=name.format(tmp=tmp_path))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(folder))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "config.json").write_text(CONFIG, encoding="utf-8")
    return folder


@given(data=damaged_copies(save(TENSORS)))
def test_damage_gives_a_model_error_or_readable_tensors(scratch, data):
    (scratch / "model.safetensors").write_bytes(data)
    try:
        checkpoint = open_checkpoint(str(scratch))
    except ModelError:
        return
    read_every_tensor(checkpoint)
