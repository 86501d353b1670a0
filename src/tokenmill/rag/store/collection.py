"""Narrows a store to one of its collections."""

from contextlib import AbstractContextManager

from tokenmill.rag.store.tables import Store, Tables
from tokenmill.types.caller import ANYONE, Caller


class CollectionStore:
    """Is a store whose transactions are all about one collection."""

    def __init__(self, whole: Store, name: str, caller: Caller = ANYONE) -> None:
        """Texts are embedded on behalf of `caller`."""
        self.whole, self.name, self.caller = whole, name, caller
        self.location, self.flag = whole.location, whole.flag

    def reading(self, *, nearest: bool = False) -> AbstractContextManager[Tables]:
        return self.whole.reading(self.name, nearest=nearest)

    def writing(self) -> AbstractContextManager[Tables]:
        return self.whole.writing(self.name)
