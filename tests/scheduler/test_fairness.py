"""How priorities and callers share the real scheduler, over many more steps than a model could run."""

import random
from collections import Counter
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import Simulation, cache_of
from tokenmill.scheduler import PrefillPacer, Scheduler, Sequence
from tokenmill.types.caller import Caller

CHAT, OTHER, BATCH = Caller("chat"), Caller("other"), Caller("nightly", "batch")


class Load:
    """Keeps callers busy, and counts the tokens that each gets. Unlike Simulation, it checks no block's contents."""

    def __init__(self, max_running, blocks=4000):
        self.scheduler = Scheduler(cache_of(blocks)[0], max_running)
        self.served = Counter()  # Tokens that are computed again do not count.
        self._floods, self._ends, self._reached, self._numbers = {}, {}, Counter(), count()

    def flood(self, caller, prompt_tokens, new_tokens, requests=24):
        """Every request that ends is followed by another."""
        self._floods[caller] = prompt_tokens, new_tokens
        for _ in range(requests):
            self.add(caller, prompt_tokens, new_tokens)

    def add(self, caller, prompt_tokens, new_tokens):
        sequence = Sequence([next(self._numbers)] * prompt_tokens, caller=caller)
        self._ends[sequence] = prompt_tokens + new_tokens
        self.scheduler.add(sequence)
        return sequence

    def step(self, budget=128, batch_budget=64):
        self.scheduler.commit(step := self.scheduler.schedule(budget, batch_budget=batch_budget))
        for sequence in (chunk.sequence for chunk in step.chunks):
            fresh = max(0, sequence.computed - self._reached[sequence])
            self._reached[sequence] += fresh
            self.served[sequence.caller] += fresh
            if not sequence.pending:
                sequence.append(0)
            if len(sequence.tokens) == self._ends[sequence]:
                self.scheduler.remove(sequence)
                if sequence.caller in self._floods:
                    self.add(sequence.caller, *self._floods[sequence.caller])
        return step

    def serve(self, tokens):
        """Gives each caller's part of so many further tokens."""
        self.served.clear()
        while self.served.total() < tokens:
            assert self.step().chunks
        return {caller: served / self.served.total() for caller, served in self.served.items()}


shapes = st.tuples(st.integers(30, 200), st.integers(1, 30))
places, pools = st.sampled_from([1, 2, 8, 16]), st.sampled_from([20, 4000])


@settings(max_examples=12)
@given(shapes, shapes, places, pools)
def test_beside_an_interactive_flood_batch_work_gets_a_tenth_and_little_more(chats, jobs, max_running, blocks):
    load = Load(max_running, blocks)
    load.flood(CHAT, *chats)
    load.flood(BATCH, *jobs)
    load.serve(2000)
    # The run may end with batch work owed or ahead by its credit and a few prompts, which are 2% of it.
    assert 0.1 - 0.02 < load.serve(20_000)[BATCH] < 0.2


@settings(max_examples=12)
@given(shapes, shapes, places, pools, st.sampled_from(["interactive", "batch"]))
def test_callers_get_equal_tokens_whoever_came_first_and_sends_more(first, second, max_running, blocks, priority):
    early, late = Caller("early", priority), Caller("late", priority)
    load = Load(max_running, blocks)
    load.flood(early, *first, requests=100)
    load.serve(5000)
    load.flood(late, *second, requests=17)
    assert load.serve(20_000)[late] == pytest.approx(0.5, abs=0.03)


def test_a_caller_saves_up_nothing_while_it_asks_for_little():
    load = Load(max_running=4)
    load.add(OTHER, 10, 10_000)
    load.flood(CHAT, 100, 5)
    load.serve(20_000)
    load.flood(OTHER, 100, 5)
    assert load.serve(5000)[CHAT] == pytest.approx(0.5, abs=0.05)


def test_long_answers_that_hold_every_place_give_one_to_another_caller_and_do_not_take_it_back():
    load = Load(max_running=8)
    answers = [load.add(CHAT, 10, 5000) for _ in range(8)]
    load.serve(200)
    other = load.add(OTHER, 10, 5000)
    load.serve(300)
    assert other.computed
    load.serve(5000)
    assert [each.progress.preemptions for each in (*answers, other)] == [0] * 7 + [1, 0]


