"""The keyword index's keys.

A chunk is listed under each of its terms, followed by a digit for how much the term weighs in it. A search can so read
the lists that matter most and leave the rest, however common its words are.
"""

from collections import Counter

TIERS = 8

# BM25's usual constants. The index cannot know the final mean length, and takes that of a paragraph of English.
K1, B = 1.2, 0.75
_TYPICAL_TERMS = 150


def saturation(count: int, length: int, mean_length: float) -> float:
    """BM25's weight for a term that occurs `count` times among `length`, from 0 to 1."""
    return count / (count + K1 * (1 - B + B * length / mean_length))


def keys_of_chunk(terms: str) -> list[str]:
    counts = Counter(terms.split())
    length = counts.total()
    tiers = {count: int(TIERS * saturation(count, length, _TYPICAL_TERMS)) for count in set(counts.values())}
    return [f"{term}{tiers[count]}" for term, count in counts.items()]


def keys_of_term(term: str) -> dict[str, float]:
    """Each with the term's weight in the chunks that it lists."""
    return {f"{term}{tier}": (tier + 0.5) / TIERS for tier in range(TIERS)}
