"""GGUF, versions 2 and 3: metadata, a table of tensors, then their aligned data. A model may be split over files."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import MAX_AXES, FileOpener, FileTensor, ModelFile, ReadableFile, are_sizes, damaged
from tokenmill.checkpoint.gguf_metadata import HeaderReader
from tokenmill.errors import ModelError

MAGIC = b"GGUF"
SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

# By type number: the name, the values in a block and the bytes of a block.
_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    30: ("BF16", 1, 2),
    8: ("Q8_0", 32, 34),
    7: ("Q5_1", 32, 24),
    6: ("Q5_0", 32, 22),
    3: ("Q4_1", 32, 20),
    2: ("Q4_0", 32, 18),
    20: ("IQ4_NL", 32, 18),
    14: ("Q6_K", 256, 210),
    13: ("Q5_K", 256, 176),
    12: ("Q4_K", 256, 144),
    11: ("Q3_K", 256, 110),
    10: ("Q2_K", 256, 84),
    23: ("IQ4_XS", 256, 136),
}
READABLE_TYPES = tuple(name for name, _, _ in _TYPES.values())
_REFUSED_TYPES = {
    **{9: "Q8_1", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"},
    **{24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 31: "Q4_0_4_4", 32: "Q4_0_4_8"},
    **{33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}


def open_gguf(path: Path, open_file: FileOpener = ModelFile) -> Checkpoint:
    """Any file of a split model opens the whole of it."""
    paths = split_files(path)
    metadata, tensors = _read(open_file(paths[0]))
    if (metadata.get("split.count") or 1) != len(paths):
        raise ModelError(
            f"{path} belongs to a model in {metadata.get('split.count') or 1} files, but its name says {len(paths)}. "
            "Give the files their original names, such as NAME-00001-of-00003.gguf."
        )
    for part in paths[1:]:
        tensors |= _read(open_file(part))[1]
    if (expected := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ModelError(
            f"The files of {path} hold {len(tensors)} tensors instead of {expected}. Download all of them again."
        )
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        raise damaged(path, "it names no general.architecture")
    return Checkpoint(model_stem(path.name), "gguf", architecture, metadata, tensors)


def model_stem(file_name: str) -> str:
    return Path(SPLIT_SUFFIX.sub(".gguf", file_name)).stem


def split_files(path: Path) -> list[Path]:
    """Every file of the model that `path` is a file of."""
    split = SPLIT_SUFFIX.search(path.name)
    if not split or int(split[2]) == 0:
        return [path]
    stem, count = path.name[: split.start()], int(split[2])
    return [path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]


def _read(file: ReadableFile) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    path = file.path
    if not file.starts_with(MAGIC):
        raise damaged(path, "it does not begin as a GGUF file does")
    with file.mapped() as start:
        header = HeaderReader(file, start)
        header.take(len(MAGIC))
        _check_version(path, header.integer(4))
        num_tensors, num_values = header.count("tensors"), header.count("metadata values")
        metadata = {header.string(): header.value() for _ in range(num_values)}
        tensors = dict(_tensor(file, header) for _ in range(num_tensors))
    if len(tensors) != num_tensors:
        raise damaged(path, "two tensors have the same name")

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise damaged(path, "general.alignment is not a positive integer")
    data_start = header.position + -header.position % alignment
    tensors = {name: replace(tensor, offset=data_start + tensor.offset) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        file.require(tensor.end, f"tensor {name!r}")
    return metadata, tensors


def _check_version(path: Path, version: int) -> None:
    if version not in (2, 3):
        kind = "a big-endian GGUF file" if version in (2 << 24, 3 << 24) else f"a GGUF file of version {version}"
        raise ModelError(f"{path} is {kind}. Use a little-endian file of version 2 or 3.")


def _tensor(file: ReadableFile, header: HeaderReader) -> tuple[str, FileTensor]:
    """The offset of the result still counts from the start of the data."""
    name, num_axes = header.string(), header.integer(4)
    if not 1 <= num_axes <= MAX_AXES:
        raise damaged(file.path, f"tensor {name!r} has {num_axes} axes")
    shape = tuple(reversed([header.integer(8) for _ in range(num_axes)]))
    kind, offset = header.integer(4), header.integer(8)
    # A type that cannot be read gets no size here, and support.py refuses it.
    dtype, block_values, block_bytes = _TYPES.get(kind) or (_REFUSED_TYPES.get(kind, f"type {kind}"), 1, 0)
    if not are_sizes(shape) or shape[-1] % block_values:
        raise damaged(file.path, f"tensor {name!r} has the shape {shape}, which {dtype} cannot store")
    return name, FileTensor(file, offset, shape, dtype, shape[-1] // block_values * block_bytes)
