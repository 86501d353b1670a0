"""The C++ kernels in csrc/. Objects refer to their arguments without owning them; the caller keeps those alive."""

from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

PANEL_ROWS: int
BLOCK_TOKENS: int
MAX_HEAD_DIM: int

def instruction_sets() -> list[str]:
    """Those this processor can run, the fastest first."""

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...

def read_memory(isa: str, pool: ThreadPool, memory: NDArray[np.uint8], /) -> None:
    """Read it once with all threads, to be timed."""

def packed_bytes(dtype: str, rows: int, columns: int, /) -> int: ...

class Matrix:
    def __init__(self, isa: str, dtype: str, rows: int, columns: int, memory: NDArray[np.uint8], /) -> None: ...
    def load_rows(
        self,
        first_row: int,
        stored: NDArray[np.uint8],
        stored_type: str,
        importance: NDArray[np.float32],
        delta_ratio: float,
        /,
    ) -> None:
        """Pack whole panels of rows. Releases the GIL; calls for different rows may overlap."""
    @property
    def outlier_bytes(self) -> int: ...

class KvType(Enum):
    F32 = 0
    F16 = 1
    Q8 = 2

def kv_head_bytes(dtype: KvType, head_dim: int, /) -> int:
    """Keys and values of one head of one layer, for a block of tokens."""

class KvCache:
    def __init__(self, dtype: KvType, layers: int, kv_heads: int, head_dim: int, pool: NDArray[np.uint8], /) -> None:
        """`pool` is [blocks, bytes]."""

class Activation(Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4

class Buffer:
    def __init__(self, width: int, /) -> None: ...
    @property
    def nbytes(self) -> int: ...

class Rotary:
    def __init__(self, frequencies: NDArray[np.float32], adjacent_pairs: bool, /) -> None: ...

class Op: ...

class Embed(Op):
    def __init__(self, table: Matrix, by_position: bool, residual: Buffer | None, output: Buffer, /) -> None: ...

class SelectOutputs(Op):
    def __init__(self, source: Buffer, output: Buffer, /) -> None: ...

class Norm(Op):
    def __init__(
        self,
        source: Buffer,
        subtract_mean: bool,
        epsilon: float,
        gain: NDArray[np.float32],
        bias: NDArray[np.float32],
        output: Buffer,
        /,
    ) -> None: ...

class Linear(Op):
    def __init__(
        self,
        source: Buffer,
        matrices: Sequence[Matrix],
        biases: Sequence[NDArray[np.float32]],
        activation: Activation,
        gated: bool,
        residual: Buffer | None,
        outputs: Sequence[Buffer],
        /,
    ) -> None: ...

class Attention(Op):
    def __init__(
        self,
        query: Buffer,
        key: Buffer,
        value: Buffer,
        cache: KvCache,
        layer: int,
        scale: float,
        rotary: Rotary | None,
        output: Buffer,
        /,
    ) -> None: ...

class OpTrace:
    seconds: float
    excerpt: list[float]

class Program:
    def __init__(self, isa: str, pool: ThreadPool, cache: KvCache, ops: Sequence[Op], output: Buffer, /) -> None: ...
    def run(
        self,
        token_ids: NDArray[np.int32],
        chunks: NDArray[np.int32],
        block_table: NDArray[np.int32],
        output_rows: NDArray[np.int32],
        draws: NDArray[np.uint8],
        tokens: NDArray[np.int32],
        logprobs: NDArray[np.float32],
        candidate_ids: NDArray[np.int32],
        candidate_logits: NDArray[np.float32],
        logits: NDArray[np.float32],
        /,
    ) -> None:
        """One step, without the GIL. Fills the last five arrays; the last three may be empty."""
    def traces(self) -> list[OpTrace]:
        """Of the latest step: one per op, then one for sampling."""
    @property
    def scratch_bytes(self) -> int: ...
