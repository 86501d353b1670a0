"""Reads safetensors files, which hold eight bytes of length, a JSON table of tensors and then their data."""

from typing import Any

from tokenmill.checkpoint.files import FileTensor, ReadableFile, are_sizes, damaged, parse_json
from tokenmill.quant import STORED_TYPES

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8, "I32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1}
ITEM_BYTES |= {"F8_E4M3": 1, "F8_E8M0": 1}


def read_safetensors(file: ReadableFile) -> dict[str, FileTensor]:
    header_bytes = int.from_bytes(file.read(0, 8), "little")
    if file.read(8, 1) != b"{":
        raise damaged(file.path, "it does not begin as a safetensors file does")
    table = parse_json(file.read(8, header_bytes), file.path)
    table.pop("__metadata__", None)
    return {name: _tensor(file, 8 + header_bytes, name, entry) for name, entry in table.items()}


def _tensor(file: ReadableFile, data_start: int, name: str, entry: Any) -> FileTensor:
    match entry:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if are_sizes(shape) and are_sizes(
            [begin, end]
        ):
            pass
        case _:
            raise damaged(file.path, f"the entry of tensor {name!r} is malformed")
    if dtype not in ITEM_BYTES:
        # Our own types have their own sizes, so a header must not pass a tensor off as one of them.
        dtype = f"{dtype} in safetensors" if dtype in STORED_TYPES else dtype
        return FileTensor(file, data_start + begin, tuple(shape), dtype, row_bytes=0)  # support.py refuses it.
    tensor = FileTensor(file, data_start + begin, tuple(shape), dtype, (shape[-1] if shape else 1) * ITEM_BYTES[dtype])
    if tensor.end != data_start + end:
        raise damaged(file.path, f"tensor {name!r} has {end - begin:,} bytes, which does not fit {dtype} {shape}")
    file.require(tensor.end, f"tensor {name!r}")
    return tensor
