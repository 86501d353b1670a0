"""What each data type does to values, by the plainest rule that has its levels."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_LEVELS = {"Q6": 64, "Q5": 32, "Q4": 16, "Q3H": 11, "Q3": 8, "Q2": 4}
_BLOCK = 32


def round_to(values: NDArray[np.float32], dtype: str) -> NDArray[np.float32]:
    """Blocks run along the last axis."""
    if dtype in _FLOAT_TYPES:
        return values.astype(_FLOAT_TYPES[dtype], copy=False).astype(np.float32, copy=False)
    if dtype == "Q16":  # Its error is below that of F16, and is left to the kernels' tests to bound.
        return values
    columns = values.shape[-1]
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -columns % _BLOCK)])
    blocks = padded.reshape(-1, _BLOCK)
    if dtype == "Q8":
        base, step = np.float32(0), round_to(np.abs(blocks).max(1, keepdims=True) / 127, "F16")
    else:
        base = blocks.min(1, keepdims=True)
        step = (blocks.max(1, keepdims=True) - base) / (_LEVELS[dtype] - 1)
    codes = np.rint((blocks - base) / np.where(step > 0, step, 1))
    return np.asarray(codes * step + base, np.float32).reshape(padded.shape)[..., :columns]
