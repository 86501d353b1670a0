import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.types.timeline import Timeline

stamp = st.none() | st.floats(0, 100)


def test_worked_stages():
    stamps = {"received": 1, "queued": 3, "scheduled": 6, "tokens": [10, 12, 15], "post_processed": 21, "sent": 28}
    timeline = Timeline(0, 0, **stamps)
    assert list(timeline.stages().values()) == [1, 0, 2, 3, 0, 4, 5, 6, 7]
    assert list(Timeline(0, 0, **stamps, image_encoding_s=2.5).stages().values()) == [1, 0, 2, 3, 2.5, 1.5, 5, 6, 7]
    assert (timeline.ttft_s, timeline.gaps_s, timeline.end_to_end_s) == (10, [2, 3], 28)


def test_a_request_that_leaves_the_queue_has_spent_its_time_there():
    stages = Timeline(0, 0, received=1, queued=2, sent=9).stages()
    assert {name: seconds for name, seconds in stages.items() if seconds} == {"receive": 1, "validation": 1, "queue": 7}


@given(st.tuples(stamp, stamp, stamp, stamp), st.floats(0, 100), st.lists(st.floats(0, 100)).map(sorted), stamp, stamp)
def test_stages_are_never_negative_and_add_up_whatever_is_stamped(arrival, encoding_s, tokens, done, sent):
    timeline = Timeline(0, 0, *arrival, encoding_s, tokens, done, sent)
    assert min(timeline.stages().values()) >= 0
    assert sum(timeline.stages().values()) == pytest.approx(timeline.end_to_end_s)
