"""What the kernels cannot compute, known without a GPU, so that planning refuses it before any weights download."""

from collections.abc import Mapping

from tokenmill.errors import ModelError
from tokenmill.ops.graph import Experts, Graph, HeadLinear, Linear, weights_of
from tokenmill.ops.weights import Encoding, Weight

# Attention's smallest tiles of queries, keys and values must fit the 99 KiB of shared memory of the smaller chips.
_MAX_HEAD_DIM = 576
_MAX_FLOAT32_HEAD_DIM = 512


def attends_in_float32(graph: Graph, encodings: Mapping[Weight, Encoding], kv_dtype: str) -> bool:
    """Attention's operands have 16 bits, unless the cache or all products are float32."""
    products = (op for op in graph.ops if isinstance(op, Linear | HeadLinear | Experts))
    matrices = (weight for op in products for weight in weights_of(op) if weight in encodings)
    return kv_dtype == "F32" or all(encodings[matrix].dtype == "F32" for matrix in matrices)


def require_supported(graph: Graph, encodings: Mapping[Weight, Encoding], kv_dtype: str) -> None:
    head_dim = graph.largest_head_dim()
    if head_dim > _MAX_HEAD_DIM:
        raise ModelError(f"Heads of size {head_dim} are not supported on a GPU; the limit is {_MAX_HEAD_DIM}.")
    if head_dim > _MAX_FLOAT32_HEAD_DIM and attends_in_float32(graph, encodings, kv_dtype):
        raise ModelError(
            f"A GPU cannot compute attention heads of size {head_dim} in F32; the limit is {_MAX_FLOAT32_HEAD_DIM}. "
            "Choose another type for --weights and --kv-cache, or give --devices cpu."
        )
