"""Runs telemetry's work beside the requests, in such a way that it can never harm one."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# This margin keeps a thread that wakes a little early from running its job twice in one second.
_PAST_THE_SECOND_S = 0.1

_logger = logging.getLogger(__name__)


def every_second(name: str, job: Callable[[], None], closing: threading.Event) -> threading.Thread:
    """Runs `job` just after each whole second of the clock, so that the samples of all replicas line up."""

    def run() -> None:
        while not closing.wait(1 + _PAST_THE_SECOND_S - time.time() % 1):
            with contained(name):
                job()

    thread = threading.Thread(target=run, name=f"tokenmill-{name}", daemon=True)
    thread.start()
    return thread


@contextmanager
def contained(part: str) -> Iterator[None]:
    """Logs an exception instead of raising it, so that a fault in one part reaches no other part and no request."""
    try:
        yield
    except Exception:
        _logger.exception("Telemetry failed in %s.", part)
