"""What every backend provides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenmill.ops.batch import Batch, Samples
from tokenmill.ops.graph import Graph
from tokenmill.ops.weights import Encoding, Weight

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class KvPool:
    dtype: str
    blocks: int
    swap_blocks: int = 0


@dataclass(frozen=True)
class OpTrace:
    name: str
    seconds: float
    excerpt: Sequence[float]  # the first few values of its output's last row


class Stage(Protocol):
    """A loaded graph with its KV cache."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...

    def run(self, batch: Batch) -> Samples: ...

    def swap_out(self, block: int, swap_block: int) -> None: ...

    def swap_in(self, swap_block: int, block: int) -> None: ...

    def traces(self) -> list[OpTrace]:
        """Of the latest step: one per op, then one for sampling."""

    def measure_read_bandwidth(self) -> float:
        """Bytes per second at which the weights can be read, which bounds one user's decoding."""


class Backend(Protocol):
    @property
    def instruction_set(self) -> str: ...

    @property
    def threads(self) -> int: ...

    def load(self, graph: Graph, encodings: Mapping[Weight, Encoding], pool: KvPool) -> Stage: ...
