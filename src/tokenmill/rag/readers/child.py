"""Reads one file from standard input, in a process of its own, and writes the result as JSON."""

import json
import os
import resource
import sys
from contextlib import suppress
from dataclasses import asdict

from tokenmill.rag.readers.contents import Reading, UnreadableFileError
from tokenmill.rag.readers.kinds import read_kind
from tokenmill.rag.readers.limits import MAX_MEMORY_BYTES, READ_TIMEOUT_S


def main(kind: str, encoding: str) -> None:
    # Some readers import NumPy, whose buffers for each core would count against the limit on memory.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.nice(5)
    # The limit on processor time ends a child whose parent was killed.
    for limit, value in ((resource.RLIMIT_DATA, MAX_MEMORY_BYTES), (resource.RLIMIT_CPU, READ_TIMEOUT_S)):
        with suppress(ValueError, OSError):  # This fails if the system's own limit is lower already.
            resource.setrlimit(limit, (value, value))
    try:
        reply = asdict(read_kind(kind, sys.stdin.buffer.read(), Reading(encoding or None)))
    except UnreadableFileError as error:
        reply = {"problem": str(error)}
    sys.stdout.write(json.dumps(reply))


if __name__ == "__main__":
    main(*sys.argv[1:])
