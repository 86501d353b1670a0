"""Packs a model's matrices into one piece of memory, a slice of rows at a time and on all threads."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.backends.cpu.memory import matrix_bytes, reserve
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.quant import dequantize

_SLICE_ELEMENTS = 1 << 20
_MAX_THREADS = 16  # each holds a slice; more would cost memory and only wait for the disk


def read_vector(weight: Weight | None) -> NDArray[np.float32]:
    """Empty for None."""
    if weight is None:
        return np.empty(0, np.float32)
    return np.ascontiguousarray(dequantize(weight.stored.read_rows(0, 1), weight.stored.dtype)[0] + weight.base)


def load_matrices(
    encodings: Mapping[Weight, Encoding], instruction_set: str, threads: int
) -> tuple[NDArray[np.uint8], dict[Weight, _native.Matrix]]:
    """The memory, which must outlive the matrices, and the matrices."""
    sizes = {weight: matrix_bytes(weight, encoding.dtype) for weight, encoding in encodings.items()}
    memory = reserve(sum(sizes.values()))
    matrices, slices, offset = {}, [], 0
    for weight, size in sizes.items():
        rows, columns = weight.shape
        matrices[weight] = _native.Matrix(
            instruction_set, encodings[weight].dtype, rows, columns, memory[offset:][:size]
        )
        offset += size
        step = max(1, _SLICE_ELEMENTS // columns // _native.PANEL_ROWS) * _native.PANEL_ROWS
        slices += [(weight, start, min(rows, start + step)) for start in range(0, rows, step)]
    importances = {gain: _importance(gain) for gain in {encoding.gain for encoding in encodings.values()}}

    def load(weight: Weight, start: int, stop: int) -> None:
        encoding, stored_type = encodings[weight], weight.stored.dtype
        stored = weight.stored.read_rows(start, stop)
        if stored_type not in (encoding.dtype, *FLOAT_TYPES):
            stored, stored_type = dequantize(stored, stored_type).view(np.uint8), "F32"
        matrices[weight].load_rows(start, stored, stored_type, importances[encoding.gain], encoding.delta_ratio)

    with ThreadPoolExecutor(min(threads, _MAX_THREADS), "tokenmill-load") as loaders:
        list(loaders.map(load, *zip(*slices, strict=True)))
    return memory, matrices


def _importance(gain: Weight | None) -> NDArray[np.float32]:
    """The expected square of each input, half trusted: a norm's gain is all that is known without running the model."""
    squares = np.square(read_vector(gain))
    return squares / squares.mean() + 1 if squares.any() else np.empty(0, np.float32)
