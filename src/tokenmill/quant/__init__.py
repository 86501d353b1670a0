"""Describes the types that files store weights in, and turns them into float32. Internal."""

from tokenmill.quant.formats import STORED_TYPES, as_blocks, block_values, dequantize, row_bytes, take_apart

__all__ = ["STORED_TYPES", "as_blocks", "block_values", "dequantize", "row_bytes", "take_apart"]
