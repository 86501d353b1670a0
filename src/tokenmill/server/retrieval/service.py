"""What the routes for documents share."""

import asyncio
from typing import TYPE_CHECKING

from starlette.requests import Request as RawRequest

from tokenmill.config.settings import Settings
from tokenmill.errors import OverloadedError
from tokenmill.rag.library import Library
from tokenmill.server.failures import HttpError
from tokenmill.server.retrieval import collections
from tokenmill.server.retrieval.changes import Changes
from tokenmill.server.retrieval.workers import Workers

if TYPE_CHECKING:
    from tokenmill.llm.host import ModelHost


class Retrieval:
    """Opens the store, which refuses a wrong embedder. The embedder itself is fetched and loaded on first use."""

    def __init__(self, host: "ModelHost", settings: Settings) -> None:
        self._host = host
        self.library = Library.open(settings.retrieval, settings.server.data_dir, lambda model: host.add(model))
        # Each kind of work has its own threads, so that a long ingest or summary never keeps a search waiting.
        self.changes = Changes()
        self.readers = Workers(4, "documents")
        self.searchers = Workers(8, "search")
        self.answerers = Workers(32, "answer")

    async def suffixes(self, raw: RawRequest) -> list[str]:
        """Gives what follows a model's name for each collection that has documents and that this client may read."""
        try:
            names = await asyncio.wrap_future(self.readers.submit(collections.readable, raw))
        except (HttpError, OverloadedError):
            return []
        return [collections.model_suffix(name) for name in names]

    def close(self) -> None:
        for workers in (self.changes.workers, self.readers, self.searchers, self.answerers):
            workers.shutdown(wait=False, cancel_futures=True)
        self.library.close()
