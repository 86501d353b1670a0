"""Random blocks of every type that the backends keep packed, with their values by an independent rule."""

import os

import numpy as np

from tokenmill import quant

# These are the places of each GGUF block's F16 factors. Every other bit may be anything.
_FACTOR_OFFSETS = {
    "Q8_0": [0], "Q5_0": [0], "Q4_0": [0], "IQ4_NL": [0], "IQ4_XS": [0], "Q5_1": [0, 2], "Q4_1": [0, 2],
    "Q6_K": [208], "Q5_K": [0, 2], "Q4_K": [0, 2], "Q3_K": [108], "Q2_K": [80, 82],
    "IQ3_S": [0], "IQ3_XXS": [0], "IQ2_S": [0], "IQ2_XS": [0], "IQ2_XXS": [0], "IQ1_S": [0], "IQ1_M": [],
    "MXFP4": [], "NVFP4": [],
}  # fmt: skip
GGUF_TYPES = list(_FACTOR_OFFSETS)
BLOCK_TYPES = [*GGUF_TYPES, "NVFP4_SCALED", "INT4_G128", "INT4_G32"]


def random_blocks(random, dtype, rows, columns, spread=0.01):
    """Returns stored rows and their values. The columns are rounded up to whole blocks."""
    if dtype.startswith("INT4"):
        return _random_int4(random, rows, columns, int(dtype.removeprefix("INT4_G")))
    if dtype == "NVFP4_SCALED":
        raw, values = random_blocks(random, "NVFP4", rows, columns)
        blocks, factors = raw.reshape(rows, -1, 36), (2.0 ** random.integers(-8, 0, (rows, 1)) * 0.75).astype("f4")
        repeated = np.broadcast_to(factors.view(np.uint8)[:, None], (*blocks.shape[:2], 4))
        return np.concatenate([repeated, blocks], 2).reshape(rows, -1), values * factors

    block_values = quant.block_values(dtype)
    block_bytes = quant.row_bytes(dtype, block_values)
    blocks = random.integers(0, 256, (rows, -(-columns // block_values), block_bytes), np.uint8)
    for offset in _FACTOR_OFFSETS[dtype]:
        blocks[..., offset : offset + 2] = random.normal(0, spread, (*blocks.shape[:2], 1)).astype("f2").view(np.uint8)
    if dtype == "IQ1_M":  # The top four bits of the factor lie here.
        blocks[..., 55] = blocks[..., 55] & 0x8F | 0x20
    elif dtype == "MXFP4":
        blocks[..., 0] = random.integers(118, 132, blocks.shape[:2])
    raw = blocks.reshape(rows, -1)
    return raw, gguf_values(raw, dtype)


def gguf_values(raw, dtype):
    """scripts/check-gpu runs without the gguf package. It takes our NumPy decoder, which other tests hold to that."""
    if os.environ.get("TESTS_WITHOUT_GGUF"):
        return quant.dequantize(raw, dtype)
    import gguf

    return gguf.dequantize(raw, gguf.GGMLQuantizationType[dtype])


def _random_int4(random, rows, columns, group):
    shape = (rows, -(-columns // group))
    codes, zeros = random.integers(0, 16, (*shape, group), np.uint8), random.integers(0, 16, (*shape, 1), np.uint32)
    scales = random.normal(0, 0.01, (*shape, 1)).astype("f2").astype("f4")
    raw = np.concatenate([(scales.view(np.uint32) | zeros).view(np.uint8), codes], 2)
    return raw.reshape(rows, -1), (scales * (codes - zeros.astype("f4"))).reshape(rows, -1)
