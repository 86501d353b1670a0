"""Describes how packed weights lie in a GPU's memory.

A row is cut into spans of 128 codes. A matrix is a run of sections, each [spans, rows, words] of 32 bits, so the
neighbouring rows that one program reads are one piece of memory:

    planes of 8, 4, 2 and 1 bits, the widest holding a code's low bits | scales | bases | factors

Within a plane of w bits, code 8q + 2t + h lies in word 4 · (q // n) + t, at bit w · (q % n) + 16h, where n = 16 / w.
A thread of a tensor-core product needs just the codes of one t, and one shift and mask gives it two of them.
"""

from dataclasses import dataclass

SPAN_CODES = 128
PAIR_LEVELS = 11


@dataclass(frozen=True)
class Format:
    """A weight is scale · (code - zero) + base. Kernels take this as a compile-time constant."""

    bits: int
    zero: int = 0
    has_bases: bool = False
    has_factors: bool = False  # scales and bases are int8, under two F16 factors, as in quant.fields.Parts
    compact: bool = False  # a scale's 16 bits also hold the base, as in csrc/weights/format.h
    paired: bool = False  # code 8q + i holds column 16q + i, plus 11 times column 16q + 8 + i
    nonlinear: bool = False  # codes are indices into IQ4_LEVELS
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
        return self.bits in (2, 4, 8) and not self.nonlinear

    @property
    def code_words(self) -> int:
        """Counts the words of codes in one span of one row. The next two count for the same piece."""
        return SPAN_CODES * self.bits // 32

    @property
    def scale_words(self) -> int:
        return self.groups // (4 if self.has_factors else 2)

    @property
    def words(self) -> int:
        return self.code_words + self.scale_words * (1 + self.has_bases) + self.has_factors

    def spans(self, columns: int) -> int:
        return -(-columns // self.span)


FORMATS = {
    # Ours, made from floats at load.
    "Q8": Format(8, zero=128),
    "Q6": Format(6, compact=True),
    "Q5": Format(5, compact=True),
    "Q4": Format(4, compact=True),
    "Q3H": Format(7, compact=True, paired=True),
    "Q3": Format(3, compact=True),
    "Q2": Format(2, compact=True),
    # GGUF's, rearranged with every value kept.
    "Q8_0": Format(8, zero=128),
    "Q5_0": Format(5, zero=16),
    "Q4_0": Format(4, zero=8),
    "Q5_1": Format(5, has_bases=True),
    "Q4_1": Format(4, has_bases=True),
    "Q6_K": Format(6, zero=32, has_factors=True, group=16),
    "Q5_K": Format(5, has_bases=True, has_factors=True),
    "Q4_K": Format(4, has_bases=True, has_factors=True),
    "Q3_K": Format(3, zero=4, has_factors=True, group=16),
    "Q2_K": Format(2, has_bases=True, has_factors=True, group=16),
    "IQ4_NL": Format(4, zero=128, nonlinear=True),
    "IQ4_XS": Format(4, zero=128, nonlinear=True, has_factors=True),
}
