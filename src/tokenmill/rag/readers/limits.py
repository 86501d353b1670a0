"""Runs a file's reader within the limits on size, time and memory."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from tokenmill.rag.places import Place, PlaceMark
from tokenmill.rag.readers.contents import Contents, Reading, UnreadableFileError, check_size
from tokenmill.rag.readers.kinds import KINDS, kind_of, read_kind

READ_TIMEOUT_S = 300
MAX_MEMORY_BYTES = 2 * 2**30
_CHECK_EVERY_S = 0.1


def read_file(
    name: str, data: bytes, check_wanted: Callable[[], None] = lambda: None, *, encoding: str | None = None
) -> Contents:
    """Returns a file's text. `name` only tells its kind, and `encoding` is for text that is not Unicode.

    It raises UnreadableFileError, or whatever `check_wanted` raises to stop it.
    """
    check_size(len(data))
    kind = kind_of(name, data)
    if kind in KINDS and len(data) <= KINDS[kind].max_inline_bytes:
        return read_kind(kind, data, Reading(encoding))
    return _read_in_child(kind, data, encoding, check_wanted)


def _read_in_child(kind: str, data: bytes, encoding: str | None, check_wanted: Callable[[], None]) -> Contents:
    """Runs the reader in a child process.

    There its Python loops do not hold the GIL that streams need, and its time and memory can be capped.
    """
    command = [sys.executable, "-P", "-m", "tokenmill.rag.readers.child", kind, encoding or ""]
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
        if b"memory allocation of" in stderr:  # A library that is written in Rust ends the process with these words.
            raise UnreadableFileError("needs too much memory to read. Split it.")
        last_words = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UnreadableFileError(f"stopped its reader: {last_words or f'exit status {child.returncode}'}.")
    reply = json.loads(stdout)
    if "problem" in reply:
        raise UnreadableFileError(reply["problem"])
    places = tuple(PlaceMark(start, Place.from_json(place)) for start, place in reply["places"])
    return Contents(reply["text"], reply["warning"], places)
