"""The folder of --cache-dir: one file for each block, within a limit on their total size.

Several servers may share the folder without a lock. A file appears whole, by a rename, and is checked when it is read,
so nothing needs to be flushed: what a crash leaves damaged is a miss.
"""

import logging
import os
import re
import struct
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.config.folders import make_private_folder
from tokenmill.errors import SettingsError

_log = logging.getLogger("tokenmill.engine")

FORMAT_VERSION = 1
_MAGIC = b"TKMLBLCK"
_HEADER = struct.Struct("<8sI4x16s32x")  # After the version comes the checksum, of the file's key and its payload.
_OUR_NAME = re.compile(r"[0-9a-f]{64}\.block(\.\w+\.part)?")
# Other servers' files show only in a scan, so the folder is kept a little under its limit, and scanned this often.
_SCAN_EVERY = 1 / 32
_HIGH_WATER, _LOW_WATER = 15 / 16, 7 / 8
_RETRY_S = 5.0


class BlockFiles:
    """`read`, `touch` and `delete` are for any thread, and `write` for one at a time.

    A file's time of modification is its rank: the oldest is deleted first.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        from xxhash import xxh3_128  # Machines that only run the engine need not have it.

        self._checksum, self._limit_bytes = xxh3_128, limit_bytes
        self._folder = folder.expanduser() / "prefix-cache"
        try:
            make_private_folder(self._folder)
        except OSError as error:
            raise SettingsError(f"Cannot use {folder} as --cache-dir: {error.strerror}. Name another.") from None
        self.used_bytes = 0
        self._unscanned_bytes = limit_bytes  # The first write scans.
        self._failed_at: float | None = None

    def touch(self, key: bytes, rank_ns: int) -> bool:
        """Gives whether the block has a file."""
        try:
            os.utime(self._path(key), ns=(rank_ns, rank_ns))
        except OSError:  # A disk that has turned read-only can still be read.
            return os.path.exists(self._path(key))  # noqa: PTH110 - Path.exists raises without permission
        return True

    def read(self, key: bytes, num_bytes: int) -> NDArray[np.uint8] | None:
        """Gives None, and deletes the file, unless it holds just what was written under this key."""
        content = np.empty(_HEADER.size + num_bytes + 1, np.uint8)
        with suppress(OSError), self._path(key).open("rb") as file:
            payload = content[_HEADER.size : file.readinto(content.data)]
            if len(payload) == num_bytes and content[: _HEADER.size].tobytes() == self._header(key, [payload]):
                return payload
        self.delete(key)
        return None

    def write(self, key: bytes, parts: Sequence[NDArray[np.uint8]], rank_ns: int) -> None:
        """Never raises: a disk that is full or broken only stops the writing, for a while."""
        size = _HEADER.size + sum(part.nbytes for part in parts)
        is_resting = self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_S
        if is_resting or size > self._limit_bytes * _LOW_WATER or self.touch(key, rank_ns):
            return
        try:
            self._make_room(size)
            self._write(key, parts, rank_ns)
        except OSError as error:
            if self._failed_at is None:
                _log.warning("The prefix cache cannot be written to %s for now: %s.", self._folder, error.strerror)
            self._failed_at, self._unscanned_bytes = time.monotonic(), self._limit_bytes
        else:
            self._failed_at = None
            self.used_bytes += size
            self._unscanned_bytes += size

    def delete(self, *keys: bytes) -> None:
        for key in keys:
            with suppress(OSError):
                self._path(key).unlink()

    def scan(self) -> list[tuple[int, int, str]]:
        """Counts the folder anew. Gives each file's rank, size and path, the first to be deleted last."""
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another server has just deleted it.
                    if _OUR_NAME.fullmatch(entry.name):
                        status = entry.stat(follow_symlinks=False)
                        files.append((status.st_mtime_ns, status.st_size, entry.path))
        self.used_bytes, self._unscanned_bytes = sum(size for _, size, _ in files), 0
        return sorted(files, reverse=True)

    def _make_room(self, size: int) -> None:
        limit = self._limit_bytes
        if self._unscanned_bytes < limit * _SCAN_EVERY and self.used_bytes + size <= limit * _HIGH_WATER:
            return
        make_private_folder(self._folder)  # Somebody may have cleared the cache by deleting it.
        files = self.scan()
        if self.used_bytes + size > limit * _HIGH_WATER:
            while files and self.used_bytes + size > limit * _LOW_WATER:
                _, freed, path = files.pop()
                Path(path).unlink(missing_ok=True)
                self.used_bytes -= freed

    def _write(self, key: bytes, parts: Sequence[NDArray[np.uint8]], rank_ns: int) -> None:
        path = self._path(key)
        descriptor, unfinished = tempfile.mkstemp(".part", f"{path.name}.", self._folder)  # Only its owner may read it.
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([self._header(key, parts), *(part.data for part in parts)])
            os.utime(unfinished, ns=(rank_ns, rank_ns))
            Path(unfinished).replace(path)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def _header(self, key: bytes, parts: Sequence[NDArray[np.uint8]]) -> bytes:
        checksum = self._checksum(key)
        for part in parts:
            checksum.update(part.data)
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, checksum.digest())

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{key.hex()}.block"
