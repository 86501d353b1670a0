"""How a model's cache is divided, in the terms that the cache manager and every backend agree on.

Layers that keep the same kind and size of cache form a group, and each group has a pool of blocks. A block of an
attention group holds the keys and values of 16 tokens, for all of the group's layers. A block of the recurrent group
holds the whole state of one sequence.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

BLOCK_TOKENS = 16
NO_BLOCK = -1  # This stands in a block table wherever the sequence holds no block.
# A recurrent state cannot be rewound, so it keeps the inputs of this many drafted tokens beside it until they are sure.
JOURNAL_TOKENS = 8

GroupKind = Literal["full", "window", "recurrent"]


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """A shard has all of the model's groups, in the same order, but each with only the shard's own layers and heads."""

    kind: GroupKind
    layers: tuple[int, ...] = ()
    kv_heads: int = 0
    head_dim: int = 0
    window: int = 0  # A window group's queries see this many tokens, their own included.
    state_floats: int = 0  # A recurrent group keeps this many for each layer.

    def first_block_seen(self, position: int) -> int:
        """Gives the place in a block table of the earliest key that a query at this position attends to."""
        return max(0, position + 1 - self.window) // BLOCK_TOKENS if self.window else 0


@dataclass(frozen=True, kw_only=True)
class PoolSizes:
    dtype: str  # This is the type of keys and values. A recurrent state is always float32.
    tokens: int  # This is what --kv-cache-tokens gives: the length of all sequences together that the pools are for.
    blocks: tuple[int, ...]  # There is an entry for each group, here and in `swap_blocks`.
    swap_blocks: tuple[int, ...]
    host_layers: frozenset[int] = frozenset()  # On a GPU, these layers keep their blocks in the host's memory.


class BlockCopy(NamedTuple):
    """Copies one block of a group to the swap pool, back from it, or within the group's own pool."""

    route: Literal["swap_out", "swap_in", "clone"]
    group: int
    source: int
    target: int
