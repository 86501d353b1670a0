"""Reads GGUF versions 2 and 3.

A file holds metadata, a table of tensors and then their aligned data. A model may be split over several files.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.contents import Checkpoint
from tokenmill.checkpoint.files import MAX_AXES, FileOpener, FileTensor, ModelFile, ReadableFile, are_sizes, damaged
from tokenmill.checkpoint.gguf_metadata import HeaderReader
from tokenmill.errors import ModelError
from tokenmill.quant import STORED_TYPES, block_values, row_bytes

MAGIC = b"GGUF"
SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

# These are all of GGML's types by their numbers, so that one that cannot be read is refused by its name.
_TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "BF16", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4",
    40: "NVFP4", 41: "Q1_0", 42: "Q2_0",
}  # fmt: skip
READABLE_TYPES = tuple(name for name in STORED_TYPES if name in _TYPE_NAMES.values())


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
    return Checkpoint(model_stem(path.name), "gguf", architecture, metadata, tensors, path=paths[0])


def model_stem(file_name: str) -> str:
    return Path(SPLIT_SUFFIX.sub(".gguf", file_name)).stem


def split_files(path: Path) -> list[Path]:
    """Lists all files of the model that `path` belongs to."""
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
    """Reads one entry of the table of tensors. Its offset still counts from the start of the data."""
    name, num_axes = header.string(), header.integer(4)
    if not 1 <= num_axes <= MAX_AXES:
        raise damaged(file.path, f"tensor {name!r} has {num_axes} axes")
    shape = tuple(reversed([header.integer(8) for _ in range(num_axes)]))
    kind, offset = header.integer(4), header.integer(8)
    dtype = _TYPE_NAMES.get(kind, f"type {kind}")
    readable = dtype in READABLE_TYPES  # Any other type gets no size here, and support.py refuses it.
    if not are_sizes(shape) or (readable and shape[-1] % block_values(dtype)):
        raise damaged(file.path, f"tensor {name!r} has the shape {shape}, which {dtype} cannot store")
    return name, FileTensor(file, offset, shape, dtype, row_bytes(dtype, shape[-1]) if readable else 0)
