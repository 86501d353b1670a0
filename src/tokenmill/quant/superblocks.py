"""Decodes the GGUF types whose blocks have 256 values.

Each group of 16 or 32 values has a small integer scale, and in some types a minimum. The block has an F16 factor for
its scales, and another for its minima.
"""

import numpy as np

from tokenmill.quant.fields import IQ4_LEVELS, Bytes, Codes, Parts, halves, unpack


def q2_k(blocks: Bytes) -> Parts:
    """A block holds 16 bytes of scales and minima, 64 of codes, and both factors."""
    return Parts(unpack(blocks[:, 16:80], 2, 32), blocks[:, :16] & 15, blocks[:, :16] >> 4, halves(blocks, 80, 2))


def q3_k(blocks: Bytes) -> Parts:
    """A block holds 32 bytes of the codes' third bits, 64 of their low bits, 12 of scales, and the factor."""
    codes = unpack(blocks[:, 32:96], 2, 32) | unpack(blocks[:, :32], 1, 32) << 2
    scales = unpack(blocks[:, 96:104], 4, 8) | unpack(blocks[:, 104:108], 2, 4) << 4
    return Parts(codes, scales.view(np.int8) - 32, factors=halves(blocks, 108), zero=4)


def q4_k(blocks: Bytes) -> Parts:
    """A block holds both factors, 12 bytes of scales and minima, and 128 of codes."""
    return _with_six_bit_groups(blocks, unpack(blocks[:, 16:], 4, 32))


def q5_k(blocks: Bytes) -> Parts:
    """A block holds both factors, 12 bytes of scales and minima, 32 of the codes' fifth bits and 128 of low bits."""
    return _with_six_bit_groups(blocks, unpack(blocks[:, 48:], 4, 32) | unpack(blocks[:, 16:48], 1, 32) << 4)


def q6_k(blocks: Bytes) -> Parts:
    """A block holds 128 bytes of the codes' low bits, 64 of their high bits, 16 signed scales, and the factor."""
    codes = unpack(blocks[:, :128], 4, 64) | unpack(blocks[:, 128:192], 2, 32) << 4
    return Parts(codes, blocks[:, 192:208].view(np.int8), factors=halves(blocks, 208), zero=32)


def iq4_xs(blocks: Bytes) -> Parts:
    """A block holds the factor, 2 bytes of the scales' high bits, 4 of their low bits, and 128 of level indices."""
    scales = unpack(blocks[:, 4:8], 4, 1) | unpack(blocks[:, 2:4], 2, 1) << 4
    return Parts(unpack(blocks[:, 8:], 4, 16), scales.view(np.int8) - 32, factors=halves(blocks, 0), levels=IQ4_LEVELS)


def _with_six_bit_groups(blocks: Bytes, codes: Codes) -> Parts:
    # Groups 0-3 keep scale and minimum in the low six bits of a byte each. The two spare bits of those bytes are the
    # high bits for groups 4-7, whose low bits share the last four bytes.
    early = blocks[:, 4:12] & 63
    late = unpack(blocks[:, 12:16], 4, 4) | blocks[:, 4:12] >> 6 << 4
    scales, minima = np.hstack([early[:, :4], late[:, :4]]), np.hstack([early[:, 4:], late[:, 4:]])
    return Parts(codes, scales, minima, halves(blocks, 0, 2))
