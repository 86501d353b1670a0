"""Continuous batching over a paged cache: callers share the steps, and the newest gives way under pressure."""

from dataclasses import dataclass, field
from itertools import chain, islice

from tokenmill.cache import CacheManager
from tokenmill.ops.batch import MAX_EXTRA_OUTPUTS
from tokenmill.ops.cache import BlockCopy
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS, MIN_PREFILL_TOKENS, beside_chats
from tokenmill.scheduler.queue import WaitingQueue
from tokenmill.scheduler.sequence import Sequence
from tokenmill.scheduler.shares import Shares
from tokenmill.scheduler.victims import victim_for, victim_of_pressure
from tokenmill.types.caller import Priority

# A prompt may go ahead beside an earlier one that has this many times more left to do.
_OVERTAKING_RATIO = 4
_MAX_DISPLACED = 8  # In one step, at most this many newcomers of a priority take a place that was not free.
# While batch work is due, interactive prompts get at most this many tokens for each of its own, so that it catches up.
_CATCH_UP_RATIO = 4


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
    admitted: set[Sequence] = field(default_factory=set)


class Scheduler:
    """The caller keeps every sequence short enough to fit the cache alone, so the oldest lead can always go on."""

    def __init__(self, cache: CacheManager, max_running: int, micro_batches: int = 1) -> None:
        """The decoding sequences are dealt out among `micro_batches` steps that are in flight together."""
        self.cache = cache
        self.running: list[Sequence] = []  # The oldest comes first.
        self._shares = Shares()
        self.waiting = WaitingQueue(self._shares)
        self.preemptions = self.swap_outs = self.prefix_queries = self.prefix_hits = self.disk_hits = 0
        self._max_running, self._micro_batches = max_running, micro_batches
        self._steps = 0
        self._chat_tokens: float | None = None  # Recent interactive prompts had about this many uncached tokens.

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
        newcomers = islice(self.waiting, self._max_running - len(self.running))
        return [each for each in chain(self.running, newcomers) if not each.is_decoding and each.pending]

    def awaiting_images(self) -> list[Sequence]:
        """Gives the running prompts that the vision tower should work for now, in the order of their turns."""
        interactive, batch = (sorted(self._prompts(each), key=self._rank) for each in ("interactive", "batch"))
        prompts = [*batch, *interactive] if self._shares.batch.is_due else interactive or batch
        return [each for each in prompts if each.awaits_images]

    def schedule(
        self, prefill_budget: int, fills_pipeline: bool = False, batch_budget: int = MAX_PREFILL_TOKENS
    ) -> Step:
        """Every decoding sequence gets its token, and prompts and sources share the budget.

        `fills_pipeline` says that no step is in flight, so this one leaves some prompts for those that will overlap it.
        Batch prompts fill a step only up to `batch_budget` tokens in all, since the next chat must wait for its end.
        """
        step = Step()
        preempted = self._grow_running(step)
        if fills_pipeline and self._micro_batches > 1:
            backlog = sum(sequence.pending for sequence in self.backlog())
            prefill_budget = min(prefill_budget, max(MIN_PREFILL_TOKENS, backlog // self._micro_batches))
        decoding = self._next_decoding()
        if self._chat_tokens is not None:
            batch_budget = beside_chats(batch_budget, self._chat_tokens)
        batch_budget = min(prefill_budget, max(MIN_PREFILL_TOKENS, batch_budget - len(decoding)))
        step.chunks = [Chunk(sequence, 1) for sequence in decoding]
        if self._shares.batch.is_due:
            self._batch_first(step, prefill_budget, batch_budget, preempted)
        else:
            self._interactive_first(step, prefill_budget, batch_budget, preempted)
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
            if sequence.computed > sequence.charged:  # What is computed again after a preemption serves nobody.
                self._shares.charge(sequence.caller, sequence.computed - sequence.charged)
                sequence.charged = sequence.computed
        has_batch_work = self.waiting.has_work("batch")
        is_held_back = has_batch_work and self._is_batch_held_back()
        self._shares.end_step(has_batch_work=has_batch_work, is_batch_held_back=is_held_back)

    def _interactive_first(self, step: Step, budget: int, batch_budget: int, preempted: set[Priority]) -> None:
        if "interactive" not in preempted:
            self._admit_newcomers("interactive", budget, step)
        self._divide_budget("interactive", budget, step)
        if not self.waiting.has_work("batch"):
            return
        if step.prefill_tokens:
            # Someone waits for a first token, so batch work sits this step out. A placeholder cannot, because it stands
            # for an output of the step before.
            step.chunks = [chunk for chunk in step.chunks if not _is_batch(chunk) or chunk.sequence.placeholders]
            return
        if not (preempted or self.waiting.count("interactive")):
            self._admit_newcomers("batch", batch_budget, step)
        self._divide_budget("batch", batch_budget, step)

    def _batch_first(self, step: Step, budget: int, batch_budget: int, preempted: set[Priority]) -> None:
        may_admit = not preempted and self._admit_newcomers("batch", batch_budget, step)
        self._divide_budget("batch", batch_budget, step)
        budget = max(0, budget - step.prefill_tokens)
        batch_tokens = sum(chunk.num_tokens for chunk in step.chunks if _is_batch(chunk))
        if batch_tokens and self.waiting.count("batch"):
            budget = min(budget, _CATCH_UP_RATIO * max(batch_tokens, MIN_PREFILL_TOKENS))
        if may_admit and budget:
            self._admit_newcomers("interactive", budget, step)
        self._divide_budget("interactive", budget, step)

    def _is_batch_held_back(self) -> bool:
        unfinished = (each for each in self.running if each.pending and each.caller.priority == "batch")
        return bool(self.waiting.count("batch")) or any(unfinished)

    def _next_decoding(self) -> list[Sequence]:
        ready = [sequence for sequence in self.running if sequence.is_decoding]
        if self._micro_batches == 1:
            return ready
        # Those who have waited longest go first, or the oldest could take every place.
        in_flight = sum(not sequence.pending for sequence in self.running)
        ready.sort(key=lambda sequence: sequence.last_step)
        return ready[: -(-(len(ready) + in_flight) // self._micro_batches)]

    def _prompts(self, priority: Priority) -> list[Sequence]:
        running = (each for each in self.running if not each.is_decoding and each.pending)
        return [each for each in running if each.caller.priority == priority]

    def _rank(self, sequence: Sequence) -> tuple[int, bool]:
        """Among the prompts of one priority, a lower rank gets the budget first."""
        return self._shares.served(sequence.caller), not sequence.is_lead

    def _grow_running(self, step: Step) -> set[Priority]:
        """Gives each sequence room for its next token. Returns the priorities of those that gave way for that."""
        preempted: set[Priority] = set()
        for sequence in list(self.running):
            allocation, end = sequence.allocation, sequence.least_end
            while allocation.is_resident and self.cache.allocate(allocation, end) < end:
                self._preempt(victim := victim_of_pressure(self.running), step)
                preempted.add(victim.caller.priority)
        return preempted

    def _admit_newcomers(self, priority: Priority, budget: int, step: Step) -> bool:
        """Gives False if one of them lacks a place or blocks, which nobody behind it may then take."""
        if not self.waiting.count(priority):
            return True
        prompts, places = self._prompts(priority), self._max_running
        for newcomer in list(islice(self.waiting.in_order(priority), places - len(self.running) + _MAX_DISPLACED)):
            if newcomer.awaited:  # It was preempted while its token was being sampled.
                return False
            rank = self._rank(newcomer)
            ahead = [each for each in prompts if each.allocation.is_resident and self._rank(each) <= rank]
            has_room = sum(sequence.pending for sequence in ahead) < budget
            # A source cannot be cut, so a step's first is taken whatever its length.
            source_fits = not step.sources or step.source_tokens + len(newcomer.source) <= budget
            if not (source_fits and (has_room or _overtakes(newcomer, ahead))):
                if len(self.running) < places:
                    self._prefetch(newcomer)
                return True
            if not self._make_way(newcomer, places, step):
                return False
            if not self._prefetch(newcomer):
                places -= 1  # It keeps its place while the disk is read, and holds up nobody.
                continue
            if not self._admit(newcomer, step):
                return False
            if newcomer.is_decoding:
                step.chunks.append(Chunk(newcomer, 1))
            else:
                prompts.append(newcomer)
        return True

    def _make_way(self, newcomer: Sequence, places: int, step: Step) -> bool:
        """Takes a place and blocks from those who must yield to the newcomer. Gives whether it has a place."""
        allocation = newcomer.allocation
        while victim := victim_for(newcomer, self.running, self._shares):
            fits = self._fits(newcomer, self.cache.match_prefix(allocation, newcomer.reusable))
            # One that this very step has admitted has nothing in its blocks yet.
            if (fits and len(self.running) < places) or victim in step.admitted:
                break
            step.chunks = [chunk for chunk in step.chunks if chunk.sequence is not victim]
            if fits and not victim.is_lead:
                # The cache is not short, so this counts as no preemption. The prefix cache keeps what it has computed.
                self.cache.release(victim.allocation)
                self._requeue(victim)
            else:
                self._preempt(victim, step)
        return len(self.running) < places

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
        if not sequence.was_admitted:
            self._shares.charge(sequence.caller, len(sequence.source))
            if sequence.caller.priority == "interactive":
                self._chat_tokens = (sequence.pending + 3 * (self._chat_tokens or sequence.pending)) / 4
        sequence.was_admitted, sequence.charged = True, max(sequence.charged, computed)
        step.admitted.add(sequence)
        self.waiting.take(sequence)
        self.running.append(sequence)
        return True

    def _prefetch(self, sequence: Sequence) -> bool:
        return self.cache.prefetch(sequence.allocation, sequence.reusable, len(sequence.tokens), len(self.running))

    def _fits(self, sequence: Sequence, computed: int) -> bool:
        return self.cache.can_admit(sequence.allocation, computed, len(sequence.tokens), len(self.running))

    def _preempt(self, sequence: Sequence, step: Step) -> None:
        self.swap_outs += self.cache.preempt(sequence.allocation, sequence.computed, step.copies)
        self.preemptions += 1
        sequence.progress.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: Sequence) -> None:
        sequence.computed = sequence.allocation.swapped_tokens
        self.running.remove(sequence)
        self.waiting.put_back(sequence)

    def _divide_budget(self, priority: Priority, budget: int, step: Step) -> None:
        """Serves the prompts in order, but much shorter ones get up to half, so that a long one holds nobody up."""
        prompts = sorted((each for each in self._prompts(priority) if not each.awaits_images), key=self._rank)
        if not prompts:
            return
        left = budget - min(step.source_tokens, budget // 2)
        scoring_budget = MAX_EXTRA_OUTPUTS - sum(chunk.num_tokens for chunk in step.chunks if chunk.sequence.is_scoring)
        for index, sequence in enumerate(prompts):
            short = sum(other.pending for other in prompts[index + 1 :] if _overtakes(other, [sequence]))
            count = min(sequence.pending, left - min(short, left // 2))
            if sequence.is_scoring:
                count = min(count, scoring_budget)
            end = sequence.computed + count
            if count and not step.prefill_tokens:  # An image that cannot be cut may exceed the budget, but only alone.
                end = max(end, sequence.least_end)
            end = sequence.chunk_end(self.cache.allocate(sequence.allocation, sequence.chunk_end(end)))
            if count := end - sequence.computed:
                scoring_budget -= count if sequence.is_scoring else 0
                step.chunks.append(Chunk(sequence, count))
                step.prefill_tokens += count
                left = max(0, left - count)


def _is_batch(chunk: Chunk) -> bool:
    return chunk.sequence.caller.priority == "batch"


def _overtakes(sequence: Sequence, earlier: list[Sequence]) -> bool:
    return all(sequence.pending * _OVERTAKING_RATIO <= other.pending for other in earlier)
