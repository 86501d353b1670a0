"""How far a prompt can be resumed from what a cache holds of it."""

from collections.abc import Callable, Sequence

from tokenmill.cache.kind import CacheKind, Pools


def longest_prefix(kinds: Sequence[CacheKind], limit: int, has_block: Callable[[Pools, int], bool]) -> int:
    """Gives the most blocks, up to `limit`, after which every one of the kinds can resume."""
    length = limit
    while length:
        missing = (entry for kind in kinds for entry in kind.keys_to_resume(length) if not has_block(kind.pools, entry))
        if (first_missing := next(missing, None)) is None:
            break
        # Every shorter prefix that still includes the missing block would need it too.
        length = first_missing
    return length
