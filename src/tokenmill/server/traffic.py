"""What the requests in flight share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tokenmill.server.relay import Relay


class Traffic:
    def __init__(self, worker_threads: int) -> None:
        self.workers = ThreadPoolExecutor(worker_threads, thread_name_prefix="tokenmill-request")
        self.relay = Relay()
        self.in_flight: dict[str, Callable[[], None]] = {}  # request id -> what stops its generation
        self.draining = False  # the server is shutting down and admits nothing new

    def stop_generating(self) -> None:
        for cancel in self.in_flight.values():
            cancel()
