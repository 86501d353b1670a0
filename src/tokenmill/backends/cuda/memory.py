"""What things take on a GPU, known without one."""

from collections.abc import Mapping

from tokenmill.backends.cuda.weights.formats import FORMATS
from tokenmill.ops.cache import BLOCK_TOKENS, CacheGroup
from tokenmill.ops.graph import Experts, Graph, ImageRows, Op, SelectOutputs
from tokenmill.ops.weights import Encoding, Weight
from tokenmill.quant import row_bytes

CONTEXT_BYTES = 768 << 20  # an allowance for what the driver, the kernels' code, graphs and cuBLAS take
EXPANDED_ELEMENTS = 1 << 26  # of a packed matrix, held as F16 at one time for a long step
KV_GROUP = 32  # elements that share a scale in the Q8 cache
STEP_TOKENS = 4096  # prompt tokens in the largest step
_LOGIT_COPIES = 5  # a graph's own, its output, the adjusted ones, and the sampler's lists of values and ids


def matrix_bytes(matrix: Weight, dtype: str) -> int:
    rows, columns = matrix.shape
    packed = FORMATS.get(dtype)
    return rows * (4 * packed.words * packed.spans(columns) if packed else row_bytes(dtype, columns))


def block_bytes(group: CacheGroup, dtype: str) -> int:
    head = -(-group.head_dim // KV_GROUP) * (KV_GROUP + 2) if dtype == "Q8" else row_bytes(dtype, group.head_dim)
    return len(group.layers) * (2 * group.kv_heads * BLOCK_TOKENS * head + 4 * group.state_floats)


def scratch_bytes(graph: Graph, encodings: Mapping[Weight, Encoding], rows: int, output_rows: int) -> int:
    """An upper estimate of the buffers between ops, in a step of so many tokens."""
    largest = 0
    for part in filter(None, (graph.encoder, graph)):
        count = rows
        for op in part.ops:
            count = output_rows if isinstance(op, SelectOutputs) else count
            largest = max(largest, 4 * count * _floats_per_row(op))
    logits = 4 * output_rows * sum(value.width for op in graph.ops[-1:] for value in op.outputs)
    packed = [matrix.size for matrix, encoding in encodings.items() if encoding.dtype in FORMATS]
    features = 4 * rows * feature_columns(graph)
    return largest + features + _LOGIT_COPIES * logits + 2 * min(EXPANDED_ELEMENTS, 3 * max(packed, default=0))


def feature_columns(graph: Graph) -> int:
    """Gives how many columns of an image's features the graph reads."""
    return max((op.start + op.outputs[0].width for op in graph.ops if isinstance(op, ImageRows)), default=0)


def _floats_per_row(op: Op) -> int:
    """Its values three times over: products keep their sums apart, and the residual lives on meanwhile."""
    inner, width = op.experts[0].up.matrix.shape if isinstance(op, Experts) else (0, 0)
    routed = op.routing.top_k * (2 * inner + width) if isinstance(op, Experts) else 0
    return routed + 3 * sum(value.width for value in (*op.inputs, *op.outputs))
