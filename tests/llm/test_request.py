"""How a request hands its choices to the engine, and what the caller who waits for it sees."""

import pytest

from support.scripted import ScriptedModel, say
from tokenmill.config.settings import ModelSettings
from tokenmill.errors import AbortedError, EngineError, OverloadedError
from tokenmill.llm.request import Request
from tokenmill.types.request import Output, Prompt
from tokenmill.types.sampling import SamplingParams


class Model(ScriptedModel):
    """Names what it is given by its prompt and its seed, as in "a0"."""

    def __init__(self, max_concurrent, room=100):
        super().__init__(ModelSettings(source="mill", max_concurrent=max_concurrent))
        self.room, self.submitted, self.cancelled, self.generations = room, [], [], []

    def submit(self, generation):
        if len(self.submitted) >= self.room:
            raise OverloadedError("Full.")
        super().submit(generation)
        self.generations.append(generation)
        self.submitted.append(name_of(generation))

    def cancel(self, generation):
        self.cancelled.append(name_of(generation))


def name_of(generation):
    return f"{chr(generation.prompt_ids[0])}{generation.params.seed}"


def submitted(model, letters, n=1):
    request = Request(model, [Prompt([ord(letter)]) for letter in letters], SamplingParams(seed=0), n=n)
    request.submit()
    return request


def last(choice):
    return choice, Output(finish_reason="stop")


def test_further_choices_wait_for_the_first_token_of_their_prompt_and_for_a_place():
    model = Model(max_concurrent=3)
    request = submitted(model, "ab", n=3)
    assert model.submitted == ["a0", "b0"]
    request.accept([(0, Output("x"))])
    assert model.submitted[2:] == ["a1"]
    for choice in (0, 1, 2, 3, 5):
        request.accept([last(choice)])
        assert not request.is_over
    request.accept([last(4)])
    assert (model.submitted[3:], request.is_complete) == (["a2", "b1", "b2"], True)
    assert request.last_choice is model.generations[4].progress


def test_a_full_queue_delays_a_list_that_has_begun_and_refuses_one_that_has_not():
    model = Model(max_concurrent=8, room=1)
    request = submitted(model, "ab")
    with pytest.raises(OverloadedError):
        submitted(model, "c")
    model.room = 2
    request.accept([last(0)])
    assert model.submitted == ["a0", "b0"]


def test_one_failure_ends_all_after_the_events_that_came_before_it():
    model = Model(max_concurrent=2)
    request = submitted(model, "abc")
    say(model.generations[0], "x")
    model.generations[1].on_output(Output(finish_reason="error", error=EngineError("No.")))
    say(model.generations[0], "y")
    events = request.events()
    assert next(events).text == "x"
    with pytest.raises(EngineError, match="No"):
        next(events)
    assert (request.finish_reason, model.submitted, model.cancelled) == ("error", ["a0", "b0"], ["a0"])


def test_nothing_more_is_submitted_once_cancelled_even_if_the_rest_finishes_anyway():
    model = Model(max_concurrent=1)
    request = submitted(model, "ab")
    request.cancel()
    request.accept([last(0)])
    assert (model.submitted, request.finish_reason) == (["a0"], "abort")
    with pytest.raises(AbortedError):
        request.raise_if_failed()


def test_interleaved_choices_come_back_in_order_and_the_last_to_end_gives_the_timeline():
    model = Model(max_concurrent=2)
    request = submitted(model, "ab")
    first, second = model.generations
    say(first, "one ")
    say(second, "uno", finish_reason="stop")
    say(first, "two", finish_reason="length")
    answers = [(each.text, each.finish_reason) for each in request.completions()]
    assert answers == [("one two", "length"), ("uno", "stop")]
    assert request.timeline.tokens == first.timeline.tokens != second.timeline.tokens


def test_a_caller_that_no_longer_wants_the_answer_is_not_kept_waiting_by_a_silent_engine():
    model, checks = Model(max_concurrent=1), iter([None])
    request = submitted(model, "a")

    def check_wanted():
        if next(checks, "gone"):
            raise AbortedError

    with pytest.raises(AbortedError):
        request.completions(check_wanted)
    assert model.cancelled == ["a0"]
