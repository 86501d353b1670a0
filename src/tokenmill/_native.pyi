"""The C++ kernels in csrc/. Objects refer to their arguments without owning them; the caller keeps those alive."""

from collections.abc import Callable, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

PANEL_ROWS: int
BLOCK_TOKENS: int
MAX_HEAD_DIM: int

def passes_self_test(instruction_set: str, /) -> bool:
    """Holds a set that has never run on its hardware to the one below it. Any other set passes."""

def instruction_sets() -> list[str]:
    """Those this processor can run, the fastest first."""

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...

def meet(arrivals: NDArray[np.uint64], group_size: int, /) -> None:
    """A barrier between processes that share this counter."""

def int8_peak(isa: str, pool: ThreadPool, /) -> float:
    """Multiply-adds per second, measured for some tens of milliseconds."""

def dot_rows(codes: NDArray[np.int8], query: NDArray[np.int16], products: NDArray[np.float32], /) -> None:
    """Write each row's product with the query, exactly, to `products`."""

def read_bandwidth(isa: str, pool: ThreadPool, memory: NDArray[np.uint8], /) -> float:
    """Bytes per second for all threads: the better of one pass with prefetching and one without."""

def packed_bytes(dtype: str, rows: int, columns: int, /) -> int: ...

class Matrix:
    def __init__(
        self, isa: str, dtype: str, rows: int, columns: int, memory: NDArray[np.uint8], codebook: NDArray[np.uint32], /
    ) -> None: ...
    def load_floats(
        self,
        first_row: int,
        stored: NDArray[np.uint8],
        stored_type: str,
        importance: NDArray[np.float32],
        delta_ratio: float,
        /,
    ) -> None:
        """Packs whole panels of rows of floats. It releases the GIL, and calls for different rows may overlap."""
    def load_blocks(self, first_row: int, blocks: NDArray[np.uint8], /) -> None:
        """Does the same for stored blocks of the matrix's own type, given as [rows, blocks, bytes of a block]."""
    def save_outliers(self) -> bytes: ...
    def load_outliers(self, saved: NDArray[np.uint8], /) -> int:
        """Takes what `save_outliers` gave from the front of `saved`, and gives how many bytes that was."""

    @property
    def outlier_bytes(self) -> int: ...

class KvType(Enum):
    F32 = 0
    F16 = 1
    Q16 = 2
    Q8 = 3

def kv_head_bytes(dtype: KvType, head_dim: int, /) -> int:
    """Keys and values of one head of one layer, for a block of tokens."""

class KvCache:
    def __init__(
        self,
        dtype: KvType,
        group: int,
        layers: int,
        kv_heads: int,
        head_dim: int,
        window: int,
        pool: NDArray[np.uint8],
        /,
    ) -> None:
        """`group` is its row of a block table, a window of 0 is none, and `pool` is [blocks, bytes]."""

class StatePool:
    def __init__(self, group: int, pool: NDArray[np.uint8], /) -> None:
        """`pool` is [blocks, bytes]."""

