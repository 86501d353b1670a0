"""Decodes GGUF's IQ3, IQ2 and IQ1 types, in which one index picks 4 or 8 values from a codebook.

A block has 256 values and an F16 factor. Each group of 16 or 32 values has a small integer n, and its scale is 2n + 1
times a unit that the type fixes. In IQ3 and IQ2 the codebook gives magnitudes, and the signs are stored apart.
"""

import numpy as np
from numpy.typing import NDArray

from tokenmill.quant.codebooks import codebook
from tokenmill.quant.fields import Bytes, Codes, Levels, Parts, halves, unpack


def _with_signs(*magnitudes: int) -> Levels:
    """Lays out 16 levels so that the top bit of an index is its sign."""
    positive = (*magnitudes, *[0] * (8 - len(magnitudes)))
    return (*positive, *(-level for level in positive))


IQ3_S_LEVELS = _with_signs(1, 3, 5, 7, 9, 11, 13, 15)
IQ3_XXS_LEVELS = _with_signs(4, 12, 20, 28, 36, 44, 52, 62)
IQ2_LEVELS = _with_signs(8, 25, 43)
# These are -1, 0 and 1 in eighths, first shifted up by an eighth and then down.
IQ1_LEVELS = (-7, 1, 9, -9, -1, 7, *[0] * 10)


def iq3_s(blocks: Bytes) -> Parts:
    """A block holds the factor, 64 low bytes of indices, 8 bytes of their ninth bits, 32 of signs and 4 of scales."""
    indices = _join(blocks[:, 2:66], unpack(blocks[:, 66:74], 1, 1))
    codes = _codes("IQ3_S", indices, blocks[:, 74:106])
    return Parts(codes, _odd(unpack(blocks[:, 106:], 4, 1), 1), factors=halves(blocks, 0), levels=IQ3_S_LEVELS)


def iq3_xxs(blocks: Bytes) -> Parts:
    """A block holds the factor, 64 indices, and for each group a word of signs and a scale."""
    signs, scales = _split_words(blocks[:, 66:].view("<u4"))
    codes = _codes("IQ3_XXS", blocks[:, 2:66], signs)
    return Parts(codes, _odd(scales, 1 / 4), factors=halves(blocks, 0), levels=IQ3_XXS_LEVELS)


def iq2_s(blocks: Bytes) -> Parts:
    """A block holds the factor, 32 low bytes of indices, 32 bytes of signs, 8 of high bits and 8 of scales."""
    indices = _join(blocks[:, 2:34], unpack(blocks[:, 66:74], 2, 1))
    codes = _codes("IQ2_S", indices, blocks[:, 34:66])
    return Parts(codes, _odd(unpack(blocks[:, 74:], 4, 1), 1 / 8), factors=halves(blocks, 0), levels=IQ2_LEVELS)


def iq2_xs(blocks: Bytes) -> Parts:
    """A block holds the factor, 32 times a 9-bit index under 7 signs, and 8 bytes of scales."""
    both = blocks[:, 2:66].view("<u2")
    codes = _codes("IQ2_XS", both & 511, _with_parity(both >> 9))
    return Parts(codes, _odd(unpack(blocks[:, 66:], 4, 1), 1 / 8), factors=halves(blocks, 0), levels=IQ2_LEVELS)


def iq2_xxs(blocks: Bytes) -> Parts:
    """A block holds the factor, and for each group 4 indices and then a word of signs and a scale."""
    signs, scales = _split_words(blocks[:, 2:].view("<u4")[:, 1::2])
    codes = _codes("IQ2_XXS", blocks[:, 2:].reshape(-1, 8, 8)[:, :, :4], signs)
    return Parts(codes, _odd(scales, 1 / 8), factors=halves(blocks, 0), levels=IQ2_LEVELS)


def iq1_m(blocks: Bytes) -> Parts:
    """A block holds 32 low bytes of indices, 16 bytes of their high bits, and four 16-bit words.

    Each word has four scales of 3 bits, and on top of them a quarter of the factor's bits.
    """
    words = blocks[:, 48:].view("<u2")
    factors = (words >> 12 << np.arange(0, 16, 4)).sum(1, keepdims=True).astype(np.uint16).view(np.float16)
    codes = codebook("IQ1_M")[_join(blocks[:, :32], unpack(blocks[:, 32:48], 4, 1))].reshape(len(blocks), -1)
    return Parts(codes, _odd(_four_fields(words, 3), 1 / 8), factors=factors, levels=IQ1_LEVELS)


def iq1_s(blocks: Bytes) -> Parts:
    """A block holds the factor, 32 low bytes of indices, and a 16-bit word for each group.

    The word has 3 more bits of each of four indices, a scale of 3 bits, and the top bit that all four indices share.
    """
    words = blocks[:, 34:].view("<u2")
    high = _four_fields(words, 3) | (words >> 15 << 3).repeat(4, axis=1)
    codes = codebook("IQ1_S")[_join(blocks[:, 2:34], high)].reshape(len(blocks), -1)
    return Parts(codes, _odd(words >> 12 & 7, 1 / 8), factors=halves(blocks, 0), levels=IQ1_LEVELS)


def _codes(dtype: str, indices: Codes, signs: Bytes) -> Codes:
    return codebook(dtype)[indices].reshape(len(signs), -1) | unpack(signs, 1, 1) << 3


def _join(low_bytes: Bytes, high_bits: Codes) -> Codes:
    return low_bytes | high_bits.astype(np.uint16) << 8


def _odd(scales: Codes, unit: float) -> NDArray[np.float16]:
    return ((2 * scales + 1) * unit).astype(np.float16)


def _four_fields(words: Codes, bits: int) -> Codes:
    """Extracts the lowest four fields of each word, as [blocks, 4 * words]."""
    shifts = np.arange(0, 4 * bits, bits, dtype=np.uint8)
    return (words[:, :, None] >> shifts & (1 << bits) - 1).reshape(len(words), -1)


def _split_words(words: Codes) -> tuple[Bytes, Codes]:
    """Each word has four times 7 signs, and a scale in its top 4 bits."""
    return _with_parity(_four_fields(words, 7)), words >> 28


def _with_parity(signs: Codes) -> Bytes:
    """Where only seven signs are stored, the eighth makes the number of negative ones even."""
    return np.asarray(signs | (np.bitwise_count(signs) & 1) << 7, np.uint8)
