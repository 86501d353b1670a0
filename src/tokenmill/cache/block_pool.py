"""The blocks of one pool. Each is in use, or idle and kept for the prefix cache, or free."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users: dict[int, int] = {}  # This counts the sequences that hold each block in use.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The block that will be evicted next comes first.
        self._free: list[int] = []  # These are reused before untouched blocks, whose pages cost nothing yet.
        self._touched = 0
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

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

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def allocate(self) -> int:
        """Evicts an idle block if none is free. The caller has checked that one is available."""
        if self._free:
            block = self._free.pop()
        elif self._touched < self.size:
            block, self._touched = self._touched, self._touched + 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._users[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._users[block] = self._users.get(block, 0) + 1

    def publish(self, block: int, key: bytes) -> bool:
        """Offers a full block to later prompts. Gives False if an equal one is on offer already."""
        if key in self._by_key:
            return False
        self._by_key[key], self._keys[block] = block, key
        return True

    def withdraw(self, key: bytes) -> None:
        """Takes a block out of the prefix cache, if it is there."""
        if (block := self._by_key.pop(key, None)) is None:
            return
        del self._keys[block]
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)

    def release(self, block: int, *, evict_first: bool = False) -> None:
        """`evict_first` says that a later prompt is unlikely to need this block, so it should displace no other."""
        self._users[block] -= 1
        if self._users[block]:
            return
        del self._users[block]
        if block in self._keys:
            self._idle[block] = None
            self._idle.move_to_end(block, last=not evict_first)
        else:
            self._free.append(block)

    def reorder(self, key: bytes, *, evict_first: bool) -> None:
        """Makes the block with this key, if it is idle, the first or the last to be evicted."""
        if (block := self._by_key.get(key)) is not None and block in self._idle:
            self._idle.move_to_end(block, last=not evict_first)
