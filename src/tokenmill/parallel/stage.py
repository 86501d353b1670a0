"""The shares of a model, as the one stage that the engine sees."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.backend import OpTrace
from tokenmill.ops.batch import Batch, EncoderBatch, Samples
from tokenmill.parallel.members import Facts, Member, Report
from tokenmill.parallel.shares import Share


class PartitionedStage:
    """Every member is told of every step. A group goes on to the next as soon as it has passed its rows along."""

    carries_tokens = False

    def __init__(self, shares: Sequence[Share], members: Sequence[Member], turn: threading.Lock) -> None:
        """`turn` is shared by all who call the same workers, which must meet their steps in the same order."""
        self._shares, self._members, self._turn = shares, members, turn
        facts: list[Facts] = [member.call("facts").result() for member in members]
        self.weight_bytes = sum(each.weight_bytes for each in facts)
        self.step_tokens = min(each.step_tokens for each, share in zip(facts, shares, strict=True) if share.layers)
        self._leaders = sorted({share.port.group[0] for share in shares})
        self.steps_in_flight = sum(bool(shares[rank].layers) for rank in self._leaders)
        self._reports: list[Report] = []

    @property
    def scratch_bytes(self) -> int:
        return sum(report.scratch_bytes for report in self._reports)

    @property
    def weight_bytes_read(self) -> int:
        return sum(report.weight_bytes_read for report in self._reports)

    def launch(self, batch: Batch) -> Callable[[], Samples]:
        # Masks and adjustments can be far larger than the rest, and only the share that samples reads them.
        bare = Batch(
            batch.token_ids, batch.chunks, batch.block_table, batch.output_rows, batch.draws, sources=batch.sources
        )
        futures = self._start("run", [batch if share.gives_result else bare for share in self._shares])
        return lambda: self._finish(futures)

    def run(self, batch: Batch) -> Samples:
        return self.launch(batch)()

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = self._finish(self._start("encode", [batch] * len(self._members)))
        return rows

    def swap_out(self, block: int, swap_block: int) -> None:
        for member in self._members:
            member.call("swap_out", block, swap_block)

    def swap_in(self, swap_block: int, block: int) -> None:
        for member in self._members:
            member.call("swap_in", swap_block, block)

    def traces(self) -> list[OpTrace]:
        """The members of a group work in step, so the first stands for all."""
        return [OpTrace(*trace) for rank in self._leaders for trace in self._reports[rank].traces]

    def measure_read_bandwidth(self) -> float:
        """A token passes the groups in turn, and the members of each read at the same time."""
        seconds = 0.0
        for leader in self._leaders:
            group = self._shares[leader].port.group
            rates = [self._members[rank].call("measure_read_bandwidth") for rank in group]
            if layers := len(self._shares[leader].layers):
                seconds += layers / max(1.0, sum(rate.result() for rate in rates))
        return self._shares[-1].layers.stop / seconds

    def _start(self, method: str, batches: Sequence[Batch | EncoderBatch]) -> list[Future[Report]]:
        with self._turn:
            return [member.call(method, batch) for member, batch in zip(self._members, batches, strict=True)]

    def _finish(self, futures: Sequence[Future[Report]]) -> Any:
        self._reports = [future.result() for future in futures]
        return self._reports[self._leaders[-1]].result
