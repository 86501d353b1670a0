"""Packs a model's matrices into one piece of memory, a slice of rows at a time and on all threads."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill import _native
from tokenmill.backends.cpu.memory import matrix_bytes, reserve
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.ops.weights import FLOAT_TYPES, Encoding, Weight
from tokenmill.quant import as_blocks, dequantize
from tokenmill.quant.codebooks import codebook, has_codebook

Matrices = dict[Weight, _native.Matrix]

# Weights are read a slice at a time. Calling malloc_trim afterwards gains nothing on Skylake-SP.
_SLICE_ELEMENTS = 1 << 20
_MAX_THREADS = 16  # each holds a slice; more would cost memory and only wait for the disk


def read_vector(weight: Weight | None) -> NDArray[np.float32]:
    """Reads a vector as float32. For None it gives an empty one, which the native ops take for an absent vector."""
    if weight is None:
        return np.empty(0, np.float32)
    return np.ascontiguousarray(dequantize(weight.stored.read_rows(0, 1), weight.stored.dtype)[0] + weight.base)


def load_matrices(
    encodings: Mapping[Weight, Encoding], instruction_set: str, threads: int, kept: WeightCache | None = None
) -> tuple[NDArray[np.uint8], Matrices]:
    """Returns the memory and the matrices that lie in it. The caller must keep the memory for as long as those."""

    def pack_into(memory: NDArray[np.uint8]) -> bytes:
        matrices = _lay_out(encodings, instruction_set, memory)
        _pack(matrices, encodings, threads)
        return b"".join(matrix.save_outliers() for matrix in matrices.values())

    num_bytes = sum(matrix_bytes(weight, encoding.dtype) for weight, encoding in encodings.items())
    if kept and (copy := kept.load(num_bytes, pack_into, min(threads, _MAX_THREADS))):
        memory, outliers = copy
        matrices = _lay_out(encodings, instruction_set, memory)
        for matrix in matrices.values():
            outliers = outliers[matrix.load_outliers(outliers) :]
    else:
        memory = reserve(num_bytes)
        matrices = _lay_out(encodings, instruction_set, memory)
        _pack(matrices, encodings, threads)
    return memory, matrices


def _lay_out(encodings: Mapping[Weight, Encoding], instruction_set: str, memory: NDArray[np.uint8]) -> Matrices:
    matrices = {}
    for weight, encoding in encodings.items():
        dtype, size = encoding.dtype, matrix_bytes(weight, encoding.dtype)
        rows, columns = weight.shape
        matrices[weight] = _native.Matrix(instruction_set, dtype, rows, columns, memory[:size], _codebook_words(dtype))
        memory = memory[size:]
    return matrices


def _pack(matrices: Matrices, encodings: Mapping[Weight, Encoding], threads: int) -> None:
    slices = []
    for weight in matrices:
        rows, columns = weight.shape
        step = max(1, _SLICE_ELEMENTS // columns // _native.PANEL_ROWS) * _native.PANEL_ROWS
        slices += [(weight, start, min(rows, start + step)) for start in range(0, rows, step)]
    importances = {gain: _importance(gain) for gain in {encoding.gain for encoding in encodings.values()}}

    def load(weight: Weight, start: int, stop: int) -> None:
        encoding, stored_type = encodings[weight], weight.stored.dtype
        stored = weight.stored.read_rows(start, stop)
        if stored_type not in FLOAT_TYPES:
            if stored_type == encoding.dtype:
                matrices[weight].load_blocks(start, as_blocks(stored, stored_type))
                return
            stored, stored_type = dequantize(stored, stored_type).view(np.uint8), "F32"
        matrices[weight].load_floats(start, stored, stored_type, importances[encoding.gain], encoding.delta_ratio)

    with ThreadPoolExecutor(min(threads, _MAX_THREADS), "tokenmill-load") as loaders:
        list(loaders.map(load, *zip(*slices, strict=True)))


@cache
def _codebook_words(dtype: str) -> NDArray[np.uint32]:
    """Packs each entry into a word, as csrc/kernels/unpack.h reads it. The cache keeps it alive for the matrices."""
    if not has_codebook(dtype):
        return np.empty(0, np.uint32)
    entries = codebook(dtype)
    quads = entries if entries.shape[1] == 4 else entries[:, :4] | entries[:, 4:] << 4
    return np.ascontiguousarray(quads).view(np.uint32).ravel()


def _importance(gain: Weight | None) -> NDArray[np.float32]:
    """Estimates the square of each input from the gain of the norm before it, to weigh rounding errors by.

    The gain is all that is known without running the model, so half of the estimate is the same for all inputs.
    """
    squares = np.square(read_vector(gain))
    return squares / squares.mean() + 1 if squares.any() else np.empty(0, np.float32)
