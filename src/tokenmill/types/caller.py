"""Whom a request is made for, as far as the engine needs to know."""

from dataclasses import dataclass
from typing import Literal

Priority = Literal["interactive", "batch"]
PRIORITIES: tuple[Priority, ...] = ("interactive", "batch")


@dataclass(frozen=True, slots=True)
class Caller:
    """The default stands for the Python API, the commands, and the clients of a server without keys."""

    name: str = ""  # Callers of one priority get equal shares of the engine. On a server this is the key's name.
    priority: Priority = "interactive"
    # What one caller has sent is reused only for callers with the same salt. It has at most 64 bytes.
    cache_salt: bytes = b""


ANYONE = Caller()
