"""The scheduler's order and budgets, and any traffic on every kind of cache."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import RECURRENT, Simulation, cache_of, window
from tokenmill.ops.cache import BLOCK_TOKENS
from tokenmill.scheduler import PrefillPacer, Scheduler, Sequence
from tokenmill.scheduler.pacing import MAX_PREFILL_TOKENS, MIN_PREFILL_TOKENS
from tokenmill.types.caller import ANYONE, Caller

# Each gives whether there is a full group, and the other groups with their blocks. The smallest only just hold a user.
MODELS = {
    "full": (True, []),
    "full and window": (True, [(window(20), 7)]),
    "two tight windows": (True, [(window(1), 2), (window(33), 4)]),
    "window alone": (False, [(window(40), 8)]),
    "full and recurrent": (True, [(RECURRENT, 5)]),
    "a single state": (True, [(RECURRENT, 1)]),
    "every kind": (True, [(window(17), 9), (RECURRENT, 3)]),
}

CALLERS = [ANYONE, Caller("a", cache_salt=b"a"), Caller("a", "batch", b"a"), Caller("b", "batch", b"b")]

arrival = st.tuples(
    st.just("add"),
    st.integers(0, 2),
    st.integers(1, 95),
    st.integers(1, 70),
    st.none() | st.integers(0, 1),
    st.sampled_from(CALLERS),
)
events = st.one_of(
    arrival, st.tuples(st.just("step"), st.integers(1, 80)), st.tuples(st.just("cancel"), st.integers(0, 9))
)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=120)
@given(
    st.integers(6, 14),
    st.sampled_from([0, 3, 30]),
    st.integers(1, 6),
    st.sampled_from([(0, 0), (3, 1), (16, 5), (16, 16)]),
    st.lists(events, min_size=8, max_size=40),
)
def test_any_traffic_reads_the_right_keys_finishes_and_gives_every_block_back(
    model, blocks, swap_blocks, max_running, draft, traffic
):
    has_full, others = MODELS[model]
    simulation = Simulation(blocks if has_full else None, swap_blocks, max_running, others, draft=draft)
    for kind, *arguments in traffic:
        if kind == "add":
            family, length, new_tokens, group, caller = arguments
            prompt = [family if position > 20 else 0 for position in range(length)]
            simulation.add(prompt, new_tokens, group=group, caller=caller)
        elif kind == "step":
            for _ in range(6):
                simulation.step(*arguments)
        elif simulation.limits:
            simulation.remove(list(simulation.limits)[arguments[0] % len(simulation.limits)])
    simulation.drain()
    assert {(pools.main.num_used, pools.swap.num_used) for pools in simulation.cache.pools} == {(0, 0)}


def test_a_prompt_that_is_wholly_cached_still_computes_its_last_block_and_is_kept_once():
    for length, cached in ((64, 48), (65, 64)):
        simulation = Simulation(blocks=20)
        for _ in range(3):
            sequence = simulation.add(range(length), 1)
            simulation.drain()
        assert sequence.progress.cached_tokens == cached
        assert simulation.pool.num_idle == 4


def test_the_same_tokens_after_another_prefix_are_no_hit():
    simulation = Simulation(blocks=20)
    simulation.add([1] * 16 + [2] * 17, 1)
    simulation.drain()
    other = simulation.add([2] * 33, 1)
    simulation.drain()
    assert other.progress.cached_tokens == 0


def test_eviction_takes_a_prefix_from_its_end():
    simulation = Simulation(blocks=6)
    for prompt in (range(65), range(100, 160), range(65)):
        sequence = simulation.add(prompt, 1)
        simulation.drain()
    assert sequence.progress.cached_tokens == 32


def test_a_poisoned_sequence_leaves_nothing_in_the_prefix_cache():
    simulation = Simulation(blocks=20)
    sequence = simulation.add(range(50), 10)
    simulation.step()
    simulation.remove(sequence, poisoned=True)
    assert simulation.pool.num_idle == 0


def test_under_pressure_the_newest_swaps_if_there_is_room_and_is_recomputed_otherwise():
    for swap_blocks, swap_outs in ((0, 0), (8, 1)):
        simulation = Simulation(blocks=6, swap_blocks=swap_blocks)
        first, second = simulation.add(range(20), 60), simulation.add(range(100, 120), 60)
        simulation.drain()
        assert (first.progress.preemptions, second.progress.preemptions, simulation.scheduler.swap_outs) == (
            0,
            1,
            swap_outs,
        )


def test_a_stream_gets_a_token_in_every_step_of_a_long_prompt():
    simulation = Simulation(blocks=200)
    stream = simulation.add([1], 500)
    simulation.step()
    long = simulation.add(range(1000), 1)
    for _ in range(10):
        assert simulation.step(budget=100) == {stream: 1, long: 100}


def test_a_short_prompt_does_not_wait_for_a_long_one_nor_starve_it():
    simulation = Simulation(blocks=200)
    long = simulation.add(range(1000), 1)
    simulation.step()
    short = simulation.add(range(5000, 5040), 1)
    assert simulation.step(budget=64) == {long: 32, short: 32}


def test_the_prefill_budget_follows_what_steps_cost():
    def budget_after(token_s, streaming):
        pacer = PrefillPacer()
        for _ in range(10):
            pacer.observe(prefill_tokens=64, decode_tokens=0, seconds=64 * token_s)
        return pacer.budget(streaming)

    assert budget_after(1e-6, streaming=True) == MAX_PREFILL_TOKENS
    assert budget_after(1.0, streaming=True) == MIN_PREFILL_TOKENS
    assert MIN_PREFILL_TOKENS < budget_after(0.004, True) < budget_after(0.002, True) < budget_after(0.002, False)


@given(
    st.lists(st.tuples(st.integers(1, 80), st.integers(1, 20), st.integers(1, 70)), min_size=1, max_size=8),
    st.integers(8, 16),
    st.integers(0, 10),
)
def test_sources_survive_pressure_and_share_nothing(requests, blocks, swap_blocks):
    simulation = Simulation(blocks, swap_blocks, has_encoder=True)
    for number, (source_length, prompt_length, new_tokens) in enumerate(requests):
        simulation.add([0] * prompt_length, new_tokens, [number] * source_length)
        simulation.step(MIN_PREFILL_TOKENS)
    simulation.drain()
    assert simulation.pool.num_used == simulation.pool.num_idle == 0


def test_a_burst_of_prompts_gets_longer_steps_up_to_a_bound():
    pacer = PrefillPacer()
    pacer.observe(prefill_tokens=64, decode_tokens=0, seconds=64 / 256)
    assert [pacer.budget(True, prompts) for prompts in (0, 1, 2, 4, 100)] == [38, 38, 76, 153, 153]
    assert pacer.budget(False, 100) == pacer.budget(False, 1) == 512


def test_the_backlog_is_the_prompts_that_have_a_place_or_can_get_one():
    scheduler = Scheduler(cache_of(40)[0], max_running=3)
    sequences = [Sequence(range(start, start + 20)) for start in range(5)]
    for sequence in sequences:
        scheduler.add(sequence)
    scheduler.commit(scheduler.schedule(30))
    assert scheduler.backlog() == sequences[1:3]
    sequences[0].append(7)
    assert scheduler.backlog() == sequences[1:3]


def test_an_empty_pipeline_is_filled_with_parts_of_the_prompts():
    scheduler, sizes = Scheduler(cache_of(40)[0], max_running=8, micro_batches=2), []
    for _ in range(4):
        scheduler.add(Sequence(range(len(scheduler.waiting), len(scheduler.waiting) + 30)))
    for is_first in (True, False):
        scheduler.commit(step := scheduler.schedule(512, fills_pipeline=is_first))
        sizes.append(step.prefill_tokens)
    assert sizes == [60, 60]


def test_further_choices_give_their_place_to_another_request_and_resume_from_the_cache():
    simulation = Simulation(blocks=200, max_running=4)
    choices = [simulation.add(range(40), 500, group="many") for _ in range(6)]
    for _ in range(40):
        simulation.step()
    chat = simulation.add(range(100, 110), 4)
    assert simulation.step() == {**dict.fromkeys(choices[:3], 1), chat: 10}
    steps = [simulation.step() for _ in range(4)]
    assert chat not in simulation.limits
    assert steps[-1][choices[3]] <= BLOCK_TOKENS
    assert simulation.scheduler.preemptions == 0


def test_further_prompts_give_their_blocks_and_their_budget_to_another_request():
    simulation = Simulation(blocks=30)
    prompts = [simulation.add(range(first, first + 120), 100, group="list") for first in range(3)]
    for _ in range(4):
        simulation.step()
    chat = simulation.add(range(1000, 1100), 4)
    assert simulation.step()[chat] == 64
    assert [sequence.progress.preemptions for sequence in prompts] == [0, 0, 1]


def test_a_list_goes_on_while_other_requests_keep_coming():
    simulation = Simulation(blocks=200, max_running=2)
    prompts = [simulation.add([first], 5, group="list") for first in range(4)]
    for _ in range(100):
        if len(simulation.scheduler.waiting) < 6:
            simulation.add([7], 3)
        simulation.step()
    assert not simulation.limits.keys() & prompts
