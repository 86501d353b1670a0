"""What every backend provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tokenmill.ops.batch import Batch, EncoderBatch, Samples
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class KvPool:
    dtype: str
    blocks: int
    swap_blocks: int = 0
    host_layers: int = 0  # on a GPU: the last so many layers keep their blocks in the host's memory


@dataclass(frozen=True)
class OpTrace:
    name: str
    seconds: float
    excerpt: Sequence[float]  # the first few values of its output's last row


def whole_chunks(batch: EncoderBatch) -> NDArray[np.int32]:
    """The sequences, as a Batch describes its chunks."""
    blocks = -(-batch.lengths // BLOCK_TOKENS)
    return np.stack([np.zeros_like(blocks), batch.lengths, blocks.cumsum() - blocks], axis=1, dtype=np.int32)


class ModelRunner(Protocol):
    """A loaded graph with its KV cache."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...

    @property
    def weight_bytes_read(self) -> int:
        """Of the matrices that the latest `run` or `encode` multiplied by; of experts, only the chosen ones count."""

    def run(self, batch: Batch) -> Samples: ...

    def encode(self, batch: EncoderBatch) -> NDArray[np.float32]:
        """Runs the graph's encoder or, if it has none, the graph itself, and gives the last op's rows.

        That is a row per token, or per output row after SelectOutputs, and nothing after StoreSource.
        """

    def swap_out(self, block: int, swap_block: int) -> None: ...

    def swap_in(self, swap_block: int, block: int) -> None: ...

    def traces(self) -> list[OpTrace]:
        """Of the latest step: one per op, then one for sampling unless it was an `encode`."""

    def measure_read_bandwidth(self) -> float:
        """Bytes per second at which the weights can be read, which bounds one user's decoding."""


@runtime_checkable
class OverlappingRunner(ModelRunner, Protocol):
    """Computes while the engine goes on: a GPU, or a pipeline of workers.

    Steps, swaps and `encode` take effect on the cache in the order of the calls, whatever is still in flight.
    `traces` and `weight_bytes_read` describe the step that was last waited for, and do not wait themselves.
    """

    @property
    def steps_in_flight(self) -> int:
        """How many the engine may launch before it waits for the first."""

    @property
    def step_tokens(self) -> int:
        """The most prompt tokens that a step should have."""

    @property
    def carries_tokens(self) -> bool:
        """Whether a token id may be negative: ~n stands for the token that output n of the previous launch draws.

        If so, two steps in flight hold the same sequences. If not, the engine deals the sequences out among the steps.
        """

    def launch(self, batch: Batch) -> Callable[[], Samples]:
        """Starts a step, and gives the function that waits for it. Those are called once each, in order."""


class Backend(Protocol):
    @property
    def instruction_set(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def load(self, graph: Graph, encodings: Mapping[Weight, Encoding], pool: KvPool) -> ModelRunner: ...
