"""The stored forms of weights, and their values as float32. Internal."""

from tokenmill.quant.formats import block_values, dequantize, row_bytes, take_apart

__all__ = ["block_values", "dequantize", "row_bytes", "take_apart"]
