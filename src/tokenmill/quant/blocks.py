"""Decodes the integer types that have one scale for a whole block. In GGUF's, scales and bases are F16."""

import numpy as np

from tokenmill.quant.fields import IQ4_LEVELS, Bytes, Codes, Parts, halves, unpack


def q8_0(blocks: Bytes) -> Parts:
    """A block holds a scale and 32 signed bytes."""
    return Parts(blocks[:, 2:] ^ 128, halves(blocks, 0), zero=128)


def q4_0(blocks: Bytes) -> Parts:
    """A block holds a scale and 16 bytes of codes."""
    return Parts(unpack(blocks[:, 2:], 4, 16), halves(blocks, 0), zero=8)


def q4_1(blocks: Bytes) -> Parts:
    """A block holds a scale, a base and 16 bytes of codes."""
    return Parts(unpack(blocks[:, 4:], 4, 16), halves(blocks, 0), halves(blocks, 2))


def q5_0(blocks: Bytes) -> Parts:
    """A block holds a scale, 4 bytes of the codes' fifth bits and 16 of their low bits."""
    return Parts(_five_bit_codes(blocks[:, 2:]), halves(blocks, 0), zero=16)


def q5_1(blocks: Bytes) -> Parts:
    """A block holds a scale, a base, 4 bytes of the codes' fifth bits and 16 of their low bits."""
    return Parts(_five_bit_codes(blocks[:, 4:]), halves(blocks, 0), halves(blocks, 2))


def iq4_nl(blocks: Bytes) -> Parts:
    """A block holds a scale and 16 bytes of indices into the levels."""
    return Parts(unpack(blocks[:, 2:], 4, 16), halves(blocks, 0), levels=IQ4_LEVELS)


def int4(blocks: Bytes) -> Parts:
    """A block holds an F32 scale whose lowest 4 bits are the code for zero, and then a byte for each code."""
    words = blocks[:, :4].view("<u4")
    scales = (words >> 4 << 4).view(np.float32)
    return Parts(blocks[:, 4:], scales, -scales * (words & 15).astype(np.float32))


def _five_bit_codes(packed: Bytes) -> Codes:
    return unpack(packed[:, 4:], 4, 16) | unpack(packed[:, :4], 1, 1) << 4
