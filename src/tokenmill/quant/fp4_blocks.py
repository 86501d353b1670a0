"""Decodes the types whose values are 4-bit floats (E2M1).

The levels are twice those floats, which makes them integers, so every scale here is half of the stored one.
"""

import numpy as np

from tokenmill.quant.fields import Bytes, Parts, unpack

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def mxfp4(blocks: Bytes) -> Parts:
    """A block holds the exponent of its scale in one byte, and 16 bytes of codes."""
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)
    return Parts(unpack(blocks[:, 1:], 4, 16), scales, levels=FP4_LEVELS)


def nvfp4(blocks: Bytes) -> Parts:
    """A block holds four unsigned E4M3 scales, and then 8 bytes of codes for each."""
    stored = np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F)  # GGML reads E4M3's NaN as 0.
    # Moved to where an F16 has its exponent and mantissa, the bits of an E4M3 stand for 1/256 of its value.
    scales = (stored.astype(np.uint16) << 7).view(np.float16) * np.float16(128)
    return Parts(unpack(blocks[:, 4:], 4, 8), scales, levels=FP4_LEVELS)


def nvfp4_scaled(blocks: Bytes) -> Parts:
    """A block holds the whole tensor's F32 scale, and then a block of NVFP4."""
    return nvfp4(blocks[:, 4:])._replace(factors=blocks[:, :4].view("<f4"))
