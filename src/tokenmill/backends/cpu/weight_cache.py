"""Keeps a model's packed weights in a file under --cache-dir, which later starts map instead of packing them again.

A file holds the matrices just as they lie in memory, then their outliers, then a checksum. Processes that map the same
file share its pages. The checksum is verified whenever any of the file must come from the disk, so nothing needs to be
flushed. It is skipped only if the file is in memory and has not been written to since it was verified, which a stamp
beside it tells. That keeps a restart equally quick for any size.
"""

import fcntl
import logging
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from tokenmill.backends.cpu.memory import is_resident, prefer_huge_pages
from tokenmill.config.folders import make_private_folder

_log = logging.getLogger("tokenmill.engine")

Bytes = NDArray[np.uint8]

FORMAT_VERSION = 1
_CHECKSUM_BYTES = 16
_PIECE_BYTES = 32 << 20  # Pieces are hashed side by side.
_SPARE_DISK_BYTES = 1 << 30
_UNUSED_LIFETIME_S = 30 * 24 * 3600


@dataclass(frozen=True)
class WeightCache:
    """The copy of one shard. A stale copy has the same name as the fresh one, which therefore takes its place."""

    cache_dir: Path
    name: str
    salt: bytes  # This stands for everything that decides the packed bytes.

    def load(self, num_bytes: int, pack: Callable[[Bytes], bytes], threads: int) -> tuple[Bytes, Bytes] | None:
        """Gives the matrices' memory and their outliers. `pack` fills such memory, and gives the outliers.

        Gives None if there is no sound copy and none can be written.
        """
        path = self.cache_dir.expanduser() / "weights" / f"{self.name}.packed"
        try:
            make_private_folder(path.parent)
            content = self._read(path, threads)
            if content is None:
                with _taking_turns(path.parent):  # Replicas start together, and only one need do the work.
                    content = self._read(path, threads)
                    content = self._write(path, num_bytes, pack, threads) if content is None else content
        except OSError as error:
            _log.warning("The packed weights cannot be kept in %s: %s.", path.parent, error.strerror or error)
            return None
        return content[:num_bytes], content[num_bytes:]

    def _read(self, path: Path, threads: int) -> Bytes | None:
        if not path.exists() or path.stat().st_size <= _CHECKSUM_BYTES:
            return None
        stamp = self._stamp(path)  # It is taken first, so that a write during the check outdates it.
        content = _map(path, mmap.ACCESS_COPY)  # Nothing writes to it, so its pages stay shared.
        content, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        is_trusted = _read_stamp(path) == stamp and is_resident(content)
        if not is_trusted and checksum.tobytes() != self._checksum(content, threads):
            return None
        _write_stamp(path, stamp)
        return content

    def _write(self, path: Path, num_bytes: int, pack: Callable[[Bytes], bytes], threads: int) -> Bytes:
        path.unlink(missing_ok=True)  # A server that still maps it keeps its pages.
        _delete_leftovers(path.parent)
        if shutil.disk_usage(path.parent).free < num_bytes + _SPARE_DISK_BYTES:
            raise OSError(f"they take {num_bytes / 2**30:.1f} GiB, which would fill the disk")
        unfinished = path.with_suffix(".part")
        try:
            with unfinished.open("xb") as file:
                _claim_space(file.fileno(), num_bytes)
                outliers = pack(_map(unfinished, mmap.ACCESS_WRITE))
                file.seek(num_bytes)
                file.write(outliers)
                file.flush()
                content = _map(unfinished, mmap.ACCESS_COPY)
                file.write(self._checksum(content, threads))
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        _write_stamp(path, self._stamp(path))
        return content

    def _stamp(self, path: Path) -> bytes:
        """Changes with any write to the file, with its salt, and when the machine restarts."""
        status = path.stat()
        file = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return repr((FORMAT_VERSION, self.salt, psutil.boot_time(), file)).encode()

    def _checksum(self, content: Bytes, threads: int) -> bytes:
        """Covers the version and the salt too, so one comparison finds a stale copy as well as a damaged one."""
        from xxhash import xxh3_128_digest  # Machines that only run the engine need not have it.

        pieces = (content[start : start + _PIECE_BYTES].data for start in range(0, len(content), _PIECE_BYTES))
        with ThreadPoolExecutor(threads, "tokenmill-load") as hashers:
            return xxh3_128_digest(
                b"".join([bytes([FORMAT_VERSION]), self.salt, *hashers.map(xxh3_128_digest, pieces)])
            )


def _read_stamp(path: Path) -> bytes:
    with suppress(OSError):
        return path.with_suffix(".stamp").read_bytes()
    return b""


def _write_stamp(path: Path, stamp: bytes) -> None:
    """The stamp's own time says when the copy was last used. A missing or torn stamp only costs a checksum."""
    with suppress(OSError):
        path.with_suffix(".stamp").write_bytes(stamp)


def _map(path: Path, access: int) -> Bytes:
    with path.open("r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=access)
    prefer_huge_pages(pages)
    return np.frombuffer(pages, np.uint8)


def _claim_space(descriptor: int, num_bytes: int) -> None:
    """A disk that fills up under a mapped file would kill the process. macOS has no call that prevents it."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, num_bytes)
    else:
        os.ftruncate(descriptor, num_bytes)


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _delete_leftovers(folder: Path) -> None:
    """Whoever wrote an unfinished file has died, because the lock is ours now."""
    oldest = time.time() - _UNUSED_LIFETIME_S
    used = {path.stem for path in folder.iterdir() if path.suffix != ".part" and path.stat().st_mtime >= oldest}
    for path in folder.iterdir():
        if path.suffix == ".part" or (path.suffix in (".packed", ".stamp") and path.stem not in used):
            path.unlink()
