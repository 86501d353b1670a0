import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.stats import Distribution, nearest_rank, summarize, throughput


def test_worked_values():
    assert summarize([0.4, 0.8, 0.6, 1.0]) == Distribution(4, 0.7, 0.4, 1.0, 0.6, 1.0, 1.0, ("p95", "p99"))
    assert (throughput(12, 3.0, 5.0), throughput(12, 3.0, 3.0)) == (6.0, None)


def test_floating_point_does_not_move_a_rank():
    assert [nearest_rank(range(1, 101), percent / 100) for percent in range(1, 101)] == list(range(1, 101))


@given(st.lists(st.floats(0, 1e6), min_size=1))
def test_the_median_is_numpys_inverted_cdf(samples):
    assert summarize(samples).p50 == np.quantile(samples, 0.5, method="inverted_cdf")


def test_a_tail_is_unreliable_while_it_is_simply_the_largest_sample():
    thin = {count: summarize(range(count)).unreliable for count in (0, 19, 20, 99, 100)}
    assert thin == {0: ("p50", "p95", "p99"), 19: ("p95", "p99"), 20: ("p99",), 99: ("p99",), 100: ()}
