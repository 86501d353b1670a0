import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import Histogram as ReferenceHistogram

from tokenmill.telemetry.exporters.histogram import (
    FIRST_TOKEN_BOUNDS,
    GAP_BOUNDS,
    REQUEST_BOUNDS,
    Histogram,
    token_bounds,
)


@given(st.lists(st.lists(st.floats(0, 200) | st.sampled_from(GAP_BOUNDS), max_size=20), max_size=4))
def test_batches_count_as_prometheus_client_counts_single_samples(batches):
    ours, reference = Histogram(GAP_BOUNDS), ReferenceHistogram("gaps", "", buckets=GAP_BOUNDS, registry=None)
    for batch in batches:
        ours.observe(batch)
        for sample in batch:
            reference.observe(sample)

    samples = reference.collect()[0].samples
    assert ours.cumulative() == [(float(each.labels["le"]), each.value) for each in samples if "le" in each.labels]
    assert ours.sum == pytest.approx(next(each.value for each in samples if each.name == "gaps_sum"))


def test_repeated_samples():
    histogram = Histogram([1, 8])
    histogram.observe([1, 2, 8, 9], [100, 10, 5, 1])
    assert histogram.cumulative() == [(1, 100), (8, 115), (math.inf, 116)]
    assert histogram.sum == 169


@pytest.mark.parametrize("bounds", [FIRST_TOKEN_BOUNDS, GAP_BOUNDS, REQUEST_BOUNDS])
def test_time_buckets_are_narrow_from_a_millisecond_to_over_a_minute(bounds):
    assert bounds[0] <= 0.001
    assert bounds[-1] > 60
    assert all(1 < upper / lower <= 2.5 for lower, upper in pairwise(bounds))


@pytest.mark.parametrize(
    ("max_context", "last"), [(2, 2), (1000, 1000), (1001, 2000), (8192, 10_000), (131_072, 200_000)]
)
def test_token_buckets_end_with_the_first_that_holds_the_context(max_context, last):
    assert token_bounds(max_context)[-1] == last
