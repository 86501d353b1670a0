"""Says what a load test needs of the server that it tests, which may be a real one or a simulated one."""

from dataclasses import dataclass, field
from typing import Protocol

from tokenmill.bench.results import Notice, Prediction, Record, ServerFacts, ServerView
from tokenmill.bench.settings import BenchSettings
from tokenmill.bench.workload.plan import Traffic
from tokenmill.bench.workload.prompt import Prompt


@dataclass(frozen=True)
class Prepared:
    traffic: Traffic
    server: ServerFacts
    warnings: list[Notice] = field(default_factory=list)
    prediction: Prediction | None = None


class Server(Protocol):
    """The load test waits only through asyncio, so a simulated server can bring an event loop with its own clock."""

    @property
    def simulated(self) -> bool:
        """A simulated clock is never late, so the load tester's own lag is then not watched."""

    def now(self) -> float:
        """Reads, in seconds, a clock that keeps pace with the event loop's."""

    async def prepare(self, settings: BenchSettings, seed: int) -> Prepared:
        """Does all that comes before the first request of the load."""

    async def send(
        self, prompt: Prompt, origin: float = 0.0, *, user: int | None = None, due_s: float | None = None
    ) -> Record:
        """Sends a prompt, and records a failure instead of raising it. Times count from `origin`, a past `now`."""

    async def mark(self) -> float | None:
        """Returns the moment for `view_since`, or None if the server gives no account of itself."""

    async def view_since(self, mark: float) -> ServerView | None: ...

    def close(self) -> None: ...
