"""Starts the two programs, and makes them end with one message and an exit status instead of a traceback."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import TokenmillError

EXIT_INTERRUPTED = 130

_OUT_OF_MEMORY = (
    "Out of memory. Try narrower --weights, or lower --kv-cache-tokens, --max-context or --max-concurrent; "
    "`tokenmill plan MODEL` shows what fits."
)


def main() -> None:
    with _ending_cleanly():  # This covers the imports too, which take long enough for a Ctrl-C.
        from tokenmill.cli.programs import run_tokenmill

        run_tokenmill()


def inferflow_service() -> None:
    with _ending_cleanly():
        from tokenmill.cli.programs import run_inferflow_service

        run_inferflow_service()


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # A closed input counts as an empty one.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the encoding lacks is spelt out, and a write that fails does so here rather than at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)
    except TokenmillError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit(f"Error: {_OUT_OF_MEMORY}")
    except OSError as error:  # A full disk is the usual cause.
        # Otherwise Python would try again at exit to write what could not be written.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(f"Error: {error}")
