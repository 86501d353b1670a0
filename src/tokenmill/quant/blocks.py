"""GGUF types with one scale for 32 values. Each docstring lists a block's fields, with their bytes."""

import numpy as np

from tokenmill.quant.fields import IQ4_LEVELS, Bytes, Codes, Floats, centred, half, unpack


def q8_0(blocks: Bytes) -> Floats:
    """Scale 2, signed codes 32."""
    return half(blocks, 0) * blocks[:, 2:].view(np.int8).astype(np.float32)


def q4_0(blocks: Bytes) -> Floats:
    """Scale 2, codes 16."""
    return half(blocks, 0) * centred(unpack(blocks[:, 2:], 4, 16), 8)


def q4_1(blocks: Bytes) -> Floats:
    """Scale 2, base 2, codes 16."""
    return half(blocks, 0) * centred(unpack(blocks[:, 4:], 4, 16)) + half(blocks, 2)


def q5_0(blocks: Bytes) -> Floats:
    """Scale 2, fifth bits 4, low bits 16."""
    return half(blocks, 0) * centred(_five_bit_codes(blocks[:, 2:]), 16)


def q5_1(blocks: Bytes) -> Floats:
    """Scale 2, base 2, fifth bits 4, low bits 16."""
    return half(blocks, 0) * centred(_five_bit_codes(blocks[:, 4:])) + half(blocks, 2)


def iq4_nl(blocks: Bytes) -> Floats:
    """Scale 2, indices into the levels 16."""
    return half(blocks, 0) * IQ4_LEVELS[unpack(blocks[:, 2:], 4, 16)]


def _five_bit_codes(packed: Bytes) -> Codes:
    return unpack(packed[:, 4:], 4, 16) | unpack(packed[:, :4], 1, 1) << 4
