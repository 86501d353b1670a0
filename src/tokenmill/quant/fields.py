"""The kinds of field that GGUF blocks are made of. Every function takes bytes as [blocks, bytes]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Codes = NDArray[np.integer[Any]]  # uint8 too, but NumPy's annotations lose that in a shift
Floats = NDArray[np.float32]

# What the 16 codes of the IQ4 types stand for: closer together near zero, where most weights lie.
IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


def half(blocks: Bytes, offset: int) -> Floats:
    """The float16 at `offset`, as [blocks, 1]."""
    return blocks[:, offset : offset + 2].view("<f2").astype(np.float32)


def unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """Codes of `bits` bits, as [blocks, codes].

    The lowest bits of `run` bytes hold `run` consecutive codes, their next bits the following `run` codes, and so on
    until those bytes are used up.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return codes.reshape(len(packed), -1)


def centred(codes: Codes, zero: int = 0) -> Floats:
    """Unsigned codes as floats, with the code `zero` at 0."""
    return np.subtract(codes, zero, dtype=np.float32)
