from types import SimpleNamespace

import pytest

from tokenmill.errors import EngineError, OverloadedError
from tokenmill.server.submission import Submission
from tokenmill.types.request import Output


class Model:
    def __init__(self, max_concurrent, room=100):
        self.settings = SimpleNamespace(max_concurrent=max_concurrent)
        self.room, self.submitted, self.cancelled = room, [], []
        self.cancel = self.cancelled.append

    def submit(self, request):
        if len(self.submitted) >= self.room:
            raise OverloadedError("Full.")
        self.submitted.append(request)


def last(index):
    return Output(finish_reason="stop", index=index)


def test_copies_wait_for_the_first_token_of_their_prompt_and_for_a_place():
    model = Model(max_concurrent=3)
    submission = Submission(model, ["a0", "a1", "a2", "b0", "b1", "b2"], copies=3)
    assert model.submitted == ["a0", "b0"]
    submission.accept([Output("x")])
    assert model.submitted[2:] == ["a1"]
    for index in (0, 1, 2, 3, 5):
        submission.accept([last(index)])
        assert not submission.ending
    submission.accept([last(4)])
    assert (model.submitted[3:], submission.ending, submission.is_complete) == (["a2", "b1", "b2"], last(4), True)


def test_a_full_queue_delays_a_list_that_has_begun_and_refuses_one_that_has_not():
    model = Model(max_concurrent=8, room=1)
    submission = Submission(model, ["a", "b"], copies=1)
    with pytest.raises(OverloadedError):
        Submission(model, ["c"], copies=1)
    model.room = 2
    submission.accept([last(0)])
    assert model.submitted == ["a", "b"]


def test_one_failure_ends_all():
    model, failure = Model(max_concurrent=2), Output(finish_reason="error", error=EngineError("No."), index=1)
    submission = Submission(model, ["a", "b", "c"], copies=1)
    assert submission.accept([Output("x"), failure, Output("y")]) == [Output("x")]
    submission.cancel()
    assert (submission.ending, model.submitted, model.cancelled) == (failure, ["a", "b"], ["a"])


def test_nothing_more_is_submitted_once_cancelled_even_if_the_rest_finishes_anyway():
    model = Model(max_concurrent=1)
    submission = Submission(model, ["a", "b"], copies=1)
    submission.cancel()
    submission.accept([last(0)])
    assert (model.submitted, submission.ending.finish_reason) == (["a"], "abort")
