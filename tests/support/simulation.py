"""The real scheduler and cache manager on a fake backend, whose blocks remember the prefix that was computed into them.

The backend reads only what a real one is given: the copies, and the batch.
"""

from collections import Counter
from copy import deepcopy

from tokenmill.cache import CacheManager
from tokenmill.ops.cache import BLOCK_TOKENS, JOURNAL_TOKENS, NO_BLOCK, CacheGroup, PoolSizes, blocks_for
from tokenmill.runner.steps import SamplingMetadata, to_batch
from tokenmill.scheduler import Scheduler, Sequence

FULL = CacheGroup(kind="full")
RECURRENT = CacheGroup(kind="recurrent")


def window(tokens):
    return CacheGroup(kind="window", window=tokens)


def cache_of(blocks, swap_blocks=0, others=(), has_encoder=False):
    """A full group has `blocks`, unless that is None. `others` are further groups, each with its number of blocks."""
    groups, sizes = zip(*([] if blocks is None else [(FULL, blocks)]), *others, strict=True)
    tokens = (blocks or 16) * BLOCK_TOKENS
    pools = PoolSizes(dtype="F32", tokens=tokens, blocks=sizes, swap_blocks=(swap_blocks,) * len(groups))
    return CacheManager(groups, pools, has_encoder=has_encoder), tokens


def prefixes(source, tokens, cache_salt):
    """Entry n stands for all that the first n tokens depend on, and for those who may read them."""
    found = [hash((*source, cache_salt))]
    for token in tokens:
        found.append(hash((found[-1], token)))
    return found


def next_token(tokens):
    return sum(tokens) % 3


