"""What windows and recurrent states hold, and from where a conversation on them resumes."""

import pytest

from support.simulation import RECURRENT, Simulation, window
from tokenmill.cache import Demand, pool_blocks
from tokenmill.cache.allocation import last_turn_ends

END = 99  # This token closes a message.
SYSTEM = [*range(1000, 1900), END]
OPENING = [50, 51, 52]  # The template ends a prompt with these, and drops the last when the answer is history.


def message(first, length):
    return [*range(first, first + length), END]


@pytest.fixture(params=[window(100), RECURRENT], ids=["window", "recurrent"])
def chat(request):
    """Answers a prompt, with the pools that a single user would get."""
    (blocks,) = pool_blocks([request.param], Demand(tokens=8000, users=1, max_context=8000, step_tokens=64))
    simulation = Simulation(500, others=[(request.param, max(blocks, 60 if request.param.window else 0))])

    def answer(prompt, new_tokens=1):
        return simulation.answer(prompt, new_tokens, turn_ends=last_turn_ends(prompt, {END}))

    return answer


def recomputed_before(position, sequence):
    return position - sequence.progress.cached_tokens


def test_a_window_holds_the_same_few_blocks_however_long_its_sequence_grows():
    simulation = Simulation(200, others=[(window(40), 50)])
    simulation.add(range(1000), 500)
    held = set()
    while simulation.limits:
        simulation.step()
        held.add(simulation.cache.pools[1].main.num_used)
    assert max(held) == 4


def test_a_long_prompt_does_not_push_another_conversation_out_of_a_window():
    simulation = Simulation(500, others=[(window(64), 16)])
    first = simulation.answer(range(500))
    simulation.answer(range(1000, 4000))
    assert simulation.answer([*first.tokens, 7, 7]).progress.cached_tokens == 496


def test_the_next_turn_resumes_near_the_end_of_the_answer(chat):
    history = list(chat([*SYSTEM, *message(2000, 300), *OPENING], new_tokens=700).tokens)
    assert 0 <= recomputed_before(len(history), chat([*history, END, *message(3000, 50), *OPENING])) <= 256


def test_a_turn_that_drops_the_reasoning_resumes_near_the_end_of_the_last_prompt(chat):
    prompt = [*SYSTEM, *message(2000, 300)]
    chat([*prompt, *OPENING], new_tokens=1500)
    following = chat([*prompt, *OPENING[:-1], *message(4000, 400), *message(3000, 50), *OPENING])
    assert recomputed_before(len(prompt), following) <= 256


def test_an_edited_message_resumes_near_its_start(chat):
    history = [*SYSTEM, *message(2000, 300), *message(4000, 400)]
    chat([*history, *message(5000, 600), *OPENING], new_tokens=300)
    assert recomputed_before(len(history), chat([*history, *message(6000, 600), *OPENING])) <= 256


def test_a_system_prompt_that_was_seen_twice_is_resumed_though_no_token_marks_its_end(chat):
    shared = SYSTEM[:-1]
    for first in (2000, 3000):
        chat([*shared, *range(first, first + 900)], new_tokens=20)
    assert recomputed_before(len(shared), chat([*shared, *range(4000, 4900)])) < 16
