"""Quantising on the device, against the CPU's quantiser."""

import numpy as np
import pytest

from support.graphs import cpu, cuda, held_values, weight
from tokenmill.ops.weights import Encoding


@pytest.mark.parametrize("dtype", ["Q8", "Q6", "Q5", "Q4", "Q3H", "Q3", "Q2"])
def test_a_gpu_holds_the_values_that_a_cpu_does(dtype, monkeypatch):
    monkeypatch.setattr("tokenmill.backends.cuda.weights.loading._SLICE_ELEMENTS", 1)  # a panel at a time
    random = np.random.default_rng(0)
    values = random.standard_t(5, (45, 200)).astype(np.float32) / 50
    encoding = Encoding(dtype, weight(random.lognormal(size=200)), delta_ratio=0.004)
    ours, theirs = (held_values(backend, weight(values), encoding) for backend in (cuda(), cpu()))
    assert np.isclose(ours, theirs, rtol=0, atol=1e-6).mean() > 0.99  # the order of a sum can break a tie
    assert np.square(ours - values).mean() == pytest.approx(np.square(theirs - values).mean(), rel=0.005)
