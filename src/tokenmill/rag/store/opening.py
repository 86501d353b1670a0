"""Opens the store that the settings name."""

from contextlib import ExitStack
from pathlib import Path

from tokenmill.errors import SettingsError
from tokenmill.rag.store.migration import migrate
from tokenmill.rag.store.sqlite import FILE_NAME, SqliteStore
from tokenmill.rag.store.tables import Store


def open_store(url: str | None, data_dir: Path | None, *, create: bool = True) -> Store:
    """Opens PostgreSQL at `url` if there is one, else SQLite in `data_dir`, else SQLite in memory.

    Without `create`, the store must exist already, and an earlier format is migrated only if it is written to. So a
    backup can be taken while an earlier release still serves the store.
    """
    store = _open(url, data_dir, create)
    if create:
        with ExitStack() as on_failure:
            on_failure.callback(store.close)
            migrate(store)
            on_failure.pop_all()
    return store


def _open(url: str | None, data_dir: Path | None, create: bool) -> Store:
    if url is None:
        return SqliteStore(data_dir / FILE_NAME if data_dir else None, create=create)
    try:
        from tokenmill.rag.store.postgres import PostgresStore
    except ImportError as error:
        remedy = 'In the checkout of Tokenmill, run: pip install ".[cluster]"'
        raise SettingsError(f"PostgreSQL needs psycopg ({error}). {remedy}") from None
    return PostgresStore(url, create=create)
