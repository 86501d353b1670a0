"""Defines a named key, which is one `[keys.NAME]` table of the settings file."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.config.collections import DEFAULT_COLLECTION, NAME_RULE, is_collection_name
from tokenmill.errors import SettingsError, quoted
from tokenmill.types.caller import PRIORITIES, Priority

# Requests that have no named key are counted under these names.
ANONYMOUS, API_KEY, ADMIN_KEY = "anonymous", "api-key", "admin-key"
MAX_PER_MINUTE = 10**12
EVERY_COLLECTION = "*"

# A name goes into log lines, metric labels and spreadsheets as it is.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_NAME_RULE = "up to 64 letters, digits and _ . @ -, beginning with a letter or a digit"


@dataclass(frozen=True, kw_only=True)
class KeySettings:
    name: str
    sha256: str = field(repr=False)  # This is the hash of the secret, in hex. The server never stores the secret.
    models: tuple[str, ...] | None = None  # These are served names. None means every model.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None  # Prompts and answers both count.
    priority: Priority = "interactive"
    group: str | None = None  # The keys of one group share cached prefixes.
    # These name collections of documents, and "*" stands for all. A key may also read those that it may write.
    read_collections: tuple[str, ...] = (DEFAULT_COLLECTION,)
    write_collections: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if problems := self._problems():
            raise SettingsError("\n".join(f"keys.{self.name}: {problem}" for problem in problems))

    def _problems(self) -> list[str]:
        problems = []
        if not _NAME.fullmatch(self.name):
            problems.append(f"a key's name must be {_NAME_RULE}.")
        if self.name in (ANONYMOUS, API_KEY, ADMIN_KEY):
            problems.append("the name is taken by requests that have no named key. Choose another.")
        # The value is not quoted, because it may be the secret itself.
        if not re.fullmatch("[0-9a-fA-F]{64}", self.sha256):
            problems.append("sha256 must be 64 hex digits. `tokenmill keys new NAME` prints a secret and its hash.")
        elif self.sha256.lower() == hash_of(b""):
            problems.append("sha256 is the hash of an empty secret. An unset shell variable is the usual cause.")
        for name in ("requests_per_minute", "tokens_per_minute"):
            if (limit := getattr(self, name)) is not None and not 1 <= limit <= MAX_PER_MINUTE:
                problems.append(f"{name} must lie between 1 and {MAX_PER_MINUTE}, not {limit}. Omit it for no limit.")
        if self.priority not in PRIORITIES:
            problems.append(f"priority must be {' or '.join(PRIORITIES)}, not {quoted(self.priority)}.")
        if self.group is not None and not _NAME.fullmatch(self.group):
            problems.append(f"group must be {_NAME_RULE}.")
        for name in ("read_collections", "write_collections"):
            for collection in getattr(self, name):
                if collection != EVERY_COLLECTION and not is_collection_name(collection):
                    problems.append(f"{name} has {quoted(collection)}, but a collection's name is {NAME_RULE}.")
        return problems


def hash_of(secret: bytes) -> str:
    """A fast hash is enough, because secrets are long and random, unlike passwords."""
    return hashlib.sha256(secret).hexdigest()


def clashes(keys: Sequence[KeySettings], other_secrets: Sequence[str]) -> list[str]:
    """Describes each key that could not be told from an earlier one, or from `--api-key` and `--admin-key`."""
    owners = {hash_of(secret.encode(errors="replace")): "--api-key or --admin-key" for secret in other_secrets}
    names: set[str] = set()
    problems = []
    for key in keys:
        if key.name in names:
            problems.append(f"keys.{key.name}: two keys have this name.")
        elif owner := owners.get(key.sha256.lower()):
            problems.append(f"keys.{key.name}: it has the same secret as {owner}. Give each key its own.")
        names.add(key.name)
        owners.setdefault(key.sha256.lower(), f"keys.{key.name}")
    return problems
