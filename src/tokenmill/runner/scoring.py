"""Runs a whole text through a runner that no engine is using."""

from collections.abc import Iterator, Sequence

from tokenmill import scheduler
from tokenmill.cache import CacheManager
from tokenmill.ops.backend import ModelRunner
from tokenmill.ops.batch import Samples
from tokenmill.runner.steps import SamplingMetadata, scoring, to_batch

_CHUNK_TOKENS = 128  # This is kept small, because each scored token needs a row of logits.


def score(
    runner: ModelRunner, cache: CacheManager, token_ids: Sequence[int], first_scored: int = 1, keep_logits: bool = False
) -> Iterator[Samples]:
    """Gives the log-probability of each token from `first_scored` on, after those before it, a chunk at a time."""
    sequence = scheduler.Sequence(token_ids, is_scored=True, is_shared=False)
    sequence.scored, allocation, end = first_scored - 1, sequence.allocation, len(token_ids) - 1
    cache.admit(allocation, 0, end, [])
    try:
        while (start := sequence.computed) < end:
            count = cache.allocate(allocation, min(start + _CHUNK_TOKENS, end)) - start
            rows = [scoring(token_ids[position + 1]) for position in sequence.scored_positions(count)]
            step = scheduler.Step([scheduler.Chunk(sequence, count)])
            yield runner.run(to_batch(cache, step, SamplingMetadata(rows, keep_logits=keep_logits)))
            sequence.computed += count
            cache.commit(allocation, sequence.computed, end)
    finally:
        cache.release(allocation)
