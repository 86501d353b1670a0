"""Threads for the library's blocking calls, and what their failures mean over HTTP."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import ParamSpec, TypeVar

from tokenmill.errors import ModelError, OverloadedError, SettingsError
from tokenmill.rag.store.documents import DocumentNotFoundError
from tokenmill.rag.store.errors import StoreError, StoreFullError, WrongEmbedderError
from tokenmill.server.failures import HttpError

MAX_PENDING = 256

P = ParamSpec("P")
T = TypeVar("T")


class Workers(ThreadPoolExecutor):
    """Refuses work beyond a bound. A thread starts only when it is needed."""

    def __init__(self, threads: int, name: str) -> None:
        super().__init__(threads, f"tokenmill-{name}")
        self._places = threading.Semaphore(MAX_PENDING)

    def submit(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if not self._places.acquire(blocking=False):
            raise OverloadedError(f"{MAX_PENDING} requests are waiting for the documents already. Try again shortly.")
        future = super().submit(_with_statuses, partial(work, *args, **kwargs))
        future.add_done_callback(lambda _: self._places.release())
        return future


def _with_statuses(work: Callable[[], T]) -> T:
    try:
        return work()
    except DocumentNotFoundError as error:
        raise HttpError(404, "document_not_found", str(error), param=error.param) from None
    except StoreFullError as error:
        _log(str(error))
        raise HttpError(507, "store_full", str(error), "internal") from None
    except WrongEmbedderError as error:
        raise HttpError(409, "wrong_embedder", str(error), "internal") from None
    except StoreError as error:
        _log(str(error))
        raise HttpError(503, "store_unavailable", str(error), "internal") from None
    except (ModelError, SettingsError) as error:
        message = f"The embedder or the reranker did not load. {error}"
        raise HttpError(503, "model_unavailable", message, "internal") from None


def _log(message: str) -> None:
    """The operator must hear of a store that fails, but not again for each request."""
    _log_once(message, minute=int(time.monotonic() // 60))


@lru_cache(maxsize=32)
def _log_once(message: str, minute: int) -> None:
    logging.getLogger("tokenmill.server").error(message)
