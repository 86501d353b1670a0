"""Which running sequence gives way. In every list of sequences here, the oldest comes first."""

from collections import Counter

from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.shares import Shares

# A caller takes a place from an equal once it is this many tokens behind. Until then one may well come free.
_PATIENCE_TOKENS = 256


def victim_of_pressure(running: list[Sequence]) -> Sequence:
    """Gives the sequence that makes room when the running ones have no blocks left to grow."""
    return _least_needed(_batch(running) or running)


def victim_for(newcomer: Sequence, running: list[Sequence], shares: Shares) -> Sequence | None:
    """Gives the sequence whose place and blocks the newcomer may take, if there is one."""
    caller = newcomer.caller
    if caller.priority == "interactive" and not shares.batch.is_due and (batch := _batch(running)):
        return _least_needed(batch)
    equals = [sequence for sequence in running if sequence.caller.priority == caller.priority]
    places = Counter(sequence.caller.name for sequence in equals)

    def must_yield(sequence: Sequence) -> bool:
        is_outranked = newcomer.is_lead and not sequence.is_lead
        if sequence.caller.name == caller.name:
            return is_outranked
        # Its caller is left with no fewer places than the newcomer's, and so cannot take this one back.
        has_more = places[sequence.caller.name] > places[caller.name] + 1
        return has_more and (is_outranked or shares.served(sequence.caller) - shares.served(caller) >= _PATIENCE_TOKENS)

    yielding = [*filter(must_yield, equals)]
    return _least_needed(yielding) if yielding else None


def _batch(sequences: list[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if sequence.caller.priority == "batch"]


def _least_needed(sequences: list[Sequence]) -> Sequence:
    """Takes the caller that has the most of them, and of its sequences the newest follower or else the newest."""
    places = Counter(sequence.caller.name for sequence in sequences)
    return max(reversed(sequences), key=lambda sequence: (places[sequence.caller.name], not sequence.is_lead))
