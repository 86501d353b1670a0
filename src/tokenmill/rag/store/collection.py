"""Narrows a store to one of its collections."""

from contextlib import AbstractContextManager

from tokenmill.rag.store.tables import Store, Tables


class CollectionStore:
    """Is a store whose transactions are all about one collection."""

    def __init__(self, whole: Store, name: str, cache_salt: bytes = b"") -> None:
        """Vectors that are not stored are reused only within one collection and one `cache_salt`."""
        self.whole, self.name, self.cache_salt = whole, name, cache_salt
        self.location, self.flag = whole.location, whole.flag

    def reading(self, *, nearest: bool = False) -> AbstractContextManager[Tables]:
        return self.whole.reading(self.name, nearest=nearest)

    def writing(self) -> AbstractContextManager[Tables]:
        return self.whole.writing(self.name)
