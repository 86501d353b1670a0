"""Chooses a file's reader, and runs it where it can do no harm."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import PurePath

from tokenmill.rag.places import Place, PlaceMark
from tokenmill.rag.readers.contents import MAX_FILE_BYTES, Contents, UnreadableFileError, check_length

READ_TIMEOUT_S = 300
_CHECK_EVERY_S = 0.1
_MAX_INLINE_BYTES = 2**18
_KINDS = {
    "text": (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc"),
    "HTML": (".html", ".htm", ".xhtml"),
    "CSV": (".csv", ".tsv"),
    "JSON": (".jsonl", ".ndjson", ".json"),
    "PDF": (".pdf",),
    "DOCX": (".docx",),
}
SUFFIXES = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes}


def is_known_kind(name: str) -> bool:
    return PurePath(name).suffix.lower() in SUFFIXES


def read_file(
    name: str, data: bytes, check_wanted: Callable[[], None] = lambda: None, *, encoding: str | None = None
) -> Contents:
    """Returns a file's text. Only the suffix of `name` matters.

    It raises UnreadableFileError, or whatever `check_wanted` raises to stop it.
    """
    check_size(len(data))
    kind = _kind(name, data)
    is_light = kind == "text" or (kind not in ("PDF", "DOCX") and len(data) <= _MAX_INLINE_BYTES)
    contents = read_kind(kind, data) if is_light else _read_in_child(kind, data, check_wanted)
    check_length(len(contents.text))
    if not contents.text.strip():
        raise UnreadableFileError("holds no text.")
    # JSON's escapes and a PDF's font tables can both spell half of a character.
    return Contents(contents.text.encode(errors="replace").decode(), contents.warning, contents.places)


def check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise UnreadableFileError(f"is larger than {MAX_FILE_BYTES >> 20} MiB. Split it.")
    if not num_bytes:
        raise UnreadableFileError("is empty.")


def read_kind(kind: str, data: bytes) -> Contents:
    from tokenmill.rag.readers import docx, html, plain, records, table

    try:
        if kind == "PDF":
            from tokenmill.rag.readers.pdf import read_pdf  # pypdf is slow to import.

            return read_pdf(data)
        readers = {"HTML": html.read_html, "CSV": table.read_table, "JSON": records.read_records}
        return {**readers, "DOCX": docx.read_docx, "text": plain.read_plain}[kind](data)
    except (UnreadableFileError, ImportError):
        raise
    except MemoryError:
        raise UnreadableFileError("needs too much memory to read. Split it.") from None
    except Exception as error:  # On a damaged file, a parser can fail in any way.
        raise UnreadableFileError(f"is corrupt, or is not {kind}: {str(error)[:200].rstrip('.')}.") from None


def _kind(name: str, data: bytes) -> str:
    if data.startswith(b"%PDF-"):
        return "PDF"
    if data.startswith(b"PK\x03\x04"):
        return "DOCX"
    return SUFFIXES.get(PurePath(name).suffix.lower(), "text")


def _read_in_child(kind: str, data: bytes, check_wanted: Callable[[], None]) -> Contents:
    """Runs the reader in a child process.

    There its Python loops do not hold the GIL that streams need, and its time and memory can be capped.
    """
    command = [sys.executable, "-P", "-m", "tokenmill.rag.readers.child", kind]
    deadline, pipe = time.monotonic() + READ_TIMEOUT_S, subprocess.PIPE
    # A thread talks to the child, because a `communicate` that has timed out once does not send the rest of its input.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as child, ThreadPoolExecutor(1) as talker:
        try:
            talk = talker.submit(child.communicate, data)
            while not talk.done():
                check_wanted()
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise UnreadableFileError(f"was not read within {READ_TIMEOUT_S} s. Split it.")
                wait([talk], min(left_s, _CHECK_EVERY_S))
        finally:
            child.kill()
    stdout, stderr = talk.result()
    if child.returncode:
        last_words = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnreadableFileError(f"stopped the {kind} reader: {last_words or f'exit status {child.returncode}'}.")
    reply = json.loads(stdout)
    if "problem" in reply:
        raise UnreadableFileError(reply["problem"])
    places = tuple(PlaceMark(start, Place.from_json(place)) for start, place in reply["places"])
    return Contents(reply["text"], reply["warning"], places)
