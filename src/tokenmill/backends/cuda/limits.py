"""What the kernels cannot compute, known without a GPU, so that planning refuses it before any weights download."""

from tokenmill.errors import ModelError
from tokenmill.ops.graph import Graph

MAX_HEAD_DIM = 512


def require_supported(graph: Graph) -> None:
    if (head_dim := graph.largest_head_dim()) > MAX_HEAD_DIM:
        raise ModelError(f"Attention heads of size {head_dim} are not supported on a GPU; the limit is {MAX_HEAD_DIM}.")
