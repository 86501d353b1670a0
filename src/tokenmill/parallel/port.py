"""The handlers of a shard's Collective ops."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.graph import Rows
from tokenmill.parallel.links import Link


class Port:
    """A graph is divided long before there is a link, and `tokenmill plan` never makes one."""

    link: Link

    def __init__(self, rank: int, group: Sequence[int]) -> None:
        self.rank, self.group = rank, group
        self.vocabulary: range | None = None  # the tokens in this shard's table, if it lacks some
        self._foreign_rows = np.empty(0, np.int64)

    def localize(self, token_ids: NDArray[np.int32]) -> NDArray[np.int32]:
        """The next step's tokens as rows of this shard's table. `add_up_embeddings` drops those that it lacks."""
        if self.vocabulary is None:
            return token_ids
        rows = token_ids - np.int32(self.vocabulary.start)
        self._foreign_rows = np.flatnonzero((rows < 0) | (rows >= len(self.vocabulary)))
        rows[self._foreign_rows] = 0
        return rows

    def send(self, peers: Sequence[int], inputs: Sequence[Rows], _: Sequence[Rows]) -> None:
        for peer in peers:
            self.link.send(inputs[0], peer)

    def receive(self, peer: int, _: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        outputs[0][...] = self.link.receive(outputs[0], peer)

    def add_up(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        self.link.add_up(inputs[0], outputs[0], self.group)

    def add_up_embeddings(self, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        (total,) = outputs
        total[...] = inputs[0]
        total[self._foreign_rows] = 0
        self.link.add_up(total, total, self.group)

    def gather(self, columns: Sequence[range], inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        """For the first of the group, to which the others send their columns."""
        for peer, span in zip(self.group, columns, strict=True):
            place = outputs[0][:, span.start : span.stop]
            place[...] = inputs[0] if peer == self.rank else self.link.receive(place, peer)


def pad(left: int, inputs: Sequence[Rows], outputs: Sequence[Rows]) -> None:
    """Zeros on both sides."""
    outputs[0][...] = 0
    outputs[0][:, left : left + inputs[0].shape[1]] = inputs[0]
