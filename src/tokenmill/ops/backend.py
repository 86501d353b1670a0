"""What every backend provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.batch import Batch, EncoderBatch, Samples
from tokenmill.ops.cache import BLOCK_TOKENS, BlockCopy, PoolSizes
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight


@dataclass(frozen=True)
class OpTrace:
    name: str
    seconds: float
    excerpt: Sequence[float]  # the first few values of its output's last row


def whole_chunks(batch: EncoderBatch) -> NDArray[np.int32]:
    """Describes the sequences as a Batch describes its chunks."""
    blocks = -(-batch.lengths // BLOCK_TOKENS)
    return np.stack([np.zeros_like(blocks), batch.lengths, blocks.cumsum() - blocks], axis=1, dtype=np.int32)


class BlockStore(Protocol):
    """Holds the bytes of the cache's blocks. Each call takes effect after the steps that were launched before it."""

    @property
    def block_bytes(self) -> tuple[int, ...]:
        """Gives the length of what `read_block` reads, for each group."""

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None: ...

    def read_block(self, group: int, block: int) -> Callable[[], list[NDArray[np.uint8]]]:
        """Starts to copy a block to the host. Any thread may call the result, which waits for the pieces."""

    def write_block(self, group: int, block: int, content: NDArray[np.uint8]) -> None:
        """`content` is the pieces that `read_block` gave, joined."""


class ModelRunner(BlockStore, Protocol):
    """A loaded graph with its cache."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def weight_bytes_read(self) -> int:
        """Counts the matrices that the latest `run` or `encode` multiplied by, and so only the chosen experts."""

    def run(self, batch: Batch) -> Samples: ...

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        """Runs the graph's encoder or, if it has none, the graph itself, and gives the last op's rows.

        That is a row per token, or per output row after SelectOutputs, and nothing after StoreSource.
        """

    def traces(self) -> list[OpTrace]:
        """Describes the latest step op by op, and then its sampling, unless it was an `encode`."""

    def measure_read_bandwidth(self) -> float:
        """Gives the bytes per second at which the weights can be read, which bounds one user's decoding."""


@runtime_checkable
class OverlappingRunner(ModelRunner, Protocol):
    """Computes while the engine goes on: a GPU, or a pipeline of workers.

    Steps, copies and `encode` take effect on the cache in the order of the calls, whatever is still in flight.
    `traces` and `weight_bytes_read` describe the step that was last waited for, and do not wait themselves.
    """

    @property
    def steps_in_flight(self) -> int:
        """The engine may launch this many steps before it waits for the first."""

    @property
    def step_tokens(self) -> int:
        """A step should have at most this many prompt tokens."""

    @property
    def carries_tokens(self) -> bool:
        """Says whether a token id may be negative: ~n is the token that output n of the previous launch samples.

        If so, two steps in flight hold the same sequences. If not, the engine deals the sequences out among the steps.
        """

    def launch(self, batch: Batch) -> Callable[[], Samples]:
        """Starts a step, and gives the function that waits for it. Those are called once each, in order."""


@runtime_checkable
class CompilingRunner(ModelRunner, Protocol):
    """Compiles each kernel when a step first needs it, which would stall every request in that step."""

    def warm_up(self, users: int) -> None:
        """Compiles all that steps of so many users can need. The cache must still be empty."""


@runtime_checkable
class MtpRunner(ModelRunner, Protocol):
    """Can also run its graph's MTP layer, which leaves `traces` and `weight_bytes_read` as they were."""

    @property
    def hidden_states(self) -> NDArray[np.float32]:
        """Gives the last hidden state of each token of the latest `run`, or of each output of the latest `run_mtp`."""

    def run_mtp(self, batch: Batch, hidden_states: NDArray[np.float32]) -> Samples:
        """Takes for each token the hidden state of the position before it."""


class Backend(Protocol):
    @property
    def instruction_set(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def load(self, graph: Graph, encodings: Mapping[Weight, Encoding], pools: PoolSizes) -> ModelRunner: ...
