"""Sends each row to its experts without the host learning which they are, so that a CUDA graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import ceil_div, power_of_two, tile_rows
from tokenmill.backends.cuda.kernels.products import Routes


@triton.jit(do_not_specialize=["capacity"])
def _route(
    logits, stride, capacity, live_rows, counts, pairs, shares,
    experts: tl.constexpr, top_k: tl.constexpr, renormalize: tl.constexpr, tile: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile + tl.arange(0, tile))[:, None]
    expert = tl.broadcast_to(tl.arange(0, columns)[None, :], (tile, columns))
    live = (rows < tl.load(live_rows)) & (expert < experts)
    scores = tl.load(logits + rows * stride + expert, live, other=-float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    probabilities = weights / tl.sum(weights, 1)[:, None]  # one NaN spoils them all
    scores = tl.where(scores == scores, scores, -float("inf"))
    ranks = tl.full((tile, columns), -1, tl.int32)
    for rank in tl.static_range(top_k):
        left = tl.where(ranks < 0, scores, -float("inf"))
        best = tl.min(tl.where((ranks < 0) & (left == tl.max(left, 1)[:, None]), expert, columns), 1)
        ranks = tl.where(expert == best[:, None], rank, ranks)
    chosen = live & (ranks >= 0)
    if renormalize:
        probabilities /= tl.sum(tl.where(chosen, probabilities, 0.0), 1)[:, None]
    # The order within an expert's list varies from run to run, but no row's result depends on its place there.
    places = tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(pairs + expert * capacity + places, ranks * capacity + rows, chosen)
    tl.store(shares + ranks * capacity + rows, probabilities, chosen)


def route(logits: Tensor, live_rows: Tensor, counts: Tensor, top_k: int, renormalize: bool) -> Routes:
    """`counts` must be zeros. Rows from `live_rows[0]` on are padding, and go nowhere."""
    rows, experts = logits.shape
    routes = Routes(counts, counts.new_empty((experts, rows)), logits.new_empty(top_k * rows, dtype=torch.float32))
    columns = power_of_two(experts)
    tile = tile_rows(rows, 8 * columns)
    _route[(ceil_div(rows, tile),)](
        logits, logits.stride(0), rows, live_rows, *routes, experts, top_k, renormalize, tile, columns
    )
    return routes
