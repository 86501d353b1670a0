"""Makes the keys of the keyword index.

A chunk is listed under each of its terms, followed by a digit for how much the term weighs in it. A search can so read
the lists that matter most and leave the rest, however common its words are.
"""

from collections import Counter

TIERS = 8

# These are BM25's usual constants. The index cannot know the final mean length, so it assumes an English paragraph's.
K1, B = 1.2, 0.75
_TYPICAL_TERMS = 150


def saturation(count: int, length: int, mean_length: float) -> float:
    """Returns BM25's weight, from 0 to 1, for a term that occurs `count` times among `length` terms."""
    return count / (count + K1 * (1 - B + B * length / mean_length))


def keys_of_chunk(terms: str) -> list[str]:
    counts = Counter(terms.split())
    length = counts.total()
    tiers = {count: int(TIERS * saturation(count, length, _TYPICAL_TERMS)) for count in set(counts.values())}
    return [f"{term}{tiers[count]}" for term, count in counts.items()]


def keys_of_term(term: str) -> dict[str, float]:
    """Returns the term's key for each tier, with the term's weight in the chunks that are listed under it."""
    return {f"{term}{tier}": (tier + 0.5) / TIERS for tier in range(TIERS)}
