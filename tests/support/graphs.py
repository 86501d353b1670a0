"""Small graphs and batches, for running single ops on any backend."""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from support.interpreted import speed_up_interpreter
from tokenmill import _native
from tokenmill.backends.cpu import CpuBackend
from tokenmill.backends.cpu import memory as cpu_memory
from tokenmill.backends.cuda import CudaBackend
from tokenmill.backends.cuda import memory as cuda_memory
from tokenmill.backends.reference import ReferenceBackend
from tokenmill.ops.batch import SAMPLING_ROW, Batch, EncoderBatch
from tokenmill.ops.cache import BLOCK_TOKENS, CacheGroup, PoolSizes
from tokenmill.ops.graph import Graph, Rotary, Scoring
from tokenmill.ops.weights import Encoding, Weight

INSTRUCTION_SETS = _native.instruction_sets()
TARGETS = [*INSTRUCTION_SETS, "cuda"]
NUMPY_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
REFERENCE = ReferenceBackend()
SCORING_VARIANTS = [
    "plain",
    "window of 1",
    "short window",
    "long window",
    "slopes",
    "distance bias",
    "cap",
    "magnitude",
    "all",
]
# What each activation makes of a gate and the value that it gates, in float64.
GATES = {
    None: lambda gate, x: gate * x,
    "silu": lambda gate, x: gate / (1 + np.exp(-gate)) * x,
    "sigmoid": lambda gate, x: x / (1 + np.exp(-gate)),
    "relu2": lambda gate, x: gate.clip(0) ** 2 * x,
    "clamped_swiglu": lambda gate, x: gate.clip(max=7) / (1 + np.exp(-1.702 * gate.clip(max=7))) * (x.clip(-7, 7) + 1),
}


def cpu(instruction_set=None, threads=2):
    return CpuBackend(threads, instruction_set)


def cuda():
    """On the first GPU or, without one, in Triton's interpreter."""
    speed_up_interpreter()
    return CudaBackend(0)


def backend_for(target, threads=2):
    """One of TARGETS, "cpu" or "reference"."""
    if target == "reference":
        return REFERENCE
    return cuda() if target == "cuda" else cpu(None if target == "cpu" else target, threads)


def matrix_bytes(target, matrix, dtype):
    return (cuda_memory if target == "cuda" else cpu_memory).matrix_bytes(matrix, dtype)


def assert_repeats(target, found, expected, has_halves=False):
    """Bit for bit on a CPU. On a GPU the order of a sum depends on the batch, which can tip a rounding to 16 bits."""
    tolerance = (2.0**-10 if has_halves else 1e-5) * np.abs(expected).max() if target == "cuda" else 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@dataclass
class MemoryTensor:
    shape: tuple
    dtype: str
    raw: np.ndarray

    def read_rows(self, start, stop):
        return self.raw[start:stop]


def weight(values, dtype="F32"):
    raw = np.ascontiguousarray(np.atleast_2d(values), NUMPY_TYPES[dtype]).view(np.uint8)
    return Weight("test", None, values.shape, MemoryTensor(values.shape, dtype, raw))


class UniformGraph(Graph):
    """All of its attention has heads of one number and size."""

    def __init__(self, kv_heads, head_dim, layers):
        group = CacheGroup(kind="full", layers=tuple(range(layers)), kv_heads=kv_heads, head_dim=head_dim)
        super().__init__(layers, (group,))
        self.kv_heads, self.head_dim = kv_heads, head_dim
        self.attention = partial(self.attention, head_dim=head_dim)
        self.cross_attention = partial(self.cross_attention, head_dim=head_dim)


def new_graph(kv_heads=1, head_dim=16, layers=1):
    return UniformGraph(kv_heads, head_dim, layers)


def pools_for(graph, dtype, blocks, swap_blocks=0, **fields):
    """Every group gets the same number of blocks."""
    groups = len(graph.cache_groups)
    sizes = {"blocks": (blocks,) * groups, "swap_blocks": (swap_blocks,) * groups}
    return PoolSizes(dtype=dtype, tokens=blocks * BLOCK_TOKENS, **sizes, **fields)


def feed(graph, rows):
    """A value in which token i has `rows[i]`."""
    return graph.embed(weight(rows), "token")


def rotary_of(dimensions, adjacent=False, magnitude=1.0):
    return Rotary((10000.0 ** -np.linspace(0, 1, dimensions // 2)).astype(np.float32), adjacent, magnitude)


def scoring_of(variant, heads, head_dim):
    """One of SCORING_VARIANTS."""
    slopes = 2.0 ** -np.linspace(1, 8, heads, dtype=np.float32)
    distance_bias = np.random.default_rng(5).standard_normal((heads, 2 * 37 + 1), np.float32)
    rotary = rotary_of(head_dim // 2, magnitude=1.2)
    rules = {
        "plain": {},
        "window of 1": {"window": 1},
        "short window": {"window": 21},
        "long window": {"window": 300},
        "slopes": {"slopes": slopes},
        "distance bias": {"distance_bias": distance_bias},
        "cap": {"soft_cap": 3.0},
        "magnitude": {"rotary": rotary},
        "all": {"window": 70, "slopes": slopes, "distance_bias": distance_bias, "soft_cap": 3.0, "rotary": rotary},
    }
    return Scoring(2 * head_dim**-0.5, **rules[variant])


def feed_heads(graph, tokens, heads):
    """A random query, key and value for each token."""
    random = np.random.default_rng(1)
    return [feed(graph, random.standard_normal((tokens, n * graph.head_dim))) for n in (heads, *[graph.kv_heads] * 2)]


def load(backend, graph, encodings=None, kv_cache="F32", blocks=96):
    """Matrices without an entry in `encodings` stay as they are stored."""
    as_stored = {each: Encoding(each.stored.dtype) for each in graph.weights() if len(each.shape) == 2}
    return backend.load(graph, as_stored | (encodings or {}), pools_for(graph, kv_cache, blocks))


def batch_of(chunks, sampling_rows=None, num_candidates=0):
    """Each chunk is (token ids, first position, blocks). Every row is an output."""
    token_ids = np.concatenate([ids for ids, _, _ in chunks]).astype(np.int32)
    starts = np.cumsum([0] + [len(blocks) for _, _, blocks in chunks])
    table = np.array(
        [(first, len(ids), start) for (ids, first, _), start in zip(chunks, starts, strict=False)], np.int32
    )
    blocks = np.concatenate([blocks for _, _, blocks in chunks]).astype(np.int32)[None]
    sampling_rows = (
        np.zeros(len(token_ids), SAMPLING_ROW) if sampling_rows is None else np.array(sampling_rows, SAMPLING_ROW)
    )
    return Batch(
        token_ids, table, blocks, np.arange(len(token_ids), dtype=np.int32), sampling_rows, num_candidates, True
    )


def encoder_batch(sequences, **arrays):
    """`arrays` are the optional fields."""
    token_ids, lengths = np.concatenate(sequences).astype(np.int32), np.array([*map(len, sequences)], np.int32)
    return EncoderBatch(token_ids, lengths, **{name: np.array(values, np.int32) for name, values in arrays.items()})


def outputs(runner, token_ids):
    """The last op's output for these tokens, run as one sequence."""
    token_ids = np.asarray(token_ids)
    return runner.run(batch_of([(token_ids, 0, np.arange(len(token_ids) // BLOCK_TOKENS + 1))])).logits


def held_values(backend, matrix, encoding):
    """The matrix as the backend holds it."""
    graph = new_graph()
    graph.embed(matrix, "token")
    return outputs(load(backend, graph, {matrix: encoding}), range(matrix.shape[0]))
