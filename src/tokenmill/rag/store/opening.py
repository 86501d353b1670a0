"""Opens the store that the settings name."""

from pathlib import Path

from tokenmill.errors import SettingsError
from tokenmill.rag.store.sqlite import FILE_NAME, SqliteStore
from tokenmill.rag.store.tables import Store


def open_store(url: str | None, data_dir: Path | None, *, create: bool = True) -> Store:
    """Opens PostgreSQL at `url` if there is one, else SQLite in `data_dir`, else SQLite in memory.

    Without `create`, the store must exist already.
    """
    if url is None:
        return SqliteStore(data_dir / FILE_NAME if data_dir else None, create=create)
    try:
        from tokenmill.rag.store.postgres import PostgresStore
    except ImportError as error:
        remedy = 'In the checkout of Tokenmill, run: pip install ".[cluster]"'
        raise SettingsError(f"PostgreSQL needs psycopg ({error}). {remedy}") from None
    return PostgresStore(url, create=create)