def test_a_callers_long_prompt_shares_the_steps_with_anothers():
    load = Load(max_running=8)
    load.add(CHAT, 20_000, 1)
    load.serve(1000)
    load.add(OTHER, 10_000, 1)
    assert load.serve(4000)[OTHER] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(("blocks", "max_running"), [(200, 3), (14, 8)], ids=["places", "blocks"])
@pytest.mark.parametrize("swap_blocks", [0, 50])
def test_chats_preempt_batch_work_and_have_the_very_next_step_to_themselves(blocks, max_running, swap_blocks):
    simulation = Simulation(blocks, swap_blocks, max_running)
    jobs = [simulation.add([number] * 40, 20, caller=BATCH) for number in range(9)]
    for _ in range(5):
        simulation.step()
    chats = [simulation.add([100 + number] * 30, 3, caller=CHAT) for number in range(2)]
    assert simulation.step() == dict.fromkeys(chats, 30)
    assert any(job.progress.preemptions for job in jobs)
    simulation.drain()
    assert not any(chat.progress.preemptions for chat in chats)


def test_batch_work_that_could_not_use_its_share_is_owed_nothing_later():
    load = Load(max_running=8)
    load.add(BATCH, 10, 10_000)
    load.flood(CHAT, 200, 1, requests=4)
    load.serve(50_000)
    load.flood(BATCH, 200, 1)
    assert load.serve(3000)[BATCH] < 0.2


def timed(machine, jobs, *, with_chats, is_paced=True, chat_tokens=(40, 80)):
    """Runs on a simulated clock. Gives the tokens per second, and the p95 of the chats' times to their first token."""
    weights_s, token_s, output_s = machine
    load, pacer, chance = Load(max_running=16), PrefillPacer(), random.Random(0)
    if jobs:
        load.flood(BATCH, *jobs)
    time, due, chat, waits = 0.0, 0.0, None, []
    while load.served.total() < 25_000 if jobs else len(waits) < 40:
        if with_chats and not chat and (time >= due or not jobs):
            due = due if jobs else time
            chat = load.add(CHAT, chance.randint(*chat_tokens), 16)
        budget = pacer.budget(anyone_streaming=bool(chat and len(chat.tokens) > chat.prompt_length))
        step = load.step(budget, pacer.batch_budget() if is_paced else budget)
        tokens = sum(chunk.num_tokens for chunk in step.chunks)
        seconds = max(weights_s, tokens * token_s) + len(step.chunks) * output_s
        pacer.observe(step.prefill_tokens, tokens - step.prefill_tokens, seconds)
        time += seconds
        if chat and due is not None and len(chat.tokens) > chat.prompt_length:
            waits.append(time - due)
            due = None
        if chat and len(chat.tokens) == chat.prompt_length + 16:
            chat, due = None, time + chance.uniform(0, 600 * token_s)
    return load.served.total() / time, np.percentile(waits, 95) if with_chats else None


# A step takes the longer of reading the weights and computing its tokens, and some more for each sequence's logits.
@pytest.mark.parametrize("machine", [(0.02, 0.004, 0.001), (0.08, 0.002, 0.0005)], ids=["two cores", "many cores"])
@pytest.mark.parametrize("jobs", [(1000, 1), (300, 60), (30, 150)], ids=["prompts", "mixed", "answers"])
def test_beside_a_saturating_batch_a_chat_starts_within_three_idle_times_and_little_throughput_is_lost(machine, jobs):
    _, idle_s = timed(machine, None, with_chats=True)
    alone, _ = timed(machine, jobs, with_chats=False)
    together, loaded_s = timed(machine, jobs, with_chats=True)
    assert idle_s < loaded_s < 3 * idle_s
    assert together > 0.9 * alone


@pytest.mark.parametrize("jobs", [(1000, 1), (300, 60)], ids=["prompts", "mixed"])
def test_batch_steps_shrink_beside_short_chats(jobs):
    machine, short = (0.02, 0.004, 0.001), {"with_chats": True, "chat_tokens": (14, 24)}
    together, loaded_s = timed(machine, jobs, **short)
    assert loaded_s < 3 * timed(machine, None, **short)[1]
    assert together > 0.9 * timed(machine, jobs, with_chats=False)[0]


def test_without_short_batch_steps_that_goal_would_be_missed():
    machine = (0.02, 0.004, 0.001)
    assert timed(machine, (1000, 1), with_chats=True, is_paced=False)[1] > 3 * timed(machine, None, with_chats=True)[1]
