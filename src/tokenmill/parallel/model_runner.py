"""The shards of a model, as the one runner that the engine sees."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.backend import OpTrace
from tokenmill.ops.batch import Batch, EncoderBatch, Samples
from tokenmill.ops.cache import BlockCopy
from tokenmill.parallel.ranks import Facts, LoadedShard, Rank, StepReport
from tokenmill.parallel.shards import Shard

_Input = TypeVar("_Input", Batch, EncoderBatch)


class PartitionedRunner:
    """Every rank is told of every step. A group goes on to the next as soon as it has passed its rows along."""

    carries_tokens = False

    def __init__(self, shards: Sequence[Shard], ranks: Sequence[Rank], turn: threading.Lock) -> None:
        """`turn` is shared by all who call the same workers, which must meet their steps in the same order."""
        self._shards, self._ranks, self._turn = shards, ranks, turn
        facts: list[Facts] = [rank.call(LoadedShard.facts).result() for rank in ranks]
        self.weight_bytes = sum(each.weight_bytes for each in facts)
        self.step_tokens = min(each.step_tokens for each, shard in zip(facts, shards, strict=True) if shard.multiplies)
        self._block_bytes = np.array([each.block_bytes for each in facts], np.int64)  # [ranks, groups]
        self.block_bytes: tuple[int, ...] = tuple(self._block_bytes.sum(0).tolist())
        self._leaders = sorted({shard.port.group[0] for shard in shards})
        self.steps_in_flight = sum(bool(shards[rank].layers) for rank in self._leaders)
        self._reports: list[StepReport] = []

    @property
    def scratch_bytes(self) -> int:
        return sum(report.scratch_bytes for report in self._reports)

    @property
    def weight_bytes_read(self) -> int:
        return sum(report.weight_bytes_read for report in self._reports)

    def launch(self, batch: Batch) -> Callable[[], Samples]:
        # Masks and adjustments can be far larger than the rest, and only the shard that samples reads them.
        bare = Batch(
            batch.token_ids,
            batch.chunks,
            batch.block_table,
            batch.output_rows,
            batch.sampling_rows,
            sources=batch.sources,
            states=batch.states,
            images=batch.images,
        )
        futures = self._start(LoadedShard.run, [batch if shard.gives_result else bare for shard in self._shards])
        return lambda: self._finish(futures)

    def run(self, batch: Batch) -> Samples:
        return self.launch(batch)()

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = self._finish(self._start(LoadedShard.encode, [batch] * len(self._ranks)))
        return rows

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for rank in self._ranks:
            rank.call(LoadedShard.copy_blocks, copies)

    def read_block(self, group: int, block: int) -> Callable[[], list[NDArray[np.uint8]]]:
        futures = [rank.call(LoadedShard.read_block, group, block) for rank in self._ranks]
        return lambda: [piece for future in futures for piece in future.result()]

    def write_block(self, group: int, block: int, content: NDArray[np.uint8]) -> None:
        parts = np.split(content, self._block_bytes[:-1, group].cumsum())
        for rank, part in zip(self._ranks, parts, strict=True):
            rank.call(LoadedShard.write_block, group, block, part)

    def traces(self) -> list[OpTrace]:
        """The ranks of a group work in step, so the first stands for all."""
        return [OpTrace(*trace) for rank in self._leaders for trace in self._reports[rank].traces]

    def measure_read_bandwidth(self) -> float:
        """A token passes the groups in turn, and the ranks of each read at the same time.

        Each group counts by what it read in the latest step, so there must have been one.
        """
        total_bytes = seconds = 0.0
        for leader in self._leaders:
            group = self._shards[leader].port.group
            rates = [self._ranks[rank].call(LoadedShard.measure_read_bandwidth) for rank in group]
            size = sum(self._reports[rank].weight_bytes_read for rank in group)
            total_bytes, seconds = total_bytes + size, seconds + size / max(1.0, sum(rate.result() for rate in rates))
        return total_bytes / seconds

    def _start(
        self, method: Callable[[LoadedShard, _Input], StepReport], batches: Sequence[_Input]
    ) -> list[Future[StepReport]]:
        with self._turn:
            return [rank.call(method, batch) for rank, batch in zip(self._ranks, batches, strict=True)]

    def _finish(self, futures: Sequence[Future[StepReport]]) -> Any:
        self._reports = [future.result() for future in futures]
        return self._reports[self._leaders[-1]].result
