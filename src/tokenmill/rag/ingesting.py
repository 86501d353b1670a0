"""Reads files and folders, and hands their documents to a store in this process or on a server."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenmill.config.encodings import check_encoding
from tokenmill.errors import InvalidRequestError, SettingsError
from tokenmill.rag.readers import MAX_FILE_BYTES, SUFFIXES, UnreadableFileError, is_known_kind, read_file
from tokenmill.rag.readers.contents import Reading, check_size
from tokenmill.rag.readers.records import read_records
from tokenmill.rag.results import Ingested
from tokenmill.rag.store.documents import Document, Source, check_metadata

Put = Callable[[Document], Ingested]  # It raises InvalidRequestError if only this document is at fault.
Progress = Callable[[Ingested, float], None]  # The number is the fraction of all bytes that is done.

# With several documents in flight, reading, embedding and writing overlap, and short ones share the embedder's steps.
_IN_FLIGHT = 4
# Two long documents keep the embedder busy, and leave some of a server's turns for their size to other clients.
_LONG_IN_FLIGHT = 2
_LONG_CHARS = 16 * 2**10
_UNLISTED = (".", "~$")  # Hidden files and Word's lock files start with these.
_GENERATED = ("node_modules", "__pycache__")  # These folders hold other people's code, by the thousands of files.


@dataclass
class Run:
    """Says what an ingest found, and what became of it. The strings are paths as the store spells them."""

    results: list[Ingested] = field(default_factory=list)
    folders: dict[str, Path] = field(default_factory=dict)  # These were named, and walked.
    files: dict[str, Path] = field(default_factory=dict)  # These were to be read.
    read: set[str] = field(default_factory=set)  # Every document of these files has a result.


def ingest(
    paths: Iterable[str | os.PathLike[str]],
    put: Put,
    progress: Progress,
    *,
    metadata: Mapping[str, Any] | None = None,
    encoding: str | None = None,
) -> Run:
    """Stores the files. One that cannot be read is named and skipped, but a failure of the store ends the run.

    Every document gets `metadata`. `encoding` is that of the text files that are not Unicode.
    """
    check_metadata(metadata or {}, "metadata")
    encoding = None if encoding is None else check_encoding(encoding)
    run = Run()
    files, run.results = _find(paths, run.folders)
    run.files = {path_id(path): path for path in files}

    def read(path: Path) -> tuple[list[Document], str | None]:
        documents, warning = _read(path, encoding)
        sourced = [
            replace(each, metadata={**each.metadata, **(metadata or {})}, source=Source(path_id(path), each.metadata))
            for each in documents
        ]
        run.read.add(path_id(path))
        return sourced, warning

    total_bytes, done_bytes = sum(files.values()) or 1, 0.0
    for result in run.results:
        progress(result, 0)
    for result, num_bytes in _store_all(files, read, put):
        run.results.append(result)
        progress(result, (done_bytes := done_bytes + num_bytes) / total_bytes)
    run.results.sort(key=lambda result: result.id)
    return run


def _find(paths: Iterable[str | os.PathLike[str]], folders: dict[str, Path]) -> tuple[dict[Path, int], list[Ingested]]:
    """Returns the files to read with their sizes, and a result for everything that is skipped unread.

    The folders among `paths` are added to `folders`.
    """
    found: list[Path] = []
    skipped: list[Ingested] = []

    def unlistable(error: OSError) -> None:
        skipped.append(_skipped(Path(error.filename), f"cannot be read: {error.strerror}."))

    for given in paths:
        try:
            root = Path(os.path.realpath(given, strict=True))
        except OSError as error:
            raise SettingsError(f"There is no file or folder at {os.fspath(given)}: {error.strerror}.") from None
        if not root.is_dir():
            found.append(root)
            continue
        folders[path_id(root)] = root
        for folder, subfolders, names in os.walk(root, onerror=unlistable):
            generated = (Path(folder, name) for name in subfolders if name in _GENERATED)
            skipped += (_skipped(path, "holds generated files. Name it too, to read them.") for path in generated)
            subfolders[:] = sorted(
                name for name in subfolders if not (name.startswith(_UNLISTED) or name in _GENERATED)
            )
            links = filter(os.path.islink, (Path(folder, name) for name in subfolders))
            skipped += (_skipped(link, "is a link to a folder. Name it too, to follow it.") for link in links)
            for path in (Path(folder, name) for name in sorted(names) if not name.startswith(_UNLISTED)):
                if is_known_kind(path.name):
                    found.append(path)
                else:
                    skipped.append(_skipped(path, "is not of a known kind. If it is text, name it on its own."))
    files = {path: min(path.stat().st_size, MAX_FILE_BYTES) for path in filter(os.path.isfile, found)}
    skipped += (_skipped(path, "is not a regular file, or is out of reach.") for path in found if path not in files)
    named = set(map(path_id, files))
    return files, [each for each in skipped if each.id not in named]


def _store_all(
    files: dict[Path, int], read: Callable[[Path], tuple[list[Document], str | None]], put: Put
) -> Iterator[tuple[Ingested, float]]:
    """Yields each result with the number of bytes that it stands for, which moves the progress bar."""
    pending: dict[Future[Ingested], float] = {}
    first_seen: dict[str, Path] = {}

    def collect(leave: int) -> Iterator[tuple[Ingested, float]]:
        while len(pending) > leave:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                yield future.result(), pending.pop(future)

    workers = ThreadPoolExecutor(_IN_FLIGHT, "tokenmill-ingest")
    try:
        for path, size in files.items():
            try:
                documents, warning = read(path)
            except InvalidRequestError as error:
                yield _skipped(path, _reason(error)), size
                continue
            for document in documents:
                if document.id in first_seen:
                    note = (
                        f"comes again in {path_id(path)}, after {path_id(first_seen[document.id])}. Give it another id."
                    )
                    yield Ingested(id=document.id, status="skipped", note=note), size / len(documents)
                    continue
                first_seen[document.id] = path
                yield from collect(leave=(_LONG_IN_FLIGHT if len(document.text) > _LONG_CHARS else _IN_FLIGHT) - 1)
                pending[workers.submit(_store, put, document, warning)] = size / len(documents)
                warning = None  # Only a file's first document carries its warning.
        yield from collect(leave=0)
    finally:
        workers.shutdown(wait=False, cancel_futures=True)


def _store(put: Put, document: Document, warning: str | None) -> Ingested:
    try:
        return replace(put(document), note=warning)
    except InvalidRequestError as error:
        return Ingested(id=document.id, status="skipped", note=_reason(error))


def _read(path: Path, encoding: str | None) -> tuple[list[Document], str | None]:
    try:
        check_size(path.stat().st_size)
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableFileError(f"cannot be read: {error.strerror}.") from None
    if SUFFIXES.get(path.suffix.lower()) == "JSON" and (records := _records(data, encoding)):
        return records
    contents = read_file(path.name, data, encoding=encoding)
    metadata = {"filename": path_id(Path(path.name))}
    reading = Reading(encoding)
    reading.warn(contents.warning)
    if path.suffix.lower() in (".jsonl", ".ndjson") and next(read_records(data, Reading(encoding)), None) is None:
        reading.warn("It has comment lines, so it was stored as one text and not as records.")
    return [Document(path_id(path), contents.text, metadata, places=contents.places)], reading.warning


def _records(data: bytes, encoding: str | None) -> tuple[list[Document], str | None] | None:
    """Returns a document for each record, if the records have ids and texts as for POST /v1/documents.

    Otherwise it returns None, and the whole file becomes one document.
    """
    documents, blank = [], []
    reading = Reading(encoding)
    for record in read_records(data, reading):
        if not (isinstance(record, dict) and isinstance(record.get("id"), str)):
            return None
        if isinstance(record.get("text"), str) and record["text"].strip():
            documents.append(_record_document(record))
        else:
            blank.append(record["id"])
    if len(documents) < max(len(blank), 1):
        return None
    if blank:
        reading.warn(f"Records without text were left out: {reprlib.repr(blank)[1:-1]}.")
    return documents, reading.warning


def _record_document(record: dict[str, Any]) -> Document:
    document_id, text = record.pop("id"), record.pop("text")
    nested = record.pop("metadata") if isinstance(record.get("metadata"), dict) else {}
    try:
        return Document(document_id, text, record | nested)
    except InvalidRequestError as error:
        raise UnreadableFileError(f"has a faulty record, {reprlib.repr(document_id)}: {error}") from None


def path_id(path: Path) -> str:
    """Returns the absolute path, which is the same from any folder, so that a changed file replaces its older self."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _skipped(path: Path, note: str) -> Ingested:
    return Ingested(id=path_id(path), status="skipped", note=note)


def _reason(error: InvalidRequestError) -> str:
    return str(error) if isinstance(error, UnreadableFileError) else f"was refused: {error}"
