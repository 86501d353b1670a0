"""Prompts with images, in any traffic, and what they add to a batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.simulation import RECURRENT, Simulation, window
from tokenmill.runner.image_inputs import image_inputs
from tokenmill.scheduler import Chunk, Sequence
from tokenmill.types.caller import ANYONE, Caller
from tokenmill.types.request import PromptImage

# Each gives the groups beside the full one, and whether an image's tokens see each other.
MODELS = {
    "full": ([], False),
    "recurrent": ([(RECURRENT, 3)], False),
    "full, looking ahead": ([], True),
    "a tight window, looking ahead": ([(window(20), 7)], True),
}

arrival = st.tuples(
    st.just("add"),
    st.sampled_from([b"a", b"b"]),
    st.sampled_from([1, 16, 21]),
    st.integers(1, 40),
    st.sampled_from([ANYONE, Caller("a"), Caller("b", "batch")]),
)
events = st.one_of(
    arrival, st.tuples(st.just("step"), st.integers(1, 80)), st.tuples(st.just("cancel"), st.integers(0, 9))
)


def image(key, *runs, looks_ahead=False, coordinates=None):
    return PromptImage(None, key, runs, looks_ahead, coordinates)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=30)
@given(st.integers(6, 14), st.sampled_from([0, 30]), st.integers(1, 4), st.lists(events, min_size=8, max_size=24))
def test_images_are_encoded_in_time_never_cut_and_never_taken_for_each_other(model, blocks, swap, running, traffic):
    others, looks_ahead = MODELS[model]
    simulation = Simulation(blocks, swap, running, others, draft=(3, 1))
    for kind, *arguments in traffic:
        if kind == "add":
            key, start, new_tokens, caller = arguments
            first = image(key, range(start, start + 40), looks_ahead=looks_ahead)
            second = image(b"c", range(64, 70), range(71, 80), looks_ahead=looks_ahead)
            simulation.add([0] * 85, new_tokens, images=[first, second], caller=caller)
        elif kind == "step":
            for _ in range(4):
                simulation.step(*arguments)
        elif simulation.limits:
            simulation.remove(list(simulation.limits)[arguments[0] % len(simulation.limits)])
    simulation.drain(budget=16)
    assert {(pools.main.num_used, pools.swap.num_used) for pools in simulation.cache.pools} == {(0, 0)}


@pytest.mark.parametrize("others", [[], [(RECURRENT, 8)], [(window(20), 20)]])
def test_another_question_resumes_where_the_image_ends_and_another_image_where_it_begins(others):
    simulation = Simulation(100, others=others)

    def cached(key, question):
        prompt = [0] * 200 + [question] * 200
        return simulation.answer(prompt, images=[image(key, range(35, 200))]).progress.cached_tokens

    assert [cached(b"a", 1), cached(b"a", 2)] == [0, 192]
    assert cached(b"b", 1) <= 32


def test_a_short_prompt_goes_ahead_while_an_image_is_encoded():
    simulation = Simulation(100)
    slow = simulation.add([0] * 400, 1, images=[image(bytes([n]), range(n * 90, n * 90 + 80)) for n in range(4)])
    simulation.step()
    short = simulation.add([1] * 10, 1)
    assert simulation.step() == {short: 10}
    assert slow.awaits_images


def test_rows_and_coordinates_are_the_same_wherever_the_chunks_are_cut():
    grid = np.array([(0, row, column) for row in range(2) for column in range(3)], np.int32)
    images = [image(b"a", range(2, 8), coordinates=grid), image(b"b", range(9, 15), coordinates=grid)]
    features = {b"a": np.arange(6.0)[:, None], b"b": np.arange(10.0, 16)[:, None]}
    expected = [[0] * 3, [1] * 3, *(grid + 2).tolist(), [5] * 3, *(grid + 6).tolist(), [9] * 3, [10] * 3, [11] * 3]
    for size in range(1, 18):
        sequence, text = Sequence([0] * 17, images=images), Sequence([0, 0])
        coordinates, found = [], {}
        for first in range(0, 17, size):
            sequence.computed, count = first, min(size, 17 - first)
            chunks = [Chunk(text, 2), Chunk(sequence, count, draft=(0,) * (first + count == 17))]
            inputs = image_inputs(chunks, [{}, features])
            assert inputs.coordinates[:2].tolist() == [[0] * 3, [1] * 3]
            coordinates += inputs.coordinates[2:].tolist()
            found |= dict(zip((inputs.rows - 2 + first).tolist(), inputs.features.ravel().tolist(), strict=True))
        assert coordinates == expected
        assert found == dict(zip([*range(2, 8), *range(9, 15)], [*range(6), *range(10, 16)], strict=True))
