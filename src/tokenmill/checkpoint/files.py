"""Reads files that may be missing, damaged or not what their name says."""

import json
import math
import mmap
import os
import stat
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.encodings import decode_text
from tokenmill.errors import MissingFileError, ModelError

# This bounds anything that is read whole. The largest tokenizer.json files have about 35 MB.
MAX_HEADER_BYTES = 256 << 20
MAX_AXES = 8
_LFS_POINTER = b"version https://git-lfs"


def damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} is damaged or incomplete: {fault}. Delete it, then download or convert it again.")


class ReadableFile(ABC):
    """The readers of headers use this interface, so that a file may lie here or on the hub."""

    path: Path
    size: int

    def starts_with(self, magic: bytes) -> bool:
        return self.size >= len(magic) and self.read(0, len(magic)) == magic

    def require(self, stop: int, what: str) -> None:
        if stop > self.size:
            raise damaged(self.path, f"{what} would end at byte {stop:,}, but the file has {self.size:,} bytes")

    def read(self, offset: int, count: int) -> bytes:
        """Reads part of a header, and refuses a length that no sound header has."""
        self.require(offset + count, "its header")
        if count > MAX_HEADER_BYTES:
            raise damaged(self.path, f"it has {count:,} bytes of metadata, and the limit is {MAX_HEADER_BYTES:,}")
        return self.read_array(offset, count).tobytes()

    def mapped(self) -> AbstractContextManager[mmap.mmap | bytes]:
        """Maps the start of the file into memory. The result is empty if the file cannot be mapped."""
        return nullcontext(b"")

    @abstractmethod
    def read_array(self, offset: int, count: int) -> NDArray[np.uint8]: ...


FileOpener = Callable[[Path], ReadableFile]


class ModelFile(ReadableFile):
    """A local file stays open for as long as a tensor refers to it.

    It is read by position: threads need no lock, and unlike mapped pages nothing counts as resident memory.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not block the start.
        except FileNotFoundError:
            raise MissingFileError(f"{path} is missing. Download or copy it to that place.") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {path}: {error}. Check its name and permissions.") from None
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path} is not a regular file. Put the model's file in its place.")
        self.size = status.st_size
        self._times_ns = status.st_mtime_ns, status.st_ctime_ns
        if self.starts_with(_LFS_POINTER):
            raise MissingFileError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
            )

    def __repr__(self) -> str:
        """The prefix cache on disk tells weights apart by this, so it changes whenever the content may have."""
        return f"ModelFile({os.path.realpath(self.path)!r}, size={self.size}, times_ns={self._times_ns})"

    def mapped(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, min(self.size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ)

    def read_array(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(count, np.uint8)
        done = 0
        while done < count:  # One call reads at most 2 GiB.
            try:
                received = os.preadv(self.descriptor, [data.data[done:]], offset + done)
            except OSError as error:
                raise ModelError(f"Cannot read {self.path}: {error}. Check the disk that holds it.") from None
            if received == 0:
                raise damaged(self.path, "it became shorter while it was being read")
            done += received
        return data


@dataclass(frozen=True)
class FileTensor:
    """The rows of this StoredTensor follow each other in a file."""

    file: ReadableFile
    offset: int
    shape: tuple[int, ...]
    dtype: str
    row_bytes: int

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def end(self) -> int:
        return self.offset + self.num_rows * self.row_bytes

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        if not 0 <= start <= stop <= self.num_rows:
            raise IndexError(f"rows {start} to {stop} of a tensor with {self.num_rows}")
        return self._read(start, stop) if start < stop else np.empty((0, self.row_bytes), np.uint8)

    def _read(self, start: int, stop: int) -> NDArray[np.uint8]:
        data = self.file.read_array(self.offset + start * self.row_bytes, (stop - start) * self.row_bytes)
        return data.reshape(stop - start, self.row_bytes)


def are_sizes(values: object) -> bool:
    """Tells whether a header's value can be a shape, or a list of offsets or strides."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= MAX_AXES
        and all(type(value) is int and 0 <= value < 1 << 62 for value in values)
    )


def read_bytes(path: Path) -> bytes:
    file = ModelFile(path)
    return file.read(0, file.size)


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), path)


def parse_json_value(text: str | bytes, path: Path) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} does not hold valid JSON: {error}. Correct it or download it again.") from None


def parse_json(text: str | bytes, path: Path) -> dict[str, Any]:
    if not isinstance(document := parse_json_value(text, path), dict):
        raise ModelError(f"{path} must hold a JSON object, in braces. Correct it or download it again.")
    return document


def file_inside(folder: Path, name: object, named_by: Path) -> Path:
    """Resolves a name that a model's file gives. Only the name is checked, since the hub's cache is made of links."""
    if not isinstance(name, str) or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise ModelError(f"{named_by} names {name!r}, which is not a file inside {folder}. Correct that name.")
    return folder / name
