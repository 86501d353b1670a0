"""What a cached prefix is called. The same key names a block in a pool and, with the model's salt, a file on disk."""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.types.request import PromptImage


class BlockKeys:
    """Gives the key of each full block of a sequence, which stands for the block's tokens and all that came before.

    The hash is cryptographic, so no prompt can pose as another. It is keyed with the caller's salt, so callers with
    different salts have no block in common, in any tier. Keys are worked out when they are first asked for.

    All images of one size have the same tokens, so an image's own key joins the block in which it begins.
    """

    __slots__ = ("_cache_salt", "_images", "_keys", "_tokens")

    def __init__(self, tokens: "array[int]", cache_salt: bytes = b"", images: Iterable[PromptImage] = ()) -> None:
        self._tokens, self._cache_salt = tokens, cache_salt
        self._images: dict[int, bytes] = {}
        for image in images:
            block = image.start // BLOCK_TOKENS
            self._images[block] = self._images.get(block, b"") + image.start.to_bytes(8, "little") + image.key
        self._keys: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        for next_index in range(len(self._keys), index + 1):
            tokens = self._tokens[next_index * BLOCK_TOKENS : (next_index + 1) * BLOCK_TOKENS]
            earlier = self._keys[-1] if self._keys else b""
            content = tokens.tobytes() + self._images.get(next_index, b"")
            self._keys.append(blake2b(earlier + content, digest_size=32, key=self._cache_salt).digest())
        return self._keys[index]

    def so_far(self) -> list[bytes]:
        """Gives every key that has been asked for, and those before it."""
        return list(self._keys)


def salted_key(salt: bytes, group: int, key: bytes) -> bytes:
    """Names a block outside its process. The salt stands for all that decides the block's bits, besides its tokens."""
    return blake2b(group.to_bytes(4, "little") + key, digest_size=32, key=salt).digest()
