from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tokenmill.parallel.shared_sums import SharedSums, meeting_place

SHAPES = [(1, 7), (0, 96), (16, 2048), (150, 3000), (3, 32)] * 4  # the fourth goes in pieces


@pytest.mark.parametrize("members", [2, 5])
def test_every_member_gets_the_sum_in_the_members_order(members):
    with meeting_place(members) as path:
        ends = [SharedSums(path, member, members) for member in range(members)]
    assert not Path(path).exists()

    chance = np.random.default_rng(members)
    terms = [chance.standard_normal((members, rows, width + 5), np.float32)[..., :width] for rows, width in SHAPES]
    expected = [sum(each[1:], each[0]) for each in terms]

    def add_up_all(member):
        for each in terms:
            ends[member].add_up(each[member], each[member])

    with ThreadPoolExecutor(members) as pool:
        list(pool.map(add_up_all, range(members)))
    for each, total in zip(terms, expected, strict=True):
        assert (each == total).all()
