"""The server's keys: whose a secret is, and what its owner may use."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tokenmill.config.collections import DEFAULT_COLLECTION
from tokenmill.config.keys import ADMIN_KEY, ANONYMOUS, API_KEY, EVERY_COLLECTION, KeySettings, hash_of
from tokenmill.config.settings import ServerSettings
from tokenmill.types.caller import Caller


@dataclass(frozen=True)
class Key:
    """What a request is entitled to. It is looked up once, so a running request keeps what it started with."""

    caller: Caller
    sha256: str = field(default="", repr=False)
    is_admin: bool = False
    models: tuple[str, ...] | None = None  # None means every model.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    read_collections: tuple[str, ...] = (DEFAULT_COLLECTION,)
    write_collections: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.caller.name

    @property
    def is_named(self) -> bool:
        return self.name not in (ANONYMOUS, API_KEY, ADMIN_KEY)

    @property
    def has_limits(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute)

    def may_use(self, model_name: str) -> bool:
        return self.models is None or model_name in self.models

    def may_read(self, collection: str) -> bool:
        return self.may_write(collection) or not {collection, EVERY_COLLECTION}.isdisjoint(self.read_collections)

    def may_write(self, collection: str) -> bool:
        return self.is_admin or not {collection, EVERY_COLLECTION}.isdisjoint(self.write_collections)


# A server that needs no key gives this to those who send none, or an unknown one. Only local ones reach documents.
NO_KEY = Key(Caller(ANONYMOUS), read_collections=(EVERY_COLLECTION,))


class KeyTable:
    """Any thread may look a key up while another replaces the named ones."""

    def __init__(self, settings: ServerSettings) -> None:
        self._from_flags = _flag_keys(API_KEY, settings.api_keys, is_admin=not settings.admin_keys)
        self._from_flags |= _flag_keys(ADMIN_KEY, settings.admin_keys, is_admin=True)
        self._by_hash: Mapping[str, Key] = {}
        self._needs_key = bool(settings.api_keys)
        self.replace(settings.keys)

    def replace(self, keys: Iterable[KeySettings]) -> None:
        """Puts these named keys in place of the present ones. What a key has used so far still counts against it.

        A server that has had a key goes on asking for one, so that revoking the last does not open it to everyone.
        """
        named = {key.sha256.lower(): _named_key(key) for key in keys}
        self._by_hash = named | self._from_flags
        self._needs_key |= bool(named)

    def find(self, secrets: Iterable[bytes]) -> Key | None:
        """Gives the key of the first known secret, or None if the server needs one and has been shown none.

        Only hashes are compared, so the time that this takes says nothing about any secret.
        """
        keys = (self._by_hash.get(hash_of(secret)) for secret in secrets)
        return next(filter(None, keys), None if self._needs_key else NO_KEY)


def _flag_keys(name: str, secrets: Iterable[str], *, is_admin: bool) -> dict[str, Key]:
    hashes = (hash_of(secret.encode()) for secret in secrets)
    return {sha256: Key(Caller(name), sha256, is_admin) for sha256 in hashes}


def _named_key(settings: KeySettings) -> Key:
    owner = f"group {settings.group}" if settings.group else f"key {settings.name}"
    return Key(
        Caller(settings.name, settings.priority, hashlib.sha256(owner.encode()).digest()),
        settings.sha256.lower(),
        models=settings.models,
        requests_per_minute=settings.requests_per_minute,
        tokens_per_minute=settings.tokens_per_minute,
        read_collections=settings.read_collections,
        write_collections=settings.write_collections,
    )
