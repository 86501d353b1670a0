"""Work that telemetry does beside the requests, and that must never harm one."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PAST_THE_SECOND_S = 0.1  # so that waking a little early cannot run a job twice in one second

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
    """A fault in one part of telemetry must reach neither the other parts nor a request."""
    try:
        yield
    except Exception:
        _logger.exception("Telemetry failed in %s.", part)
