import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from support.damage import damaged_copies, read_every_tensor
from support.gguf_files import finish, write_gguf
from support.models import write_tiny_llama
from tokenmill.checkpoint import open_checkpoint
from tokenmill.checkpoint.support import refuse_unsupported_storage
from tokenmill.errors import ModelError
from tokenmill.quant import dequantize, row_bytes

METADATA = {
    "uint8": 200,
    "int8": -3,
    "uint16": 60_000,
    "int16": -300,
    "uint32": 1 << 31,
    "int32": -(1 << 30),
    "uint64": 1 << 63,
    "int64": -(1 << 40),
    "float32": 0.25,
    "float64": 0.1,
    "bool": True,
    "string": "žluť",
}
MATRICES = {f"w{index}": np.full((2, 32), index, np.float32) for index in range(5)}


def write_small(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for kind, value in METADATA.items():
        getattr(writer, f"add_{kind}")(kind, value)
    writer.add_array("words", ["a", "", "ž\0"])
    writer.add_array("nested", [[1, 2], [3]])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, matrix in MATRICES.items():
        writer.add_tensor(name, matrix)
    finish(writer)
    return path


def assert_holds_the_matrices(checkpoint):
    found = {name: tensor.read_rows(0, 2).tobytes() for name, tensor in checkpoint.tensors.items()}
    assert found == {name: matrix.tobytes() for name, matrix in MATRICES.items()}


@pytest.mark.parametrize("alignment", [None, 256])
def test_every_kind_of_value_is_read(tmp_path, alignment):
    checkpoint = open_checkpoint(str(write_small(tmp_path / "small.v2.gguf", alignment)))
    assert (checkpoint.name, checkpoint.convention, checkpoint.architecture) == ("small.v2", "gguf", "llama")
    assert {key: checkpoint.config[key] for key in METADATA} == METADATA
    assert list(checkpoint.config["words"]) == ["a", "", "ž\0"]
    assert checkpoint.config["nested"] == [[1, 2], [3]]
    assert_holds_the_matrices(checkpoint)


@settings(max_examples=30)
@given(
    odd=st.dictionaries(st.integers(0, 8999), st.sampled_from(["", "\0", "a" + "\0" * 7, "x" * 256, "y" * 70_000])),
    count=st.sampled_from([128, 129, 9000]),
)
def test_long_arrays_of_strings_with_some_that_look_like_lengths(tmp_path_factory, odd, count):
    words = [odd.get(index, str(index)) for index in range(count)]
    records = b"".join(struct.pack("<Q", len(word)) + word.encode() for word in words)
    header = b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 2, 1, b"k", 9, 8, count)
    path = tmp_path_factory.getbasetemp() / "words.gguf"
    path.write_bytes(header + records + struct.pack("<Q20sIQ5s", 20, b"general.architecture", 8, 5, b"llama"))
    checkpoint = open_checkpoint(str(path))
    assert (list(checkpoint.config["k"]), checkpoint.architecture) == (words, "llama")


def test_a_file_is_known_by_its_content_or_by_its_folder(tmp_path):
    assert_holds_the_matrices(open_checkpoint(str(write_small(tmp_path / "sha256-0123"))))
    write_small(tmp_path / "one.gguf")
    assert open_checkpoint(str(tmp_path)).name == "one"
    write_small(tmp_path / "two.gguf")
    with pytest.raises(ModelError, match="several GGUF models: one, two"):
        open_checkpoint(str(tmp_path))


@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType, ids=lambda kind: kind.name)
def test_a_type_is_either_read_and_decodable_or_refused_by_name(tmp_path, kind):
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (2, 3, 2 * block_bytes), np.uint8)
    writer = gguf.GGUFWriter(tmp_path / "one.gguf", "llama")
    writer.add_tensor("experts", raw, raw_dtype=kind)
    finish(writer)
    checkpoint = open_checkpoint(str(tmp_path / "one.gguf"))
    try:
        row_bytes(kind.name, block_values)
    except ModelError:
        with pytest.raises(ModelError, match=f"'experts' as '{kind.name}',"):
            refuse_unsupported_storage(checkpoint)
    else:
        refuse_unsupported_storage(checkpoint)
        tensor = checkpoint.tensors["experts"]
        assert (tensor.dtype, tensor.shape) == (kind.name, (2, 3, 2 * block_values))
        np.testing.assert_array_equal(tensor.read_rows(1, 5), raw.reshape(6, -1)[1:5])


