"""The stored forms of weights, and their values as float32. Internal."""

from tokenmill.quant.formats import STORED_TYPES, block_values, dequantize, row_bytes, take_apart

__all__ = ["STORED_TYPES", "block_values", "dequantize", "row_bytes", "take_apart"]
