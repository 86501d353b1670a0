"""Writes the server's log, one line per event, as text or JSON. A thread does the writing, so nobody waits for it."""

import errno
import json
import logging
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from tokenmill.config.settings import ServerSettings
from tokenmill.errors import SettingsError
from tokenmill.telemetry.documents import Document
from tokenmill.wording import escaped

MAX_WAITING_LINES = 10_000

_FLUSH_TIMEOUT_S = 2.0
_STDERR = 2
_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z0-9_./:@+-]+")
_requests = logging.getLogger("tokenmill.requests")


def configure_logging(settings: ServerSettings) -> None:
    """Sends every logger of the process to stderr or to the log file. A second call replaces the first."""
    write = _file_writer(settings.log_file, settings) if settings.log_file else _write_to_stderr
    handler = BackgroundHandler(write)
    handler.setFormatter(JsonFormatter() if settings.log_format == "json" else TextFormatter())
    root = logging.getLogger()
    for earlier in [each for each in root.handlers if isinstance(each, BackgroundHandler)]:
        root.removeHandler(earlier)
        earlier.close()
    root.addHandler(handler)
    logging.getLogger("tokenmill").setLevel(logging.INFO)
    logging.captureWarnings(True)


def log_request(document: Document) -> None:
    level = logging.ERROR if document["outcome"] == "internal" else logging.INFO
    _requests.log(level, "request", extra={"fields": document})


class TextFormatter(logging.Formatter):
    """Writes `TIME LEVEL message key=value...`.

    The lines of a traceback are indented, so that only the first line of an event starts in the first column.
    """

    def format(self, record: logging.LogRecord) -> str:
        pairs = [f"{key}={_quoted(value)}" for key, value in _flattened(_fields(record)) if value is not None]
        lines = [" ".join([_timestamp(record), record.levelname, record.getMessage(), *pairs])]
        if record.exc_info:
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(escaped, lines))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": _timestamp(record),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            event["traceback"] = self.formatException(record.exc_info)
        return json.dumps(event)


class BackgroundHandler(logging.Handler):
    """Hands lines to a writer thread. While the destination is blocked it drops lines, and later says how many."""

    def __init__(self, write: Callable[[str], None]) -> None:
        super().__init__()
        self._write = write
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._writer = threading.Thread(target=self._run, name="tokenmill-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_WAITING_LINES:
            self._dropped += 1
            return
        self._report_dropped()
        try:
            self._lines.put(self.format(record))
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        """Gives the writer a moment to finish. The logging module calls this at exit."""
        self._report_dropped()
        self._lines.put(None)
        self._writer.join(_FLUSH_TIMEOUT_S)
        super().close()

    def _report_dropped(self) -> None:
        if self._dropped:
            message = f"Dropped {self._dropped} log lines because nothing was reading the log."
            self._lines.put(self._warning(message))
            self._dropped = 0

    def _run(self) -> None:
        unwritten, cause = 0, None
        while (line := self._lines.get()) is not None:
            # The notice shares one write with the line, so that the count appears only once the log works again.
            notice = self._warning(f"Dropped {unwritten} log lines: {cause}.") + "\n" if unwritten else ""
            try:
                self._write(notice + line)
                unwritten = 0
            except OSError as error:
                if not unwritten:
                    cause = error.strerror
                    with suppress(OSError):  # If stderr is what fails, there is nowhere to complain.
                        _write_to_stderr(self._warning(f"Cannot write the log: {cause}. Lines are dropped meanwhile."))
                unwritten += 1

    def _warning(self, message: str) -> str:
        return self.format(logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None))


class _LogFile(RotatingFileHandler):
    """Rotates the log file and never leaves half a line in it.

    A failed write raises OSError, where the logging module would print a traceback.
    """

    def __init__(self, path: Path, settings: ServerSettings) -> None:
        max_bytes = round(settings.log_max_mib * 2**20)
        super().__init__(path, maxBytes=max_bytes, backupCount=settings.log_backups, encoding="utf-8", delay=True)

    def open(self) -> int:
        """Returns the file's descriptor.

        If the file was deleted, as a log on a full disk often is, it is closed to free its space and created again.
        """
        if self.stream and not os.fstat(self.stream.fileno()).st_nlink:
            self.stream.close()
        if not self.stream or self.stream.closed:
            Path(self.baseFilename).parent.mkdir(parents=True, exist_ok=True)
            self.stream = self._open()
        return self.stream.fileno()

    def write(self, line: str) -> None:
        self.open()
        if self.shouldRollover(logging.makeLogRecord({"msg": line})):
            self.doRollover()
        size = os.fstat(descriptor := self.open()).st_size
        try:
            _write_line(descriptor, line)
        except OSError:
            with suppress(OSError):
                os.ftruncate(descriptor, size)
                os.lseek(descriptor, size, os.SEEK_SET)  # The handler decides by the position when to rotate.
            raise


def _write_to_stderr(line: str) -> None:
    # This avoids sys.stderr, because a thread that blocks there holds its lock, which stops the interpreter from
    # exiting.
    _write_line(_STDERR, line)


def _write_line(descriptor: int, line: str) -> None:
    data = f"{line}\n".encode()
    while data:
        data = data[os.write(descriptor, data) :]


def _file_writer(path: Path, settings: ServerSettings) -> Callable[[str], None]:
    file = _LogFile(path, settings)
    try:
        file.open()
    except OSError as error:
        # A disk may be full only for a while, so that must not keep the server from starting.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            message = f"Cannot write the log to {path}: {error.strerror}. Choose another log file."
            raise SettingsError(message) from error
    return file.write


def _fields(record: logging.LogRecord) -> Document:
    """Returns what the caller passed as `extra`, which is a whole document under "fields" or only a "model_name"."""
    model = {"model_name": record.model_name} if hasattr(record, "model_name") else {}
    return getattr(record, "fields", model)


def _flattened(fields: Document, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _quoted(value: object) -> str:
    if isinstance(value, str) and _NEEDS_NO_QUOTES.fullmatch(value):
        return value
    return json.dumps(round(value, 3) if isinstance(value, float) else value, ensure_ascii=False)
