"""Holds matrices in a GPU's memory, and packs their rows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.backends.cuda.weights.formats import PAIR_LEVELS, Format

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def operand_dtype(dtype: str) -> torch.dtype:
    """Gives the type in which a product with such weights takes its input."""
    return FLOAT_DTYPES.get(dtype, torch.float16)


@dataclass(eq=False)
class Matrix:
    """Stacks one or more weights of the same type, so that one launch multiplies by them all."""

    rows: int
    columns: int
    form: Format | None  # None for floats
    data: Tensor  # floats as [rows, columns], or the words that formats.py describes
    delta_starts: Tensor | None = None  # int32 [rows + 1], into `deltas`
    deltas: Tensor | None = None  # int32: a column in the high half, and an F16 to add there in the low half

    @classmethod
    def empty(cls, rows: int, columns: int, form: Format | None, dtype: str, device: torch.device) -> "Matrix":
        shape = (form.spans(columns) * rows * form.words,) if form else (rows, columns)
        data = torch.empty(shape, dtype=torch.int32 if form else FLOAT_DTYPES[dtype], device=device)
        return cls(rows, columns, form, data)

    @property
    def operand_dtype(self) -> torch.dtype:
        return torch.float16 if self.form else self.data.dtype

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.data, self.delta_starts, self.deltas) if each is not None)

    def pack_rows(self, first_row: int, codes: Tensor, *fields: Tensor) -> None:
        """Takes uint8 codes, then the scales, bases and factors that the format has, each as [rows, n]."""
        assert self.form
        spans = self.form.spans(self.columns)
        codes = pad(codes, (0, spans * self.form.span - codes.shape[1]))
        if self.form.paired:
            halves = codes.view(len(codes), -1, 2, 8)
            codes = (halves[:, :, 0] + PAIR_LEVELS * halves[:, :, 1]).flatten(1)
        sections = _planes(codes, self.form.bits)
        for field, words in zip(fields, [self.form.scale_words] * (1 + self.form.has_bases) + [1], strict=False):
            raw = field.contiguous().view(torch.uint8)
            sections.append(pad(raw, (0, 4 * words * spans - raw.shape[1])).view(torch.int32))

        start = 0
        for section in sections:
            size = self.rows * section.shape[1]
            target = self.data[start : start + size].view(spans, self.rows, -1)[:, first_row : first_row + len(codes)]
            target.copy_(section.view(len(codes), spans, -1).transpose(0, 1))
            start += size


def _planes(codes: Tensor, bits: int) -> list[Tensor]:
    """Splits codes into their bit planes, each as int32 [rows, words]."""
    planes = []
    for width in (8, 4, 2, 1):
        if bits & width:
            shifts = torch.arange(0, 16, width, dtype=torch.int16, device=codes.device)[:, None]
            low_bits = (codes & ((1 << width) - 1)).view(len(codes), -1, 16 // width, 8).to(torch.int16)
            planes.append((low_bits << shifts).sum(2, dtype=torch.int16).flatten(1).view(torch.int32))
            codes = codes >> width % 8
    return planes
