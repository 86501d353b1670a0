"""Where the two programs start, and how they end: with one message and an exit status, never a traceback."""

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
    with _ending_cleanly():  # also around the imports, which take long enough for a Ctrl-C
        from tokenmill.cli.programs import run_tokenmill

        run_tokenmill()


def inferflow_service() -> None:
    with _ending_cleanly():
        from tokenmill.cli.programs import run_inferflow_service

        run_inferflow_service()


@contextmanager
def _ending_cleanly() -> Iterator[None]:
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a closed input is an empty one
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
    except OSError as error:  # such as a full disk
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again, at exit, what could not be written
        sys.exit(f"Error: {error}")
