"""Randomness as a pure function, so that what a request samples depends on nothing else in the batch."""

from hashlib import blake2b
from struct import Struct

_KEY = Struct("<QQQ")


def uniform(seed: int, position: int, stream: int = 0) -> float:
    """Gives a number in [0, 1). Each `stream` gives another number for the same position."""
    digest = blake2b(_KEY.pack(int(seed) % 2**64, position, stream), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
