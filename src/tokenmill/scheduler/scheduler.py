"""Continuous batching over a paged cache: first come, first served, and the newest gives way under pressure."""

from dataclasses import dataclass, field
from itertools import chain, islice

from tokenmill.cache import CacheManager
from tokenmill.ops.cache import BlockCopy
from tokenmill.scheduler.pacing import MAX_EXTRA_OUTPUTS, MIN_PREFILL_TOKENS
from tokenmill.scheduler.queue import WaitingQueue
from tokenmill.scheduler.sequence import Sequence

# A prompt may go ahead beside an earlier one that has this many times more left to do.
_OVERTAKING_RATIO = 4


@dataclass(slots=True)
class Chunk:
    """What one step computes of one sequence."""

    sequence: Sequence
    num_tokens: int  # It takes this many of the sequence's pending tokens.
    draft: tuple[int, ...] = ()  # These guesses follow them, and are overwritten if they prove wrong.
    is_sure: bool = True  # A draft model's own guesses are its tokens, and then those may be taken back too.


@dataclass(slots=True)
class Step:
    """The backend makes the copies, encodes the sources, and then computes the chunks."""

    chunks: list[Chunk] = field(default_factory=list)
    prefill_tokens: int = 0
    sources: list[Sequence] = field(default_factory=list)
    source_tokens: int = 0
    copies: list[BlockCopy] = field(default_factory=list)


