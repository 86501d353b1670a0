"""Reads the files of torch.save, which hold storages and a pickle that describes each tensor as a view of one.

Since PyTorch 1.6 these are the members of a zip archive; before, they simply followed each other.
"""

import io
import math
import mmap
import struct
import zipfile
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.files import FileTensor, ModelFile, are_sizes, damaged
from tokenmill.checkpoint.pickles import ForbiddenNameError, pairs_to_dict, read_pickle
from tokenmill.checkpoint.safetensors import ITEM_BYTES
from tokenmill.errors import ModelError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {"Float": "F32", "Half": "F16", "BFloat16": "BF16", "Long": "I64", "Int": "I32", "Short": "I16"}
_STORAGE_TYPES |= {"Char": "I8", "Byte": "U8", "Bool": "BOOL"}

_Extents = dict[str, tuple[int, int]]  # It maps each storage's key to its offset and its bytes in the file.


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str


@dataclass(frozen=True)
class _View:
    storage: _Storage
    start: int  # Like the strides, it counts values and not bytes.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class _StridedTensor(FileTensor):
    """This tensor was saved transposed or sliced, so a read takes all from the rows' first value to their last."""

    strides: tuple[int, ...]

    def _read(self, start: int, stop: int) -> NDArray[np.uint8]:
        item_bytes = ITEM_BYTES[self.dtype]
        indices = np.unravel_index(np.arange(start, stop), (1, *self.shape[:-1]))[1:]
        row_starts = sum((index * step for index, step in zip(indices, self.strides, strict=False)), np.zeros(1, int))
        first, row_span = int(row_starts.min()), (self.shape[-1] - 1) * self.strides[-1] + 1
        span = self.file.read_array(
            self.offset + first * item_bytes, (int(row_starts.max()) - first + row_span) * item_bytes
        )
        places = (row_starts - first)[:, None] + np.arange(self.shape[-1]) * self.strides[-1]
        return np.asarray(span.view(f"u{item_bytes}")[places]).view(np.uint8)


def _view(storage: Any, start: Any, shape: Any, strides: Any, *_: Any) -> _View:
    is_sound = isinstance(storage, _Storage) and all(map(are_sizes, ([start], shape, strides)))
    if not is_sound or len(shape) != len(strides):
        raise ValueError("the description of a tensor is malformed")
    return _View(storage, start, tuple(shape), tuple(strides))


_STAND_INS = {
    "collections.OrderedDict": pairs_to_dict,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    **{
        f"{module}.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items() for module in ("torch", "torch.cuda")
    },
}


def read_pytorch(file: ModelFile) -> dict[str, FileTensor]:
    try:
        state, extents = _read_archive(file) if file.starts_with(b"PK") else _read_legacy(file)
        for wrapper in ("state_dict", "model"):  # Training scripts save the weights under such a key.
            if isinstance(state.get(wrapper), dict):
                state = state[wrapper]
        return {name: _tensor(file, name, view, extents) for name, view in state.items() if isinstance(view, _View)}
    except ForbiddenNameError as name:
        raise ModelError(
            f"{file.path} refers to {str(name)!r}, which is not a plain F32, F16 or BF16 tensor. "
            "Code in a model file is never run; use the model's safetensors weights."
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, OSError, struct.error) as error:
        raise damaged(file.path, f"it is not a sound PyTorch checkpoint ({error})") from None
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise damaged(file.path, f"it is not a whole zip archive ({error})") from None


def _load(stream: IO[bytes], storages: dict[str, _Storage]) -> Any:
    def resolve(reference: Any) -> _Storage:
        match reference:
            case ("storage", str(dtype), str(key), _, _) | ("storage", str(dtype), str(key), _, _, None):
                if dtype in ITEM_BYTES:
                    return storages.setdefault(key, _Storage(key, dtype))
        raise ValueError("the description of a storage is malformed")

    return read_pickle(stream, _STAND_INS, resolve)


def _read_archive(file: ModelFile) -> tuple[Any, _Extents]:
    with open(file.descriptor, "rb", closefd=False) as stream, zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
    extents = {}
    for member in members:
        if member.compress_type != zipfile.ZIP_STORED:
            raise ModelError(f"{file.path} is a compressed archive. Unpack it, or save it again with torch.save.")
        name_bytes, extra_bytes = struct.unpack("<26xHH", file.read(member.header_offset, 30))
        offset = member.header_offset + 30 + name_bytes + extra_bytes
        extents[member.filename.partition("/")[2]] = (offset, member.file_size)
    if "byteorder" in extents and file.read(*extents["byteorder"]) != b"little":
        raise ModelError(f"{file.path} was not saved in little-endian order. Use the model's safetensors weights.")
    state = _load(io.BytesIO(file.read(*extents["data.pkl"])), {})
    return state, {name.removeprefix("data/"): extent for name, extent in extents.items()}


def _read_legacy(file: ModelFile) -> tuple[Any, _Extents]:
    storages: dict[str, _Storage] = {}
    # In a mapped file, a false length cannot make the reader allocate that much.
    with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as view:
        stream = cast(IO[bytes], view)
        if _load(stream, storages) != _LEGACY_MAGIC:
            raise ValueError("it does not begin as one")
        _version, _system, state, keys = (_load(stream, storages) for _ in range(4))
        position = view.tell()
    extents = {}
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("its list of storages is malformed")
        size = int.from_bytes(file.read(position, 8), "little") * ITEM_BYTES[storages[key].dtype]
        extents[key] = (position + 8, size)
        position += 8 + size
    return state, extents


def _tensor(file: ModelFile, name: str, view: _View, extents: _Extents) -> FileTensor:
    dtype, shape = view.storage.dtype, view.shape
    item_bytes = ITEM_BYTES[dtype]
    offset, size = extents[view.storage.key]
    file.require(offset + size, f"tensor {name!r}")
    last = view.start + sum((length - 1) * step for length, step in zip(shape, view.strides, strict=True))
    if 0 not in shape and ((last + 1) * item_bytes > size or math.prod(shape) > file.size):
        raise damaged(file.path, f"tensor {name!r} is larger than its storage")
    fields = (file, offset + view.start * item_bytes, shape, dtype, (shape[-1] if shape else 1) * item_bytes)
    is_dense = all(shape[axis] == 1 or view.strides[axis] == math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return FileTensor(*fields) if is_dense else _StridedTensor(*fields, view.strides)
