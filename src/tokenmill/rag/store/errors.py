"""Defines the ways in which a store fails. Whatever was being written is rolled back."""

from tokenmill.errors import RequestError
from tokenmill.rag.store.records import FORMAT_VERSION


class StoreError(RequestError):
    """The store cannot be opened, read or written."""


class StoreFullError(StoreError):
    def __init__(self, location: str) -> None:
        super().__init__(
            f"The disk is full, or refuses to write more, at {location}. Nothing of this change was kept, and what "
            "was stored before is whole. Free some space and try again."
        )


class StoreBusyError(StoreError):
    def __init__(self, location: str) -> None:
        super().__init__(f"Another process has been writing to {location} for a long time. Try again later.")


class StoreDamagedError(StoreError):
    def __init__(self, location: str, cause: object) -> None:
        super().__init__(
            f"{location} is damaged, or not a document store ({cause}). Bring back a good backup with "
            "`tokenmill store restore`, into a new folder or database."
        )


class StoreGoneError(StoreError):
    def __init__(self, location: str, change: str) -> None:
        super().__init__(
            f"The documents in {location} are no longer there: {change} while the store was open, so a change to them "
            "would be lost. Put the files back, or restart the server to use what is there now."
        )


class NoStoreError(StoreError):
    def __init__(self, location: str) -> None:
        super().__init__(f"There is no document store in {location}. Name the server's own --data-dir or --store.")


class WrongEmbedderError(StoreError):
    """The store's vectors come from another model than the one that would embed the queries."""


def check_format(location: str, version: int) -> None:
    if version < 1:
        raise StoreDamagedError(location, "it states no format version")
    if version > FORMAT_VERSION:
        raise StoreError(
            f"The documents in {location} are in format {version}, and this Tokenmill reads format {FORMAT_VERSION}. "
            "Upgrade Tokenmill."
        )
