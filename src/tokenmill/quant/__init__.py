"""Describes the types that files store weights in, and turns them into float32. Internal."""

from tokenmill.quant.formats import (
    CONVERTED_TYPES,
    STORED_TYPES,
    as_blocks,
    block_values,
    dequantize,
    file_bits,
    row_bytes,
    take_apart,
)

__all__ = [
    "CONVERTED_TYPES",
    "STORED_TYPES",
    "as_blocks",
    "block_values",
    "dequantize",
    "file_bits",
    "row_bytes",
    "take_apart",
]
