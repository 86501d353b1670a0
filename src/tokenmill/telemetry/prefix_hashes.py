"""Describes a prompt by its length and hashes of its prefixes, which show what prompts share but not what they say.

The hashes are keyed with a secret that lives only in this process's memory, so whoever holds the history cannot test
a guess at a prompt. Prompts that went to different replicas, or lie on two sides of a restart, seem to share nothing.
"""

import secrets
from array import array
from collections.abc import Hashable, Sequence
from hashlib import blake2b

HASHED_BLOCK_TOKENS = 32

_LENGTH_BYTES = 4
_HASH_BYTES = 6  # Every reader of JSON holds an integer of this size exactly.
_SECRET = secrets.token_bytes(32)


def hash_prefixes(ids: Sequence[int], owner: Hashable) -> bytes | None:
    """Packs the prompt's length, and a hash of the prompt up to the end of each block. The last may be partial.

    Prompts of different owners share no hash, as they share no cache. Ids that no vocabulary has give None.
    """
    try:
        tokens = array("I", ids)
    except OverflowError:
        return None
    running = blake2b(hash(owner).to_bytes(8, "little", signed=True), digest_size=_HASH_BYTES, key=_SECRET)
    packed = bytearray(len(tokens).to_bytes(_LENGTH_BYTES, "little"))
    for start in range(0, len(tokens), HASHED_BLOCK_TOKENS):
        running.update(tokens[start : start + HASHED_BLOCK_TOKENS])
        packed += running.digest()
    return bytes(packed)


def unpack_prefix_hashes(packed: bytes) -> tuple[int, list[int]]:
    """Returns the prompt's length in tokens, and the hash of each block."""
    starts = range(_LENGTH_BYTES, len(packed), _HASH_BYTES)
    hashes = [int.from_bytes(packed[start : start + _HASH_BYTES], "little") for start in starts]
    return int.from_bytes(packed[:_LENGTH_BYTES], "little"), hashes
