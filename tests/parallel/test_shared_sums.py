from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tokenmill.parallel.shared_sums import SharedSums, meeting_place

SHAPES = [(1, 7), (0, 96), (16, 2048), (150, 3000), (3, 32)] * 4  # the fourth goes in pieces


@pytest.mark.parametrize("group_size", [2, 5])
def test_every_rank_gets_the_sum_in_the_order_of_the_ranks(group_size):
    with meeting_place(group_size) as path:
        ends = [SharedSums(path, rank, group_size) for rank in range(group_size)]
    assert not Path(path).exists()

    chance = np.random.default_rng(group_size)
    terms = [chance.standard_normal((group_size, rows, width + 5), np.float32)[..., :width] for rows, width in SHAPES]
    expected = [sum(each[1:], each[0]) for each in terms]

    def add_up_all(rank):
        for each in terms:
            ends[rank].add_up(each[rank], each[rank])

    with ThreadPoolExecutor(group_size) as pool:
        list(pool.map(add_up_all, range(group_size)))
    for each, total in zip(terms, expected, strict=True):
        assert (each == total).all()