class Scheduler:
    """The caller keeps every sequence short enough to fit the cache alone, so the oldest lead can always go on."""

    def __init__(self, cache: CacheManager, max_running: int, micro_batches: int = 1) -> None:
        """The decoding sequences are dealt out among `micro_batches` steps that are in flight together."""
        self.cache = cache
        self.running: list[Sequence] = []  # The oldest comes first.
        self.waiting = WaitingQueue()
        self.preemptions = self.swap_outs = self.prefix_queries = self.prefix_hits = self.disk_hits = 0
        self._max_running, self._micro_batches = max_running, micro_batches
        self._steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)
        if len(self.running) + len(self.waiting) <= self._max_running:  # The disk can search during the present step.
            self._prefetch(sequence)

    def remove(self, sequence: Sequence, *, poisoned: bool = False) -> None:
        """`poisoned` says that its keys and values may not be finite, so no later prompt may reuse them."""
        self.waiting.forget(sequence)
        if sequence.allocation.is_resident:
            self.running.remove(sequence)
        self.cache.free(sequence.allocation, sequence.computed, sequence.known, poisoned=poisoned)

    def backlog(self) -> list[Sequence]:
        """Gives the sequences that have a prompt to compute, and a place or the prospect of one."""
        return [each for each in chain(self.running, self._newcomers()) if each.pending and not each.is_decoding]

    def schedule(self, prefill_budget: int, fills_pipeline: bool = False) -> Step:
        """Every decoding sequence gets its token, and prompts and sources share the budget.

        `fills_pipeline` says that no step is in flight, so this one leaves some prompts for those that will overlap it.
        """
        step = Step()
        under_pressure = self._grow_running(step)
        if not under_pressure:
            self._make_way_for_leads(step)
        step.chunks = [Chunk(sequence, 1) for sequence in self._next_decoding()]
        if fills_pipeline and self._micro_batches > 1:
            backlog = sum(sequence.pending for sequence in self.backlog())
            prefill_budget = min(prefill_budget, max(MIN_PREFILL_TOKENS, backlog // self._micro_batches))
        prompts = [sequence for sequence in self.running if sequence.pending and not sequence.is_decoding]
        if not under_pressure:
            self._admit_newcomers(prompts, prefill_budget, step)
        prompts.sort(key=lambda sequence: not self.waiting.is_lead(sequence))
        self._divide_budget(prompts, prefill_budget - min(step.source_tokens, prefill_budget // 2), step)
        return step

    def room_for_draft(self, sequence: Sequence, length: int) -> int:
        """Gives how many guesses fit after the sequence's tokens. A guess is no reason for anyone to give way."""
        end = len(sequence.tokens) + min(length, self.cache.max_draft_tokens or length)
        return self.cache.allocate(sequence.allocation, end, spare_blocks=len(self.running)) - len(sequence.tokens)

    def commit(self, step: Step) -> None:
        """The step is launched. A sequence that has nothing pending waits until the caller appends its token."""
        self._steps += 1
        for chunk in step.chunks:
            sequence = chunk.sequence
            sequence.computed += chunk.num_tokens
            sequence.scored = max(sequence.scored, sequence.computed)
            sequence.last_step = self._steps
            self.cache.commit(sequence.allocation, sequence.computed, sequence.known)

    def _newcomers(self) -> list[Sequence]:
        """Gives as many waiting sequences as there are free places."""
        return list(islice(self.waiting, self._max_running - len(self.running)))

    def _next_decoding(self) -> list[Sequence]:
        ready = [sequence for sequence in self.running if sequence.is_decoding]
        if self._micro_batches == 1:
            return ready
        # Those who have waited longest go first, or the oldest could take every place.
        in_flight = sum(not sequence.pending for sequence in self.running)
        ready.sort(key=lambda sequence: sequence.last_step)
        return ready[: -(-(len(ready) + in_flight) // self._micro_batches)]

    def _grow_running(self, step: Step) -> bool:
        """Gives each sequence room for its next token. Returns True if any had to give way for that."""
        before = len(self.running)
        for sequence in list(self.running):
            allocation, end = sequence.allocation, min(sequence.computed + 1, len(sequence.tokens))
            while allocation.is_resident and self.cache.allocate(allocation, end) < end:
                self._preempt(self._newest_follower() or self.running[-1], step)
        return len(self.running) < before

    def _make_way_for_leads(self, step: Step) -> None:
        """Takes places and blocks from requests' further sequences, for the request that is next in line."""
        if not self.waiting or not self.waiting.is_lead(lead := next(iter(self.waiting))):
            return
        while follower := self._newest_follower():
            if not self._fits(lead, self.cache.match_prefix(lead.allocation, lead.reusable)):
                self._preempt(follower, step)
            elif len(self.running) >= self._max_running:
                # The cache is not short, so this counts as no preemption. The prefix cache keeps what it has computed.
                self.cache.release(follower.allocation)
                self._requeue(follower)
            else:
                return

    def _admit_newcomers(self, prompts: list[Sequence], prefill_budget: int, step: Step) -> None:
        for newcomer in self._newcomers():
            if newcomer.awaited:  # It was preempted while its token was being sampled.
                return
            if not self._prefetch(newcomer):
                continue  # It keeps its place while the disk is read, and holds up nobody.
            ahead = [*filter(self.waiting.is_lead, prompts)] if self.waiting.is_lead(newcomer) else prompts
            has_room = sum(sequence.pending for sequence in ahead) < prefill_budget
            # A source cannot be cut, so a step's first is taken whatever its length.
            source_fits = not step.sources or step.source_tokens + len(newcomer.source) <= prefill_budget
            if not (source_fits and (has_room or _overtakes(newcomer, ahead)) and self._admit(newcomer, step)):
                return
            if newcomer.is_decoding:
                step.chunks.append(Chunk(newcomer, 1))
            else:
                prompts.append(newcomer)

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        allocation = sequence.allocation
        computed = self.cache.match_prefix(allocation, sequence.reusable)
        if not self._fits(sequence, computed):
            return False
        self.cache.admit(allocation, computed, len(sequence.tokens), step.copies)
        sequence.computed = computed
        if sequence.source and not computed:
            step.sources.append(sequence)
            step.source_tokens += len(sequence.source)
        if allocation.is_shared and not sequence.was_admitted:
            sequence.progress.cached_tokens = computed
            self.prefix_queries += sequence.prompt_length
            self.prefix_hits += computed
            self.disk_hits += len(range(allocation.disk_tokens.start, min(computed, allocation.disk_tokens.stop)))
        sequence.was_admitted = True
        self.waiting.take(sequence)
        self.running.append(sequence)
        return True

    def _prefetch(self, sequence: Sequence) -> bool:
        return self.cache.prefetch(sequence.allocation, sequence.reusable, len(sequence.tokens), len(self.running))

    def _fits(self, sequence: Sequence, computed: int) -> bool:
        return self.cache.can_admit(sequence.allocation, computed, len(sequence.tokens), len(self.running))

    def _newest_follower(self) -> Sequence | None:
        return next((sequence for sequence in reversed(self.running) if not self.waiting.is_lead(sequence)), None)

    def _preempt(self, sequence: Sequence, step: Step) -> None:
        self.swap_outs += self.cache.preempt(sequence.allocation, sequence.computed, step.copies)
        self.preemptions += 1
        sequence.progress.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        sequence.computed = sequence.allocation.swapped_tokens
        self.running.remove(sequence)
        self.waiting.put_back(sequence)

    def _divide_budget(self, prompts: list[Sequence], budget: int, step: Step) -> None:
        """Serves the prompts in order, but much shorter ones get up to half, so that a long one holds nobody up."""
        scoring_budget = MAX_EXTRA_OUTPUTS
        for index, sequence in enumerate(prompts):
            short = sum(other.pending for other in prompts[index + 1 :] if _overtakes(other, [sequence]))
            left = budget - step.prefill_tokens
            count = min(sequence.pending, left - min(short, left // 2))
            if sequence.is_scoring:
                count = min(count, scoring_budget)
            count = self.cache.allocate(sequence.allocation, sequence.computed + count) - sequence.computed
            if count:
                scoring_budget -= count if sequence.is_scoring else 0
                step.chunks.append(Chunk(sequence, count))
                step.prefill_tokens += count


def _overtakes(sequence: Sequence, earlier: list[Sequence]) -> bool:
    return all(sequence.pending * _OVERTAKING_RATIO <= other.pending for other in earlier)
