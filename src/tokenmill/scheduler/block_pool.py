"""The blocks of a KV pool: in use, kept for the prefix cache, or free."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}  # block in use -> how many sequences hold it
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached blocks that nobody holds, the stalest first
        self._free: list[int] = []  # reused before untouched ones, whose pages cost nothing yet
        self._touched = 0
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._users)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def num_available(self) -> int:
        return self.size - len(self._users)

    def is_used(self, block: int) -> bool:
        return block in self._users

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._touched < self.size:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block to later prompts, unless an equal one is on offer already."""
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hashes[block] = block_hash

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Take blocks that are in use out of the prefix cache."""
        for block in blocks:
            if block in self._hashes:
                del self._by_hash[self._hashes.pop(block)]

    def release(self, blocks: Reversible[int]) -> None:
        # Last to first, so that a prefix's tail is evicted before its head, without which the tail is useless.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._free.append(block)
