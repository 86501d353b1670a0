"""Continuous batching over a paged cache: first come, first served, and the newest gives way under pressure."""

from dataclasses import dataclass, field
from itertools import chain, islice

from tokenmill.ops.backend import BLOCK_TOKENS
from tokenmill.scheduler.block_pool import BlockPool
from tokenmill.scheduler.pacing import MAX_EXTRA_OUTPUTS, MIN_PREFILL_TOKENS
from tokenmill.scheduler.queue import WaitingQueue
from tokenmill.scheduler.sequence import Sequence

# A prompt may go ahead beside an earlier one that has this many times more left to do.
_OVERTAKING_RATIO = 4


@dataclass(slots=True)
class Step:
    """Swap out, swap in, encode the sources, then compute the chunks."""

    chunks: list[tuple[Sequence, int]] = field(default_factory=list)  # how many of its pending tokens
    prefill_tokens: int = 0
    sources: list[Sequence] = field(default_factory=list)  # whose source is to be encoded
    source_tokens: int = 0
    swap_out: list[tuple[int, int]] = field(default_factory=list)  # block, swap block
    swap_in: list[tuple[int, int]] = field(default_factory=list)  # swap block, block


class Scheduler:
    """The caller keeps every sequence short enough to fit the pool alone; then the oldest lead can always go on."""

    def __init__(self, blocks: int, swap_blocks: int, max_running: int, micro_batches: int = 1) -> None:
        """`micro_batches`: among how many steps in flight the decoding sequences are dealt out."""
        self.pool, self.swap_pool = BlockPool(blocks), BlockPool(swap_blocks)
        self.running: list[Sequence] = []  # the oldest first
        self.waiting = WaitingQueue()
        self.num_swapped = 0
        self.preemptions = self.swap_outs = self.prefix_queries = self.prefix_hits = 0
        self._max_running, self._micro_batches = max_running, micro_batches
        self._steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence, *, poisoned: bool = False) -> None:
        """`poisoned`: its keys and values may not be finite, so no later prompt may reuse them."""
        self.waiting.forget(sequence)
        if sequence.blocks:
            self.running.remove(sequence)
        if poisoned:
            self.pool.withdraw(sequence.blocks)
        elif sequence.blocks:
            self._publish(sequence)
        self._release_blocks(sequence)
        self._release_swap_blocks(sequence)

    def backlog(self) -> list[Sequence]:
        """Those with a prompt to compute, and a place or the prospect of one."""
        newcomers = islice(self.waiting, self._max_running - len(self.running))
        return [
            sequence for sequence in chain(self.running, newcomers) if sequence.pending and not sequence.is_decoding
        ]

    def schedule(self, prefill_budget: int, fills_pipeline: bool = False) -> Step:
        """Every decoding sequence gets its token, and prompts and sources share the budget.

        `fills_pipeline`: no step is in flight, so this one leaves some of the prompts for those that will overlap it.
        """
        step = Step()
        under_pressure = self._grow_running(step)
        if not under_pressure:
            self._make_way_for_leads(step)
        step.chunks = [(sequence, 1) for sequence in self._next_decoding()]
        if fills_pipeline and self._micro_batches > 1:
            backlog = sum(sequence.pending for sequence in self.backlog())
            prefill_budget = min(prefill_budget, max(MIN_PREFILL_TOKENS, backlog // self._micro_batches))
        prompts = [sequence for sequence in self.running if sequence.pending and not sequence.is_decoding]
        while self.waiting and not under_pressure and len(self.running) < self._max_running:
            newcomer = next(iter(self.waiting))
            if newcomer.awaited:  # preempted while its token was being drawn
                break
            ahead = [*filter(self.waiting.is_lead, prompts)] if self.waiting.is_lead(newcomer) else prompts
            has_room = sum(sequence.pending for sequence in ahead) < prefill_budget
            # A source cannot be cut, so a step's first is taken whatever its length.
            source_fits = not step.sources or step.source_tokens + len(newcomer.source) <= prefill_budget
            if not (source_fits and (has_room or _overtakes(newcomer, ahead)) and self._admit(newcomer, step)):
                break
            if newcomer.is_decoding:
                step.chunks.append((newcomer, 1))
            else:
                prompts.append(newcomer)
        prompts.sort(key=lambda sequence: not self.waiting.is_lead(sequence))
        self._share_budget(prompts, prefill_budget - min(step.source_tokens, prefill_budget // 2), step)
        return step

    def attach_draft(self, sequence: Sequence, draft: list[int]) -> None:
        """As much of it as there is room for. A guess is no reason for anyone to give way."""
        missing = sequence.blocks_holding(len(sequence.tokens) + len(draft)) - len(sequence.blocks)
        if missing + len(self.running) <= self.pool.num_available:
            sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        sequence.draft = draft[: (len(sequence.blocks) - sequence.source_blocks) * BLOCK_TOKENS - len(sequence.tokens)]

    def commit(self, step: Step) -> None:
        """The step is launched. A sequence that has nothing pending waits until the caller appends its token."""
        self._steps += 1
        for sequence, count in step.chunks:
            sequence.computed += count
            sequence.scored = max(sequence.scored, sequence.computed)
            sequence.draft, sequence.last_step = [], self._steps
            self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        # Keys that depend on a source are of no use to another sequence that has the same tokens.
        while not sequence.source and sequence.published < min(sequence.computed, sequence.known) // BLOCK_TOKENS:
            self.pool.publish(sequence.blocks[sequence.published], sequence.block_hash(sequence.published))
            sequence.published += 1

    def _next_decoding(self) -> list[Sequence]:
        ready = [sequence for sequence in self.running if sequence.is_decoding]
        if self._micro_batches == 1:
            return ready
        # Those who have waited longest, or the oldest could take every place.
        in_flight = sum(not sequence.pending for sequence in self.running)
        ready.sort(key=lambda sequence: sequence.last_step)
        return ready[: -(-(len(ready) + in_flight) // self._micro_batches)]

    def _grow_running(self, step: Step) -> bool:
        """Give each sequence a slot for its newest token. True if any had to give way."""
        before = len(self.running)
        for sequence in list(self.running):
            if (len(sequence.blocks) - sequence.source_blocks) * BLOCK_TOKENS >= len(sequence.tokens):
                continue
            while sequence.blocks and not self.pool.num_available:
                self._preempt(self._newest_follower() or self.running[-1], step)
            if sequence.blocks:
                sequence.blocks.append(self.pool.allocate())
        return len(self.running) < before

    def _make_way_for_leads(self, step: Step) -> None:
        """Takes places and blocks from requests' further sequences, for the request that is next in line."""
        if not self.waiting or not self.waiting.is_lead(lead := next(iter(self.waiting))):
            return
        while follower := self._newest_follower():
            if not self._fits(lead, self._cached_prefix(lead)):
                self._preempt(follower, step)
            elif len(self.running) >= self._max_running:
                # The cache is not short, so this counts as no preemption. The prefix cache keeps what it has computed.
                follower.computed = 0
                self._requeue(follower)
            else:
                return

    def _newest_follower(self) -> Sequence | None:
        return next((sequence for sequence in reversed(self.running) if not self.waiting.is_lead(sequence)), None)

    def _preempt(self, sequence: Sequence, step: Step) -> None:
        filled = sequence.blocks[: sequence.blocks_holding(sequence.computed)]
        if 0 < len(filled) <= self.swap_pool.num_available:
            sequence.swap_blocks = [self.swap_pool.allocate() for _ in filled]
            step.swap_out += zip(filled, sequence.swap_blocks, strict=True)
            self.num_swapped += 1
            self.swap_outs += 1
        else:
            sequence.computed = 0
        sequence.preemptions += 1
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        self._release_blocks(sequence)
        self.running.remove(sequence)
        self.waiting.put_back(sequence)

    def _fits(self, sequence: Sequence, hits: list[int]) -> bool:
        fresh = sequence.blocks_holding(len(sequence.tokens)) - len(hits)
        revived = sum(not self.pool.is_used(block) for block in hits)
        # One spare block for each running sequence keeps the newcomer from being thrown out at once.
        return fresh + revived + len(self.running) <= self.pool.num_available

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Reserve blocks for all its known tokens, so that a half-computed prompt never starves for more."""
        hits = self._cached_prefix(sequence)
        if not self._fits(sequence, hits):
            return False
        fresh = sequence.blocks_holding(len(sequence.tokens)) - len(hits)
        for block in hits:
            self.pool.share(block)
        sequence.blocks.extend(hits + [self.pool.allocate() for _ in range(fresh)])
        step.swap_in += zip(sequence.swap_blocks[len(hits) :], sequence.blocks[len(hits) :], strict=False)
        if sequence.source and not sequence.swap_blocks:
            step.sources.append(sequence)
            step.source_tokens += len(sequence.source)
        self._release_swap_blocks(sequence)
        sequence.published = len(hits)
        sequence.computed = max(sequence.computed, len(hits) * BLOCK_TOKENS)
        if not sequence.was_admitted and not sequence.source:
            sequence.cached_tokens = sequence.computed
            self.prefix_queries += sequence.prompt_length
            self.prefix_hits += sequence.cached_tokens
        sequence.was_admitted = True
        self.waiting.take(sequence)
        self.running.append(sequence)
        return True

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        """Never the block of a token whose logits are needed: it must be computed, and shared blocks are read-only."""
        hits: list[int] = []
        if sequence.source:
            return hits
        for index in range((sequence.scored if sequence.is_scoring else len(sequence.tokens) - 1) // BLOCK_TOKENS):
            if (block := self.pool.find(sequence.block_hash(index))) is None:
                break
            hits.append(block)
        return hits

    @staticmethod
    def _share_budget(prompts: list[Sequence], budget: int, step: Step) -> None:
        """In order, except that much shorter prompts get up to half, so that a long one does not hold them up."""
        scoring_budget = MAX_EXTRA_OUTPUTS
        for index, sequence in enumerate(prompts):
            short = sum(other.pending for other in prompts[index + 1 :] if _overtakes(other, [sequence]))
            left = budget - step.prefill_tokens
            count = min(sequence.pending, left - min(short, left // 2))
            if sequence.is_scoring:
                count = min(count, scoring_budget)
                scoring_budget -= count
            if count:
                step.chunks.append((sequence, count))
                step.prefill_tokens += count

    def _release_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]

    def _release_swap_blocks(self, sequence: Sequence) -> None:
        self.num_swapped -= bool(sequence.swap_blocks)
        self.swap_pool.release(sequence.swap_blocks)
        sequence.swap_blocks = []


def _overtakes(sequence: Sequence, earlier: list[Sequence]) -> bool:
    return all(sequence.pending * _OVERTAKING_RATIO <= other.pending for other in earlier)
