"""What the requests in flight share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokenmill.server.partings import RecentPrompts
from tokenmill.server.rate_limits import RateLimiter
from tokenmill.server.relay import Relay

_BULK_BYTES = 2**18  # A body of this size takes about a tenth of a second to tokenise.
_BULK_THREADS = 2
_IMAGE_THREADS = 2


class Traffic:
    def __init__(self, worker_threads: int) -> None:
        self.workers = ThreadPoolExecutor(worker_threads, thread_name_prefix="tokenmill-request")
        self._bulk_workers = ThreadPoolExecutor(min(worker_threads, _BULK_THREADS), thread_name_prefix="tokenmill-bulk")
        # Decoding may wait for memory, and no request of text should wait behind it.
        self.image_workers = ThreadPoolExecutor(_IMAGE_THREADS, thread_name_prefix="tokenmill-image")
        self.relay = Relay()
        self.rate_limiter = RateLimiter()
        self.recent_prompts = RecentPrompts()
        self.in_flight: dict[str, Callable[[], None]] = {}  # This maps a request's id to the function that stops it.
        self.draining = False  # The server is shutting down, and admits nothing new.

    def workers_for(self, body: bytes) -> ThreadPoolExecutor:
        """Large bodies have threads of their own, so they neither delay ordinary ones nor are all parsed at once."""
        return self._bulk_workers if len(body) > _BULK_BYTES else self.workers

    def close(self) -> None:
        for workers in (self.workers, self._bulk_workers, self.image_workers):
            workers.shutdown(wait=False, cancel_futures=True)

    def stop_generating(self) -> None:
        for cancel in self.in_flight.values():
            cancel()