class Simulation:
    def __init__(self, blocks, swap_blocks=0, max_running=8, others=(), has_encoder=False, draft=(0, 0)):
        """`draft` gives how many tokens each decoding step guesses, and how many of them are right."""
        self.cache, self._tokens = cache_of(blocks, swap_blocks, others, has_encoder)
        self.scheduler = Scheduler(self.cache, max_running)
        self.pool, self.swap_pool = self.cache.pools[0].main, self.cache.pools[0].swap
        self.max_running, self._draft = max_running, draft
        self.blocks, self.swapped, self.limits = {}, {}, {}  # The keys of the first two are a group and a block.

    def add(self, prompt, new_tokens, source=(), **options):
        sequence = Sequence(prompt, source, **options)
        self.limits[sequence] = min(len(prompt) + new_tokens, self._tokens - blocks_for(len(source)) * BLOCK_TOKENS)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence, **options):
        del self.limits[sequence]
        self.scheduler.remove(sequence, **options)

    def step(self, budget=64, **options):
        """Gives how many pending tokens each sequence has computed."""
        has_encoded = self._encode_an_image()
        step = self.scheduler.schedule(budget, **options)
        uncut = [c.num_tokens for c in step.chunks if c.sequence.computed + c.num_tokens == c.sequence.least_end]
        assert step.prefill_tokens <= budget or step.prefill_tokens in uncut
        is_for_images = has_encoded or any(each.images for each in (*step.admitted, *self.scheduler.waiting))
        assert step.chunks or is_for_images or not self.limits, "work is left, but nothing was scheduled"
        assert step.source_tokens <= budget or len(step.sources) == 1
        assert len({chunk.sequence for chunk in step.chunks}) == len(step.chunks)
        for route, group, source, target in step.copies:
            content = (self.swapped if route == "swap_in" else self.blocks)[group, source]
            (self.swapped if route == "swap_out" else self.blocks)[group, target] = deepcopy(content)
        for sequence in step.sources:
            for block in self.cache.source_blocks(sequence.allocation):
                self.blocks[0, block] = [tuple(sequence.source)] * BLOCK_TOKENS
        for chunk in step.chunks:
            assert 0 < chunk.num_tokens <= chunk.sequence.pending
            chunk.draft = self._guess(chunk.sequence) if chunk.sequence.is_decoding else ()
        if step.chunks:
            self._compute(step, to_batch(self.cache, step, SamplingMetadata()))
        self.scheduler.commit(step)
        for chunk in step.chunks:
            if not chunk.sequence.pending:
                self._sample(chunk.sequence, chunk.draft)
        self._audit()
        return {chunk.sequence: chunk.num_tokens for chunk in step.chunks}

    def drain(self, budget=64):
        for _ in range(10_000):
            if not self.limits:
                return
            self.step(budget)
        raise AssertionError("the sequences never finish")

    def answer(self, prompt, new_tokens=1, **options):
        sequence = self.add(prompt, new_tokens, **options)
        self.drain()
        return sequence

    def _encode_an_image(self):
        """Like the engine, it keeps only the features that a sequence needs next."""
        for sequence in self.scheduler.running:
            sequence.encoded = {image.key for image in sequence.next_images if image.key in sequence.encoded}
        for sequence in self.scheduler.awaiting_images():
            sequence.encoded.add(next(each.key for each in sequence.next_images if each.key not in sequence.encoded))
            return True
        return False

    def _guess(self, sequence):
        (length, right), tokens = self._draft, list(sequence.tokens)
        length = min(length, self.limits[sequence] - len(tokens) - 1)
        for index in range(self.scheduler.room_for_draft(sequence, length) if length > 0 else 0):
            tokens.append(next_token(tokens) if index < right else 9)
        return tuple(tokens[len(sequence.tokens) :])

    def _sample(self, sequence, draft):
        for guess in (*draft, None):
            token = next_token(sequence.tokens)
            sequence.append(token, is_computed=token == guess)
            if len(sequence.tokens) >= self.limits[sequence]:
                return self.remove(sequence)
            if token != guess:
                return None
        return None

    def _compute(self, step, batch):
        for index, chunk in enumerate(step.chunks):
            sequence, (first, count, start) = chunk.sequence, batch.chunks[index].tolist()
            tokens = [*sequence.tokens, *chunk.draft]
            for image, run in ((each, run) for each in sequence.images for run in each.runs):
                tokens[run.start : run.stop] = [image.key] * len(run)
                assert image.key in sequence.encoded or not (run.start < first + count and first < run.stop)
                assert not (image.looks_ahead and run.start < first + count < run.stop), "an image is cut"
            right = prefixes(sequence.source, tokens, sequence.caller.cache_salt)
            if sequence.source:
                length, source_start = batch.sources[index]
                for block in batch.block_table[0, source_start : source_start + blocks_for(length)]:
                    assert self.blocks[0, block] == [tuple(sequence.source)] * BLOCK_TOKENS, "it is another's source"
            for pools in self.cache.pools:
                table = batch.block_table[pools.index, start:].tolist()
                if pools.group.kind == "recurrent":
                    self._recur(pools.index, table, first, first + count, right, *batch.states[index].tolist())
                else:
                    self._attend(pools, table, first, first + count, right)

    def _attend(self, pools, table, first, end, right):
        for position in range(max(0, first + 1 - pools.group.window) if pools.group.window else 0, end):
            block = table[position // BLOCK_TOKENS]
            assert pools.main.is_used(block)
            slots = self.blocks.setdefault((pools.index, block), [None] * BLOCK_TOKENS)
            if position >= first:
                slots[position % BLOCK_TOKENS] = right[position + 1]
            assert slots[position % BLOCK_TOKENS] == right[position + 1], "attention would read another's keys"

    def _recur(self, group, table, first, end, right, block, settled, to_settle):
        state = self.blocks[group, block] if settled else {"prefix": right[0], "journal": {}}
        assert state["prefix"] == right[settled], "the recurrence would start from another's state"
        for position in range(settled, first):
            assert state["journal"][position % JOURNAL_TOKENS] == right[position + 1], "an accepted token is lost"
        assert end - to_settle <= JOURNAL_TOKENS
        journal = {position % JOURNAL_TOKENS: right[position + 1] for position in range(to_settle, end)}
        self.blocks[group, block] = {"prefix": right[to_settle], "journal": journal}
        for entry in range(settled // BLOCK_TOKENS, to_settle // BLOCK_TOKENS):
            if table[entry] != NO_BLOCK:
                self.blocks[group, table[entry]] = {"prefix": right[(entry + 1) * BLOCK_TOKENS], "journal": {}}

    def _audit(self):
        scheduler, allocations = self.scheduler, [each.allocation for each in self.limits]
        assert Counter([*scheduler.running, *scheduler.waiting]) == Counter(list(self.limits))
        assert len(scheduler.running) <= self.max_running
        assert self.cache.num_swapped == sum(bool(each.swapped_tokens) for each in allocations)
        for pools in self.cache.pools:
            tables = [table for each in allocations for kind, table in each.tables.items() if kind.pools is pools]
            held = {block for table in tables for block in (*table.blocks, *table.snapshots.values())} - {NO_BLOCK}
            assert pools.main.num_used == len(held)
            assert pools.swap.num_used == sum(len(table.swapped) for table in tables)
            assert pools.main.num_used + pools.main.num_idle <= pools.main.size
