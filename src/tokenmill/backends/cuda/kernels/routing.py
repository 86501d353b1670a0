"""Sends each row to its experts without the host learning which they are, so that a CUDA graph can hold it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import FUSED, ceil_div, power_of_two, tile_rows
from tokenmill.backends.cuda.kernels.products import Routes


@dataclass(frozen=True)
class Choice:
    """The constants of a Routing."""

    top_k: int
    renormalize: bool
    sigmoid: bool
    groups: int
    top_groups: int
    scale: float


@triton.jit
def _rank(merits, names, count: tl.constexpr):
    """Ranks the `count` best names of each row, the lowest first among equals. All others get -1."""
    ranks = tl.full(merits.shape, -1, tl.int32)
    for rank in tl.static_range(count):
        left = tl.where(ranks < 0, merits, -float("inf"))
        best = tl.min(tl.where((ranks < 0) & (left == tl.max(left, 1)[:, None]), names, merits.shape[1]), 1)
        ranks = tl.where(names == best[:, None], rank, ranks)
    return ranks


@triton.jit
def _keep_best_groups(merits, expert, group_size: tl.constexpr, choice: tl.constexpr):
    groups, group_merits = expert // group_size, tl.full(merits.shape, -float("inf"), tl.float32)
    for group in range(choice.groups):
        own = tl.where(groups == group, merits, -float("inf"))
        best_two = tl.sum(tl.where(_rank(own, expert, 2) >= 0, own, 0.0), 1)
        group_merits = tl.where(groups == group, best_two[:, None], group_merits)
    return tl.where(_rank(group_merits, groups, choice.top_groups) >= 0, merits, -float("inf"))


@triton.jit(do_not_specialize=["capacity"])
def _route(
    logits, stride, capacity, live_rows, counts, pairs, shares, selection_bias, expert_scales,
    experts: tl.constexpr, choice: tl.constexpr, tile: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile + tl.arange(0, tile))[:, None]
    expert = tl.broadcast_to(tl.arange(0, columns)[None, :], (tile, columns))
    live = (rows < tl.load(live_rows)) & (expert < experts)
    merits = tl.load(logits + rows * stride + expert, live, other=-float("inf"))
    if choice.sigmoid:
        scores = 1 / (1 + tl.exp(-merits))
        scores += tl.sum(scores * 0, 1)[:, None]  # One NaN spoils them all, as it does in a softmax.
    else:
        scores = tl.exp(merits - tl.max(merits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    # Otherwise the logits rank as their scores do, and do not tie where those are rounded to 0 or 1.
    if selection_bias is not None:
        merits = scores + tl.load(selection_bias + expert, live, other=0.0)
    elif choice.groups > 1:
        merits = scores
    merits = tl.where(live & (merits == merits), merits, -float("inf"))
    if choice.groups > 1:
        merits = _keep_best_groups(merits, expert, experts // choice.groups, choice)
    ranks = _rank(merits, expert, choice.top_k)
    chosen = live & (ranks >= 0)
    if choice.renormalize:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1)[:, None] + 1e-20  # Sigmoids can all be 0.
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, chosen, other=0.0)
    # The order within an expert's list varies from run to run, but no row's result depends on its place there.
    places = tl.atomic_add(counts + expert, 1, chosen, sem="relaxed")
    tl.store(pairs + expert * capacity + places, ranks * capacity + rows, chosen)
    tl.store(shares + ranks * capacity + rows, scores * choice.scale, chosen)


def route(
    logits: Tensor,
    live_rows: Tensor,
    counts: Tensor,
    choice: Choice,
    selection_bias: Tensor | None,
    expert_scales: Tensor | None,
) -> Routes:
    """`counts` must be zeros. Rows from `live_rows[0]` on are padding, and go nowhere."""
    rows, experts = logits.shape
    shares = logits.new_empty(choice.top_k * rows, dtype=torch.float32)
    routes = Routes(counts, counts.new_empty((experts, rows)), shares)
    columns = power_of_two(experts)
    tile = tile_rows(rows, 8 * columns)
    _route[(ceil_div(rows, tile),)](
        logits,
        logits.stride(0),
        rows,
        live_rows,
        *routes,
        selection_bias,
        expert_scales,
        experts,
        choice,
        tile,
        columns,
        **FUSED,
    )
    return routes
