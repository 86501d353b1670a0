import io
import json
import os
import pickle
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.damage import damaged_copies, read_every_tensor
from support.vocabularies import write_files
from tokenmill.checkpoint import open_checkpoint
from tokenmill.errors import ModelError

CUBE = torch.arange(60, dtype=torch.float32).reshape(3, 4, 5)
STATE = OrderedDict(
    cube=CUBE,
    tied=CUBE,
    view=CUBE[1, 1:],
    transposed=CUBE[2].half().T,
    permuted=CUBE.permute(2, 0, 1)[::2],
    column=CUBE[0, :, 1],
    parameter=torch.nn.Parameter(CUBE[0].bfloat16()),
    position_ids=torch.arange(4).expand(2, -1),
    mask=torch.ones(2, 2, dtype=torch.bool),
)
STATE._metadata = {"": {"version": 1}}
DTYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64", torch.bool: "BOOL"}
both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def saved(state, zipped=True, **options):
    stream = io.BytesIO()
    torch.save(state, stream, _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


SAVED = {zipped: saved(STATE, zipped) for zipped in (True, False)}


def opened(folder, data):
    return open_checkpoint(str(write_files(folder, {"pytorch_model.bin": data})))


def assert_holds_the_state(checkpoint):
    assert checkpoint.tensors.keys() == STATE.keys()
    for name, original in STATE.items():
        tensor, rows = checkpoint.tensors[name], original.detach().contiguous().reshape(-1, original.shape[-1])
        assert (tensor.shape, tensor.dtype) == (original.shape, DTYPES[original.dtype])
        for start, stop in [(0, len(rows)), (len(rows) // 2, len(rows)), (0, 0)]:
            assert tensor.read_rows(start, stop).tolist() == rows.view(torch.uint8)[start:stop].tolist(), name


@both_containers
@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_come_back_as_torch_saved_them(tmp_path, zipped, protocol):
    assert_holds_the_state(opened(tmp_path, saved(STATE, zipped, pickle_protocol=protocol)))


def test_weights_inside_a_training_checkpoint(tmp_path):
    assert_holds_the_state(opened(tmp_path, saved({"epoch": 3, "loss": [0.5, 0.25], "state_dict": STATE})))


def test_shards(tmp_path):
    weight_map = {name: f"part-{index % 2}.bin" for index, name in enumerate(STATE)}
    files = {
        file: saved({name: STATE[name] for name in STATE if weight_map[name] == file}) for file in weight_map.values()
    }
    write_files(tmp_path, files | {"pytorch_model.bin.index.json": json.dumps({"weight_map": weight_map})})
    assert_holds_the_state(open_checkpoint(str(tmp_path)))


@both_containers
def test_a_pickle_that_names_another_callable_is_refused_and_not_run(tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ModelError, match=r"refers to 'posix\.mkdir'"):
        opened(tmp_path, saved({"w": CUBE, "x": MakesAFolder()}, zipped))
    assert not (tmp_path / "ran").exists()


def test_an_unsupported_type_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="DoubleStorage"):
        opened(tmp_path, saved({"w": CUBE.double()}))


@both_containers
def test_a_truncated_file(tmp_path, zipped):
    with pytest.raises(ModelError, match="damaged or incomplete"):
        opened(tmp_path, saved(STATE, zipped)[:-30])


def archive(pickled, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as zipped:
        zipped.writestr("archive/data.pkl", pickled)
        zipped.writestr("archive/data/0", bytes(8))
    return stream.getvalue()


def test_archives_that_torch_did_not_write(tmp_path):
    description = zipfile.ZipFile(io.BytesIO(saved({"w": CUBE}))).read("archive/data.pkl")
    with pytest.raises(ModelError, match="'w' is larger than its storage"):
        opened(tmp_path, archive(description))
    with pytest.raises(ModelError, match="compressed"):
        opened(tmp_path, archive(description, zipfile.ZIP_DEFLATED))


def test_pickles_that_would_exhaust_an_unpickler(tmp_path):
    far_memo = pickle.EMPTY_DICT + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f" + pickle.STOP
    deep_key = pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 100_000 + pickle.NONE + pickle.SETITEM + pickle.STOP
    for pickled in (far_memo, deep_key):
        with pytest.raises(ModelError, match="holds no tensors"):
            opened(tmp_path, archive(pickled))


@both_containers
@given(data=st.data())
def test_damage_gives_a_model_error_or_readable_tensors(tmp_path_factory, zipped, data):
    try:
        checkpoint = opened(tmp_path_factory.getbasetemp() / "fuzzed-pickle", data.draw(damaged_copies(SAVED[zipped])))
    except ModelError:
        return
    read_every_tensor(checkpoint)