def test_a_converted_model_keeps_its_weights(tmp_path):
    folder = write_tiny_llama(tmp_path / "wide", hidden_size=256, num_attention_heads=4, vocab_size=64)
    tensors = open_checkpoint(str(write_gguf(folder, tmp_path / "wide.gguf", "F32", "Q6_K"))).tensors
    original = load_file(folder / "model.safetensors")
    embeddings = dequantize(tensors["token_embd.weight"].read_rows(0, 64), "Q6_K")
    np.testing.assert_allclose(embeddings, original["model.embed_tokens.weight"], atol=0.01)
    keys = dequantize(tensors["blk.1.attn_k.weight"].read_rows(64, 68), "F32")
    np.testing.assert_array_equal(keys, original["model.layers.1.self_attn.k_proj.weight"][[64, 96, 65, 97]])


@pytest.mark.parametrize("named", ["big-00001-of-00003.gguf", "big-00003-of-00003.gguf", "."])
def test_a_split_model_opens_from_any_of_its_files(tmp_path, named):
    write_small(tmp_path / "big.gguf", split_max_tensors=2)
    checkpoint = open_checkpoint(str(tmp_path / named))
    assert checkpoint.name == "big"
    assert_holds_the_matrices(checkpoint)


def test_a_split_model_with_a_part_missing_or_renamed(tmp_path):
    write_small(tmp_path / "big.gguf", split_max_tensors=2)
    (tmp_path / "big-00002-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match=r"big-00002-of-00003\.gguf is missing"):
        open_checkpoint(str(tmp_path))
    with pytest.raises(ModelError, match="a model in 3 files"):
        open_checkpoint(str((tmp_path / "big-00001-of-00003.gguf").rename(tmp_path / "big.gguf")))


def one_value(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value + bytes(64)


BAD_FILES = {
    "empty": (b"", "does not begin as"),
    "version 1": (b"GGUF" + struct.pack("<I", 1) + bytes(16), "version 1"),
    "big-endian": (b"GGUF" + struct.pack(">I", 3) + bytes(16), "big-endian"),
    "tensor count": (b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0), "claims .* tensors"),
    "string length": (one_value(struct.pack("<IQ", 8, 1 << 63)), "would end at byte"),
    "array length": (one_value(struct.pack("<IIQ", 9, 8, 1 << 40)), "claims .* items"),
    "length in an array": (one_value(struct.pack("<IIQQ", 9, 8, 2, (1 << 64) - 1)), "would end at byte"),
    "nesting": (one_value(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000), "nests arrays"),
    "value type": (one_value(struct.pack("<I", 77)), "unknown type 77"),
    "no architecture": (one_value(struct.pack("<II", 4, 1)), "general.architecture"),
}


@pytest.mark.parametrize(("content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_header_is_refused_with_its_fault(tmp_path, content, message):
    (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(tmp_path / "bad.gguf"))


def test_a_file_cut_at_any_place_is_refused(tmp_path):
    whole = write_small(tmp_path / "small.gguf").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(ModelError, match="damaged or incomplete"):
            open_checkpoint(str(tmp_path / "cut.gguf"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_small(tmp_path_factory.mktemp("fuzz") / "small.gguf", alignment=32)


@settings(max_examples=300)
@given(data=st.data())
def test_damage_gives_a_model_error_or_readable_tensors(small, data):
    path = small.with_name("damaged.gguf")
    path.write_bytes(data.draw(damaged_copies(small.read_bytes(), within=800)))
    try:
        checkpoint = open_checkpoint(str(path))
    except ModelError:
        return
    read_every_tensor(checkpoint)
