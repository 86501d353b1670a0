"""GGUF types with one scale for 32 values. Each docstring lists a block's fields, with their bytes."""

from tokenmill.quant.fields import Bytes, Codes, Parts, halves, unpack


def q8_0(blocks: Bytes) -> Parts:
    """Scale 2, signed codes 32."""
    return Parts(blocks[:, 2:] ^ 128, halves(blocks, 0), zero=128)


def q4_0(blocks: Bytes) -> Parts:
    """Scale 2, codes 16."""
    return Parts(unpack(blocks[:, 2:], 4, 16), halves(blocks, 0), zero=8)


def q4_1(blocks: Bytes) -> Parts:
    """Scale 2, base 2, codes 16."""
    return Parts(unpack(blocks[:, 4:], 4, 16), halves(blocks, 0), halves(blocks, 2))


def q5_0(blocks: Bytes) -> Parts:
    """Scale 2, fifth bits 4, low bits 16."""
    return Parts(_five_bit_codes(blocks[:, 2:]), halves(blocks, 0), zero=16)


def q5_1(blocks: Bytes) -> Parts:
    """Scale 2, base 2, fifth bits 4, low bits 16."""
    return Parts(_five_bit_codes(blocks[:, 4:]), halves(blocks, 0), halves(blocks, 2))


def iq4_nl(blocks: Bytes) -> Parts:
    """Scale 2, indices into the levels 16."""
    return Parts(unpack(blocks[:, 2:], 4, 16), halves(blocks, 0), nonlinear=True)


def _five_bit_codes(packed: Bytes) -> Codes:
    return unpack(packed[:, 4:], 4, 16) | unpack(packed[:, :4], 1, 1) << 4