class Activation(Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4
    relu2 = 5
    sigmoid = 6
    clamped_swiglu = 7

class Buffer:
    def __init__(self, width: int, /) -> None: ...
    @property
    def nbytes(self) -> int: ...

class Op: ...

class Index(Enum):
    token = 0
    position = 1
    token_type = 2

class Embed(Op):
    def __init__(
        self, table: Matrix, index: Index, offset: int, scale: float, residual: Buffer | None, output: Buffer, /
    ) -> None: ...

class Add(Op):
    def __init__(self, left: Buffer, right: Buffer, scale: float, output: Buffer, /) -> None: ...

class Gate(Op):
    def __init__(
        self, gate: Buffer, source: Buffer, activation: Activation, residual: Buffer | None, output: Buffer, /
    ) -> None: ...

class HeadLinear(Op):
    def __init__(
        self, source: Buffer, matrices: Sequence[Matrix], heads: Buffer, results: Buffer, output: Buffer, /
    ) -> None: ...

class JoinHeads(Op):
    def __init__(self, first: Buffer, second: Buffer, heads: int, output: Buffer, /) -> None: ...

class SelectColumns(Op):
    def __init__(self, source: Buffer, start: int, output: Buffer, /) -> None: ...

class Convolution(Op):
    def __init__(
        self,
        source: Buffer,
        kernel: NDArray[np.float32],
        bias: NDArray[np.float32],
        activation: Activation,
        states: StatePool,
        offset: int,
        output: Buffer,
        /,
    ) -> None:
        """Its state begins `offset` floats into each block."""

class Recurrence(Op):
    def __init__(
        self,
        inputs: Sequence[Buffer],
        key_dim: int,
        key_heads: Sequence[int],
        decay: NDArray[np.float32],
        step_bias: NDArray[np.float32],
        skip: NDArray[np.float32],
        states: StatePool,
        offset: int,
        output: Buffer,
        /,
    ) -> None: ...

class ImageRows(Op):
    def __init__(self, source: Buffer | None, start: int, adds: bool, output: Buffer, /) -> None: ...

class SelectOutputs(Op):
    def __init__(self, source: Buffer, output: Buffer, /) -> None: ...

class Collective(Op):
    def __init__(
        self,
        inputs: Sequence[Buffer],
        handler: Callable[[list[NDArray[np.float32]], list[NDArray[np.float32]]], None],
        selected: bool,
        outputs: Sequence[Buffer],
        /,
    ) -> None: ...

class Norm(Op):
    def __init__(
        self,
        source: Buffer,
        group: int,
        subtract_mean: bool,
        epsilon: float,
        gain: NDArray[np.float32],
        bias: NDArray[np.float32],
        output: Buffer,
        /,
    ) -> None:
        """The gain is as long as a group of columns, or as the row."""

class Finish:
    def __init__(self, activation: Activation, scale: float, soft_cap: float, /) -> None:
        """A cap of 0 is none."""

class Linear(Op):
    def __init__(
        self,
        source: Buffer,
        matrices: Sequence[Matrix],
        biases: Sequence[NDArray[np.float32]],
        finish: Finish,
        gated: bool,
        residual: Buffer | None,
        outputs: Sequence[Buffer],
        /,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        sigmoid: bool,
        selection_bias: Sequence[float],
        groups: int,
        top_groups: int,
        renormalize: bool,
        scales: Sequence[float],
        /,
    ) -> None: ...

class Experts(Op):
    def __init__(
        self,
        source: Buffer,
        router_logits: Buffer,
        matrices: Sequence[Matrix],
        biases: Sequence[NDArray[np.float32]],
        activation: Activation,
        routing: Routing,
        residual: Buffer | None,
        inner: Buffer,
        results: Buffer,
        output: Buffer,
        /,
    ) -> None:
        """`matrices` has each expert's gate (if any), up and down. Layers may share `inner` and `results`."""

class Rotary:
    def __init__(
        self, frequencies: NDArray[np.float32], adjacent_pairs: bool, magnitude: float, axes: Sequence[int], /
    ) -> None: ...

class Scoring:
    def __init__(
        self,
        scale: float,
        rotary: Rotary | None,
        soft_cap: float,
        window: int,
        looks_ahead: bool,
        slopes: Sequence[float],
        distance_bias: Sequence[float],
        sinks: Sequence[float],
        growth_rate: float,
        growth_period: int,
        /,
    ) -> None:
        """What is not used is None, 0 or empty. Ops copy it, all but the rotary."""

class StoreKeys(Op):
    def __init__(self, key: Buffer, value: Buffer, cache: KvCache, layer: int, rotary: Rotary | None, /) -> None: ...

class CachedAttention(Op):
    def __init__(
        self, query: Buffer, cache: KvCache, layer: int, cross: bool, scoring: Scoring, output: Buffer, /
    ) -> None: ...

class CausalAttention(Op):
    def __init__(
        self, query: Buffer, key: Buffer, value: Buffer, cache: KvCache, layer: int, scoring: Scoring, output: Buffer, /
    ) -> None: ...

class EncoderAttention(Op):
    def __init__(
        self, query: Buffer, key: Buffer, value: Buffer, kv_heads: int, scoring: Scoring, output: Buffer, /
    ) -> None: ...

class OpTrace:
    seconds: float
    excerpt: list[float]

class Program:
    def __init__(
        self, isa: str, pool: ThreadPool, caches: Sequence[KvCache], ops: Sequence[Op], output: Buffer, /
    ) -> None: ...
    def run(
        self,
        token_ids: NDArray[np.int32],
        chunks: NDArray[np.int32],
        block_table: NDArray[np.int32],
        output_rows: NDArray[np.int32],
        sources: NDArray[np.int32],
        states: NDArray[np.int32],
        image_rows: NDArray[np.int32],
        features: NDArray[np.float32],
        coordinates: NDArray[np.int32],
        lookahead: NDArray[np.int32],
        sampling_rows: NDArray[np.uint8],
        adjustments: NDArray[np.uint8],
        masked_outputs: NDArray[np.int32],
        masks: NDArray[np.uint32],
        tokens: NDArray[np.int32],
        logprobs: NDArray[np.float32],
        candidate_ids: NDArray[np.int32],
        candidate_logits: NDArray[np.float32],
        candidate_logprobs: NDArray[np.float32],
        top_ids: NDArray[np.int32],
        top_logprobs: NDArray[np.float32],
        logits: NDArray[np.float32],
        /,
    ) -> None:
        """One step, without the GIL. Fills the arrays from `tokens` on; all but the first two of those may be empty."""
    def encode(
        self,
        token_ids: NDArray[np.int32],
        chunks: NDArray[np.int32],
        block_table: NDArray[np.int32],
        output_rows: NDArray[np.int32],
        token_types: NDArray[np.int32],
        image_rows: NDArray[np.int32],
        features: NDArray[np.float32],
        coordinates: NDArray[np.int32],
        lookahead: NDArray[np.int32],
        rows: NDArray[np.float32],
        /,
    ) -> None:
        """Likewise, but copies the output into `rows`, unless that is empty."""
    def traces(self) -> list[OpTrace]:
        """Of the latest step: one per op, then one for sampling or copying."""
    @property
    def weight_bytes_read(self) -> int: ...
    @property
    def scratch_bytes(self) -> int: ...
