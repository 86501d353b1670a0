"""Everything between two products, in one pass over the rows: parts, bias, activation, gate, residual and norm."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.cuda.kernels.common import FUSED, ceil_div, power_of_two, soft_cap, sum_parts, tile_rows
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
    """As in a Norm op, but with its scale in the gain."""

    group: int
    subtract_mean: bool
    epsilon: float
    gain: Tensor | None
    bias: Tensor | None

    @property
    def is_gain_per_group(self) -> bool:
        return self.gain is not None and len(self.gain) > self.group


@triton.jit
def activate(x, name: tl.constexpr):
    if name == "silu":
        x = x / (1 + tl.exp(-x))
    elif name == "gelu":
        x = x * (1 + tl.erf(x * 0.7071067811865476)) / 2
    elif name == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif name == "relu":
        x = tl.where(x < 0, 0.0, x)  # keeps a NaN, which a maximum would drop
    elif name == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif name == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif name == "clamped_swiglu":
        x = tl.where(x > 7, 7.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    return x


@triton.jit
def _gated(activated, up, name: tl.constexpr):
    if name == "clamped_swiglu":
        up = tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
    return activated * up


@triton.jit
def _biased(sums, columns, mask, part_stride, parts: tl.constexpr, bias):
    total = sum_parts(sums + columns, mask, part_stride, parts)
    if bias is not None:
        total += tl.load(tl.broadcast_to(bias + columns, mask.shape), mask, other=0.0)
    return total


@triton.jit
def _normalize(x, within, group: tl.constexpr, subtract_mean: tl.constexpr, epsilon: tl.constexpr, gain, bias, start):
    if subtract_mean:
        x = tl.where(within < group, x - tl.sum(x, 1)[:, None] / group, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / group + epsilon)
    if gain is not None:
        x *= tl.load(gain + start + within, within < group)
    if bias is not None:
        x += tl.load(bias + start + within, within < group)
    return x


@triton.jit(do_not_specialize=["count"])
def _finish(
    sums, part_stride, sums_stride, count, width, shares, bias, addend, addend_stride, total_scale, out,
    normed, gain, norm_bias,
    parts: tl.constexpr, rule: tl.constexpr, group: tl.constexpr, subtract_mean: tl.constexpr, epsilon: tl.constexpr,
    is_gain_per_group: tl.constexpr, tile: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    within = tl.arange(0, tile_columns)[None, :]
    columns = tl.program_id(1) * group + within
    mask = (rows < count) & (within < group) & (columns < width)
    sums += rows * sums_stride
    if shares is None:
        x = activate(_biased(sums, columns, mask, part_stride, parts, bias), tl.constexpr(rule.activation))
    else:
        x = tl.full((tile, tile_columns), 0, tl.float32)
        for part in tl.static_range(parts):
            share = tl.load(shares + part * count + rows, rows < count, other=0.0)
            x += share * tl.load(sums + part * part_stride + columns, mask, other=0.0)
    if rule.gated:
        x = _gated(x, _biased(sums, width + columns, mask, part_stride, parts, bias), tl.constexpr(rule.activation))
    x *= rule.scale
    if rule.soft_cap is not None:
        x = soft_cap(x, rule.soft_cap)
    if addend is not None:
        x += tl.load(addend + rows * addend_stride + columns, mask, other=0.0)
    if total_scale is not None:
        x *= tl.load(total_scale)
    if out is not None:
        tl.store(out + rows * width + columns, x, mask)
    if normed is not None:
        start = tl.program_id(1) * group if is_gain_per_group else 0
        x = _normalize(tl.where(mask, x, 0.0), within, group, subtract_mean, epsilon, gain, norm_bias, start)
        tl.store(normed + rows * width + columns, x, mask)


def finish(
    sums: Tensor,
    out: Tensor | None,
    rule: Finish = PLAIN,
    *,
    shares: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    total_scale: Tensor | None = None,
    norm: Normalization | None = None,
    normed: Tensor | None = None,
) -> None:
    """`sums` is [parts, rows, width]; with `shares`, [parts, rows], they are weighted. `normed` gets `out`'s norm.

    The rule's scale leaves the addend as it is, and the one element of `total_scale` multiplies that too.
    """
    parts, count, width = sums.shape
    width //= 1 + rule.gated
    group = norm.group if norm else min(_TILE_COLUMNS, power_of_two(width))
    tile_columns = power_of_two(group)
    tile = tile_rows(count, tile_columns)
    _finish[ceil_div(count, tile), ceil_div(width, group)](
        sums, sums.stride(0), sums.stride(1), count, width, shares, bias,
        addend, 0 if addend is None else addend.stride(0), total_scale, out,
        normed, norm and norm.gain, norm and norm.bias,
        parts, rule, group, norm and norm.subtract_mean, norm and norm.epsilon, norm and norm.is_gain_per_group,
        tile, tile_columns, num_warps=min(16, max(4, tile_columns // 256)), **FUSED,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def _gate(
    gates, gates_stride, x, x_stride, addend, addend_stride, out, count, width,
    activation: tl.constexpr, has_one_gate: tl.constexpr, tile: tl.constexpr, tile_columns: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    mask = (rows < count) & (columns < width)
    own_gates = tl.load(gates + rows * gates_stride + columns * (0 if has_one_gate else 1), mask, other=0.0)
    result = _gated(
        activate(own_gates, activation), tl.load(x + rows * x_stride + columns, mask, other=0.0), activation
    )
    if addend is not None:
        result += tl.load(addend + rows * addend_stride + columns, mask, other=0.0)
    tl.store(out + rows * width + columns, result, mask)


def gate(gates: Tensor, x: Tensor, addend: Tensor | None, activation: Activation | None, out: Tensor) -> None:
    """Computes a Gate op. The inputs are float32 [rows, width], but `gates` may have a single column."""
    count, width = x.shape
    tile_columns = min(_TILE_COLUMNS, power_of_two(width))
    tile = tile_rows(count, tile_columns)
    _gate[ceil_div(count, tile), ceil_div(width, tile_columns)](
        gates, gates.stride(0), x, x.stride(0), addend, 0 if addend is None else addend.stride(0), out, count, width,
        activation, gates.shape[1] == 1, tile, tile_columns, **FUSED,
    )  # fmt: skip
