"""Where a partition by tensor cuts: which heads, rows and columns each rank of a group takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from tokenmill.errors import SettingsError


@dataclass(frozen=True)
class Heads:
    queries: range
    keys: range


def split(length: int, group_size: int, block: int = 1) -> list[range]:
    """Nearly even spans, cut between blocks if there is a block for everyone."""
    blocks = -(-length // block)
    if blocks < group_size and block > 1:
        return split(length, group_size)
    cuts = [min(length, blocks * rank // group_size * block) for rank in range(group_size + 1)]
    return [range(*pair) for pair in pairwise(cuts)]


def split_heads(heads: int, kv_heads: int, group_size: int) -> list[Heads]:
    """Queries stay with their KV head. If those are too few, ranks share one and divide its queries."""
    if heads < group_size:
        raise SettingsError(f"it has {heads} attention heads, too few for a group of {group_size}. Use smaller groups.")
    sharing = heads // kv_heads
    if kv_heads >= group_size:
        return [Heads(scaled(keys, sharing), keys) for keys in split(kv_heads, group_size)]
    return [
        Heads(range(key * sharing + queries.start, key * sharing + queries.stop), range(key, key + 1))
        for key, holders in enumerate(split(group_size, kv_heads))
        for queries in split(sharing, len(holders))
    ]


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def widened(span: range, block: int, length: int) -> range:
    """To the borders of the blocks that it touches."""
    return range(span.start // block * block, min(length, -(-span.stop // block) * block))


def split_recurrent_heads(key_heads: Sequence[int], group_size: int) -> list[Heads]:
    """`key_heads` names the key head of each head. Ranks whose heads read the same key head both hold it."""
    if len(key_heads) < group_size:
        raise SettingsError(
            f"it has {len(key_heads)} recurrent heads, too few for a group of {group_size}. Use smaller groups."
        )
    read = ((span, key_heads[span.start : span.stop]) for span in split(len(key_heads), group_size))
    return [Heads(span, range(min(keys), max(keys) + 1)) for span, keys in read]
