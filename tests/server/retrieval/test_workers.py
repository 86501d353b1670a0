import threading

import pytest

from tokenmill.errors import OverloadedError
from tokenmill.rag.store.errors import StoreError, StoreFullError, WrongEmbedderError
from tokenmill.server.retrieval.workers import MAX_PENDING, Workers


def test_work_beyond_the_bound_is_refused_until_there_is_room():
    release = threading.Event()
    with Workers(1, "test") as workers:
        pending = [workers.submit(release.wait) for _ in range(MAX_PENDING)]
        try:
            with pytest.raises(OverloadedError):
                workers.submit(int)
        finally:
            release.set()
        pending[-1].result()
        assert workers.submit(int, "7").result() == 7


@pytest.mark.parametrize(("kind", "status"), [(StoreFullError, 507), (WrongEmbedderError, 409), (StoreError, 503)])
def test_a_failure_of_the_store_keeps_its_message(kind, status):
    failure = kind("somewhere")

    def fail():
        raise failure

    with Workers(1, "test") as workers:
        error = workers.submit(fail).exception()
    assert (error.status, error.message) == (status, str(failure))
