"""Makes our weight formats from floats, on the device, by the rules of csrc/kernels/quantize.h."""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.backends.cuda.weights.formats import Format

PANEL_ROWS = 32  # each run of so many rows gives up the same share of its weights as outliers
_ZEROS = 128  # the low 7 bits of a compact field say where zero lies, in 128ths of the codes' range
_SCALE_SHIFT, _SCALE_ORIGIN = 19, (127 - 24) << 23  # its top 9 are a float's, from 2^-24 up
_TRIMS = (-0.6, -0.2, 0.2, 0.6)  # in steps, off each end of the range
_STRETCHES = (1.0, 1.04, 1.08)


def quantize(values: Tensor, importance: Tensor, form: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds float32 [rows, columns], and returns the codes, the scales and the values that they stand for.

    `importance` weighs each column's error. Codes and scales are padded to whole spans.
    """
    rows, columns = values.shape
    blocks = pad(values, (0, -columns % form.span)).view(rows, -1, form.group)
    if form.compact:
        search = _Search(blocks, pad(importance, (0, -columns % form.span)).view(-1, form.group), form.max_code)
        fields = search.best_fields()
        scale, zero = search.decode(fields)
        fields = fields.to(torch.int16)
    else:
        fields = (blocks.abs().amax(-1, keepdim=True) / 127).half()
        scale, zero = fields.float(), torch.full_like(fields, form.zero, dtype=torch.float32)
    codes = _codes(blocks, scale, zero, form.max_code)
    held = (codes - zero) * scale
    return codes.to(torch.uint8).flatten(1), fields.flatten(1), held.flatten(1)[:, :columns]


def find_outliers(values: Tensor, ratio: float) -> Tensor:
    """Marks the largest weights, which are left out of their blocks so that those get finer steps."""
    mask, whole = torch.zeros_like(values, dtype=torch.bool), len(values) // PANEL_ROWS * PANEL_ROWS
    for start, stop in ((0, whole), (whole, len(values))):
        if size := min(PANEL_ROWS, stop - start) * values.shape[1]:
            largest = values[start:stop].reshape(-1, size).abs().topk(int(ratio * size), sorted=False).indices
            mask[start:stop].view(-1, size).scatter_(1, largest, True)
    return mask


def _codes(blocks: Tensor, scale: Tensor, zero: Tensor, max_code: int) -> Tensor:
    inverse = torch.where(scale > 0, scale.reciprocal(), 0)
    return torch.addcmul(zero, blocks, inverse).clamp_(0, max_code).round_()


class _Search:
    """Starts from several ranges around min-max. From each, least squares finds the scale and base that suit the codes
    it gave, and the best storable result wins. Whatever a block has one of is [rows, blocks, 1].
    """

    def __init__(self, blocks: Tensor, importance: Tensor, max_code: int) -> None:
        self._blocks, self._importance, self._max_code = blocks, importance, max_code
        self._total, self._sum_w = importance.sum(-1, keepdim=True), (blocks * importance).sum(-1, keepdim=True)
        self._best = torch.zeros_like(self._sum_w, dtype=torch.int32)
        self._best_error = torch.full_like(self._sum_w, torch.inf)

    def best_fields(self) -> Tensor:
        low = self._blocks.amin(-1, keepdim=True).clamp(max=0)  # a compact field's range always holds zero
        high = self._blocks.amax(-1, keepdim=True).clamp(min=0)
        step = (high - low) / self._max_code
        for low_trim, high_trim in product(_TRIMS, _TRIMS):
            start, end = low + low_trim * step, high - high_trim * step
            self._consider(self._refit(self._encode((end - start) / self._max_code, start)))
        for _ in range(2):
            self._consider(self._refit(self._best))
        for stretch in _STRETCHES:  # for blocks too flat for least squares
            self._consider(self._encode(step * stretch, low))
        return self._best

    def decode(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the scale, and the code that stands for zero."""
        scale = (fields // _ZEROS * (1 << _SCALE_SHIFT) + _SCALE_ORIGIN).view(torch.float32)
        return scale, fields % _ZEROS * (self._max_code / _ZEROS)

    def _encode(self, scale: Tensor, base: Tensor) -> Tensor:
        """Finds the nearest field. Rounding the scale stretches the levels around their middle, not around one end."""
        bits = scale.nan_to_num().clamp(2.0**-24, 248.0).view(torch.int32)
        fields = (bits - _SCALE_ORIGIN + (1 << _SCALE_SHIFT - 1)) // (1 << _SCALE_SHIFT) * _ZEROS
        middle = base + scale * (self._max_code / 2)
        zero = (0.5 - middle / (self.decode(fields)[0] * self._max_code)) * _ZEROS
        return fields + zero.nan_to_num().clamp(0, _ZEROS - 1).round().int()

    def _consider(self, fields: Tensor) -> None:
        scale, zero = self.decode(fields)
        errors = _codes(self._blocks, scale, zero, self._max_code).sub_(zero).mul_(scale).sub_(self._blocks)
        error = errors.square_().mul_(self._importance).sum(-1, keepdim=True)
        self._best = torch.where(error < self._best_error, fields, self._best)
        self._best_error = torch.minimum(error, self._best_error)

    def _refit(self, fields: Tensor) -> Tensor:
        codes = _codes(self._blocks, *self.decode(fields), self._max_code)
        weighted = codes * self._importance
        sum_q = weighted.sum(-1, keepdim=True)
        sum_qq, sum_qw = ((weighted * each).sum(-1, keepdim=True) for each in (codes, self._blocks))
        spread = self._total * sum_qq - sum_q * sum_q
        scale = (self._total * sum_qw - sum_q * self._sum_w) / spread
        return torch.where(spread > 0, self._encode(scale, (self._sum_w - scale * sum_q) / self._total), fields)
