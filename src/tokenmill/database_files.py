"""What SQLite does not say about a database's files: that they are gone, or that their disk is full.

A database in WAL mode is three files: itself, the write-ahead log (`-wal`) and the log's index (`-shm`). An open file
outlives its name, so SQLite goes on committing to files that were deleted, and what it commits is lost when it closes.

Nothing here opens those files, since closing any descriptor of a file drops all of the process's locks on it.
"""

import errno
import os
import sqlite3
import tempfile
from contextlib import suppress
from pathlib import Path

# A quota or a limit on file size counts as a full disk. SQLite reports either as a failed write.
_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)

_Identity = tuple[int, int]  # device and inode


def wal_files(path: Path) -> tuple[Path, Path]:
    """The log and its index. If `path` is a symbolic link, they lie beside its target."""
    target = os.path.realpath(path)
    return Path(f"{target}-wal"), Path(f"{target}-shm")


def is_disk_full(error: sqlite3.Error | OSError, folder: Path | None) -> bool:
    """Whether that is the cause of an error in a database in `folder`."""
    if isinstance(error, OSError):
        return error.errno in _FULL_ERRNOS
    code = getattr(error, "sqlite_errorcode", 0)
    if folder and code not in _FULL_CODES and code & 0xFF in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR):
        try:  # these codes do not say why a file could not be made, so we try to make one
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as probe:
                probe.write(b"\0")
        except OSError as cause:
            return is_disk_full(cause, folder)
    return code in _FULL_CODES


class FileWatch:
    """Remembers which files a database's names stand for."""

    def __init__(self, path: Path, *, with_wal: bool) -> None:
        """`with_wal` needs a connection that has read and stays open. Without one, the log rightly comes and goes."""
        self._path = path.absolute()
        self._wal_files = wal_files(path) if with_wal else ()
        self._identities = {file: _identity(file) for file in (self._path, *self._wal_files)}

    def change(self) -> str | None:
        """What has happened to the files, if a write to the database would now be lost."""
        for file, identity in self._identities.items():
            if identity is None:
                continue
            try:
                status = file.stat()
            except (FileNotFoundError, NotADirectoryError):
                return f"{file.name} was deleted or moved"
            except OSError as error:
                return f"{file.name} is out of reach ({error.strerror})"
            if (status.st_dev, status.st_ino) != identity:
                return f"{file.name} was replaced"
            if file == self._path and not status.st_size:
                return f"{file.name} was emptied"
        return None

    def before_closing(self, connection: sqlite3.Connection) -> None:
        """If the database alone was moved or replaced, its log goes into it and is deleted.

        SQLite would leave the log behind, and apply it to whichever file has the database's name at the next start.
        """
        if self._wal_files and not self._is_same(self._path) and all(map(self._is_same, self._wal_files)):
            with suppress(sqlite3.Error, OSError):
                ((is_blocked, *_),) = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                if not is_blocked:
                    for file in self._wal_files:
                        file.unlink()

    def _is_same(self, file: Path) -> bool:
        return _identity(file) == self._identities[file]


def _identity(file: Path) -> _Identity | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
