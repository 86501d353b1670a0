"""Everything between two products, in one pass over the rows: parts, bias, activation, gate, residual and norm."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import ceil_div, power_of_two, soft_cap, sum_parts, tile_rows
from tokenmill.spec.schema import Activation

_TILE_COLUMNS = 1024  # without a norm, which needs a whole group in one program


@dataclass(frozen=True)
class Finish:
    """As in a Linear op. Gated, the sums are twice as wide as the result."""

    activation: Activation | None = None
    gated: bool = False
    scale: float = 1.0
    soft_cap: float | None = None


PLAIN = Finish()


@dataclass(frozen=True, eq=False)
class Normalization:
    """As in a Norm op."""

    group: int
    subtract_mean: bool
    epsilon: float
    gain: Tensor | None
    bias: Tensor | None


@triton.jit
def _activate(x, name: tl.constexpr):
    if name == "silu":
        x = x / (1 + tl.exp(-x))
    elif name == "gelu":
        x = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    elif name == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif name == "relu":
        x = tl.where(x < 0, 0.0, x)  # keeps a NaN, which a maximum would drop
    return x


@triton.jit
def _biased(sums, columns, mask, part_stride, parts: tl.constexpr, bias):
    total = sum_parts(sums + columns, mask, part_stride, parts)
    if bias is not None:
        total += tl.load(tl.broadcast_to(bias + columns, mask.shape), mask, other=0.0)
    return total


@triton.jit
def _normalize(x, within, group: tl.constexpr, subtract_mean: tl.constexpr, epsilon: tl.constexpr, gain, bias):
    if subtract_mean:
        x = tl.where(within < group, x - tl.sum(x, 1)[:, None] / group, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / group + epsilon)
    if gain is not None:
        x *= tl.load(gain + within, within < group)
    if bias is not None:
        x += tl.load(bias + within, within < group)
    return x


@triton.jit(do_not_specialize=["count"])
def _finish(
    sums, part_stride, sums_stride, count, width, shares, bias, addend, addend_stride, out, normed, gain, norm_bias,
    parts: tl.constexpr, rule: tl.constexpr, group: tl.constexpr, subtract_mean: tl.constexpr, epsilon: tl.constexpr,
    tile: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    within = tl.arange(0, tile_columns)[None, :]
    columns = tl.program_id(1) * group + within
    mask = (rows < count) & (within < group) & (columns < width)
    sums += rows * sums_stride
    if shares is None:
        x = _activate(_biased(sums, columns, mask, part_stride, parts, bias), tl.constexpr(rule.activation))
    else:
        x = tl.full((tile, tile_columns), 0, tl.float32)
        for part in tl.static_range(parts):
            share = tl.load(shares + part * count + rows, rows < count, other=0.0)
            x += share * tl.load(sums + part * part_stride + columns, mask, other=0.0)
    if rule.gated:
        x *= _biased(sums, width + columns, mask, part_stride, parts, bias)
    x *= rule.scale
    if rule.soft_cap is not None:
        x = soft_cap(x, rule.soft_cap)
    if addend is not None:
        x += tl.load(addend + rows * addend_stride + columns, mask, other=0.0)
    if out is not None:
        tl.store(out + rows * width + columns, x, mask)
    if normed is not None:
        x = _normalize(tl.where(mask, x, 0.0), within, group, subtract_mean, epsilon, gain, norm_bias)
        tl.store(normed + rows * width + columns, x, mask)


def finish(
    sums: Tensor,
    out: Tensor | None,
    rule: Finish = PLAIN,
    *,
    shares: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    norm: Normalization | None = None,
    normed: Tensor | None = None,
) -> None:
    """`sums` is [parts, rows, width]; with `shares`, [parts, rows], they are weighted. `normed` gets `out`'s norm."""
    parts, count, width = sums.shape
    width //= 1 + rule.gated
    group = norm.group if norm else min(_TILE_COLUMNS, power_of_two(width))
    tile_columns = power_of_two(group)
    tile = tile_rows(count, tile_columns)
    _finish[ceil_div(count, tile), ceil_div(width, group)](
        sums, sums.stride(0), sums.stride(1), count, width, shares, bias,
        addend, 0 if addend is None else addend.stride(0), out, normed, norm and norm.gain, norm and norm.bias,
        parts, rule, group, norm and norm.subtract_mean, norm and norm.epsilon, tile, tile_columns,
        num_warps=min(16, max(4, tile_columns // 256)),
    )  # fmt: skip
