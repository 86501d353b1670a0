"""Brings a model's weights to the device a slice at a time, while threads read the next slices."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from tokenmill.backends.cuda.weights.formats import FORMATS
from tokenmill.backends.cuda.weights.matrix import FLOAT_DTYPES, Matrix
from tokenmill.backends.cuda.weights.quantize import PANEL_ROWS, find_outliers, quantize
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.quant import block_values, dequantize, take_apart

_SLICE_ELEMENTS = 1 << 24  # enough that the quantiser's many small launches keep a GPU busy
_READERS = 4
_MAX_DELTA_COLUMNS = 1 << 16

Arrays = list[NDArray[Any]]


class Weights:
    """Loads each weight once, when it is first asked for."""

    def __init__(self, encodings: Mapping[Weight, Encoding], device: torch.device) -> None:
        self.encodings, self.device = encodings, device
        self.matrices: dict[tuple[Weight, ...], Matrix] = {}
        self._vectors: dict[Weight, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.matrices.values()) + sum(each.nbytes for each in self._vectors.values())

    def vector(self, weight: Weight | None) -> Tensor | None:
        if weight and weight not in self._vectors:
            values = dequantize(weight.stored.read_rows(0, 1), weight.stored.dtype)[0] + weight.base
            self._vectors[weight] = self.constant(values)
        return self._vectors[weight] if weight else None

    def constant(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.require(values, requirements=["C", "W"])).to(self.device)

    def matrix(self, *stacked: Weight) -> Matrix:
        """Loads the weights as one matrix, on top of each other. They must have the same type and width."""
        if stacked not in self.matrices:
            self.matrices[stacked] = self._load(stacked)
        return self.matrices[stacked]

    def _load(self, stacked: Sequence[Weight]) -> Matrix:
        dtype, columns = self.encodings[stacked[0]].dtype, stacked[0].shape[1]
        matrix = Matrix.empty(sum(each.shape[0] for each in stacked), columns, FORMATS.get(dtype), dtype, self.device)
        has_deltas = columns <= _MAX_DELTA_COLUMNS and any(self.encodings[each].delta_ratio for each in stacked)
        row, deltas = 0, []
        for weight, arrays in _read_ahead(stacked, dtype):
            tensors = [self.constant(array) for array in arrays]
            if _is_repacked(weight, dtype):
                matrix.pack_rows(row, *tensors)
            else:
                values = tensors[0].view(FLOAT_DTYPES.get(weight.stored.dtype, torch.float32))
                if matrix.form:
                    deltas += self._quantize_rows(matrix, row, values.float(), self.encodings[weight], has_deltas)
                else:
                    matrix.data[row : row + len(values)] = values
            row += len(tensors[0])
        if deltas:
            counts, matrix.deltas = (torch.cat(each) for each in zip(*deltas, strict=True))
            matrix.delta_starts = pad(counts, (1, matrix.rows - len(counts))).cumsum(0, dtype=torch.int32)
        return matrix

    def _quantize_rows(
        self, matrix: Matrix, row: int, values: Tensor, encoding: Encoding, has_deltas: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """Quantises rows into the matrix. With deltas, it returns how many each row has, and their entries."""
        assert matrix.form
        outliers = find_outliers(values, encoding.delta_ratio) if has_deltas else None
        rest = values if outliers is None else values.masked_fill(outliers, 0)
        codes, scales, held = quantize(rest, self._importance(encoding.gain, matrix.columns), matrix.form)
        matrix.pack_rows(row, codes, scales)
        if outliers is None:
            return []
        halves = (values - held)[outliers].half().view(torch.int16), outliers.nonzero()[:, 1].to(torch.int16)
        return [(outliers.sum(1), torch.stack(halves, 1).flatten().view(torch.int32))]

    def _importance(self, gain: Weight | None, columns: int) -> Tensor:
        """Estimates the square of each input from a norm's gain, as the CPU backend does."""
        gains = self.vector(gain)
        if gains is None:
            return torch.ones(columns, device=self.device)
        return (gains.square() / gains.square().mean()).nan_to_num() + 1


def _is_repacked(weight: Weight, dtype: str) -> bool:
    return weight.stored.dtype == dtype and dtype not in FLOAT_TYPES


def _read_ahead(stacked: Sequence[Weight], dtype: str) -> Iterator[tuple[Weight, Arrays]]:
    step = max(1, _SLICE_ELEMENTS // stacked[0].shape[1] // PANEL_ROWS) * PANEL_ROWS
    pending: deque[Future[tuple[Weight, Arrays]]] = deque()
    with ThreadPoolExecutor(_READERS, "tokenmill-load") as readers:
        for weight in stacked:
            for start in range(0, weight.shape[0], step):
                pending.append(readers.submit(_read, weight, dtype, start, min(weight.shape[0], start + step)))
                if len(pending) > _READERS:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _read(weight: Weight, dtype: str, start: int, stop: int) -> tuple[Weight, Arrays]:
    """Reads rows as the bytes of floats or, if they keep their type, as the fields that `Matrix.pack_rows` takes."""
    raw, stored_type = weight.stored.read_rows(start, stop), weight.stored.dtype
    if not _is_repacked(weight, dtype):
        return weight, [raw if stored_type in FLOAT_TYPES else dequantize(raw, stored_type)]
    return weight, [field.reshape(len(raw), -1) for field in _fields(raw, dtype) if field is not None]


def _fields(raw: NDArray[np.uint8], dtype: str) -> list[NDArray[Any] | None]:
    """Gives the codes, scales, bases and factors of stored rows, in the types that their format holds them in."""
    parts, form = take_apart(raw, dtype), FORMATS[dtype]
    scales, factors = parts.scales, parts.factors
    if form.scale_type == "BF16":  # They are powers of two, so the high half of a float32 is all of it.
        scales = scales.view(np.int16)[:, 1::2].copy()
    if factors is not None and form.factor_type == "F16":
        factors = factors[:, [0, -1, 0, -1]]  # A block is two spans.
    elif factors is not None:
        # A span takes the factor of the block that it begins in. Blocks that are shorter than a span all have the same.
        columns = parts.codes.size // len(raw)
        factors = factors.reshape(len(raw), -1)[:, np.arange(0, columns, form.span) // block_values(dtype)]
        factors = factors.astype(np.float32)
    return [parts.codes, scales, parts.bases, factors]
