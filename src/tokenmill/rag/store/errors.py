"""The ways in which a store fails. Whatever was being written is rolled back."""

from tokenmill.errors import RequestError


class StoreError(RequestError):
    """The store cannot be opened, read or written."""


class StoreFullError(StoreError):
    """Its disk is full."""


class WrongEmbedderError(StoreError):
    """Its vectors come from another model."""
