"""Describes how packed weights lie in a GPU's memory.

A row is cut into spans of 128 codes. A matrix is a run of sections, each [spans, rows, words] of 32 bits, so the
neighbouring rows that one program reads are one piece of memory:

    planes of 8, 4, 2 and 1 bits, the widest holding a code's low bits | scales | bases | factors

Within a plane of w bits, code 8q + 2t + h lies in word 4 · (q // n) + t, at bit w · (q % n) + 16h, where n = 16 / w.
A thread of a tensor-core product needs just the codes of one t, and one shift and mask gives it two of them.
"""

import struct
from dataclasses import dataclass
from typing import Literal

from tokenmill.quant.codebook_blocks import IQ1_LEVELS, IQ2_LEVELS, IQ3_S_LEVELS, IQ3_XXS_LEVELS
from tokenmill.quant.fields import IQ4_LEVELS, Levels
from tokenmill.quant.fp4_blocks import FP4_LEVELS

SPAN_CODES = 128
PAIR_LEVELS = 11


@dataclass(frozen=True)
class Format:
    """A weight is scale · (code - zero) + base. Kernels take this as a compile-time constant."""

    bits: int
    zero: int = 0
    has_bases: bool = False
    scale_type: Literal["I8", "F16", "BF16", "F32"] = "F16"  # of the bases too
    # A span may have two F16 factors or one F32 factor, which apply as in quant.fields.Parts.
    factor_type: Literal["F16", "F32"] | None = None
    compact: bool = False  # a scale's 16 bits also hold the base, as in csrc/weights/format.h
    paired: bool = False  # code 8q + i holds column 16q + i, plus 11 times column 16q + 8 + i
    levels: Levels = ()  # If there are any, a code is the index of a level, to which `zero` is added.
    group: int = 32  # columns that share a scale

    @property
    def span(self) -> int:
        """Counts the columns of a span."""
        return SPAN_CODES * (1 + self.paired)

    @property
    def groups(self) -> int:
        return self.span // self.group

    @property
    def max_code(self) -> int:
        return PAIR_LEVELS - 1 if self.paired else (1 << self.bits) - 1

    @property
    def is_plain(self) -> bool:
        """Tells whether a single plane holds the levels themselves."""
        return self.bits in (2, 4, 8) and not self.levels

    @property
    def has_levels(self) -> bool:
        """Tells a kernel whether it must look each code up among the levels."""
        return bool(self.levels)

    @property
    def level_words(self) -> tuple[int, int]:
        """Packs the levels, a byte each, into the two 64-bit constants that a kernel looks them up in."""
        low, high = struct.unpack("<2q", bytes(level + self.zero for level in self.levels))
        return low, high

    @property
    def code_words(self) -> int:
        """Counts the words of codes in one span of one row. The next two count for the same piece."""
        return SPAN_CODES * self.bits // 32

    @property
    def scale_words(self) -> int:
        return self.groups // {"I8": 4, "F16": 2, "BF16": 2, "F32": 1}[self.scale_type]

    @property
    def words(self) -> int:
        return self.code_words + self.scale_words * (1 + self.has_bases) + bool(self.factor_type)

    def spans(self, columns: int) -> int:
        return -(-columns // self.span)


FORMATS = {
    # These are ours, made from floats at load.
    "Q8": Format(8, zero=128),
    "Q6": Format(6, compact=True),
    "Q5": Format(5, compact=True),
    "Q4": Format(4, compact=True),
    "Q3H": Format(7, compact=True, paired=True),
    "Q3": Format(3, compact=True),
    "Q2": Format(2, compact=True),
    # The rest are the types that files store, rearranged with every value kept.
    "Q8_0": Format(8, zero=128),
    "Q5_0": Format(5, zero=16),
    "Q4_0": Format(4, zero=8),
    "Q5_1": Format(5, has_bases=True),
    "Q4_1": Format(4, has_bases=True),
    "Q6_K": Format(6, zero=32, scale_type="I8", factor_type="F16", group=16),
    "Q5_K": Format(5, has_bases=True, scale_type="I8", factor_type="F16"),
    "Q4_K": Format(4, has_bases=True, scale_type="I8", factor_type="F16"),
    "Q3_K": Format(3, zero=4, scale_type="I8", factor_type="F16", group=16),
    "Q2_K": Format(2, has_bases=True, scale_type="I8", factor_type="F16", group=16),
    "IQ4_NL": Format(4, zero=128, levels=IQ4_LEVELS),
    "IQ4_XS": Format(4, zero=128, levels=IQ4_LEVELS, scale_type="I8", factor_type="F16"),
    "MXFP4": Format(4, zero=128, levels=FP4_LEVELS, scale_type="BF16"),
    "NVFP4": Format(4, zero=128, levels=FP4_LEVELS, group=16),
    "NVFP4_SCALED": Format(4, zero=128, levels=FP4_LEVELS, factor_type="F32", group=16),
    "INT4_G128": Format(4, has_bases=True, scale_type="F32", group=128),
    "INT4_G32": Format(4, has_bases=True, scale_type="F32"),
    # The kernels have no codebooks, so these types are widened to a 4-bit code for each weight.
    "IQ3_S": Format(4, zero=128, levels=IQ3_S_LEVELS, factor_type="F32"),
    "IQ3_XXS": Format(4, zero=128, levels=IQ3_XXS_LEVELS, factor_type="F32"),
    "IQ2_S": Format(4, zero=128, levels=IQ2_LEVELS, factor_type="F32", group=16),
    "IQ2_XS": Format(4, zero=128, levels=IQ2_LEVELS, factor_type="F32", group=16),
    "IQ2_XXS": Format(4, zero=128, levels=IQ2_LEVELS, factor_type="F32"),
    "IQ1_M": Format(4, zero=128, levels=IQ1_LEVELS, factor_type="F32", group=16),
    "IQ1_S": Format(4, zero=128, levels=IQ1_LEVELS, factor_type="F32"),
}
