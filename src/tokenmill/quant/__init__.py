"""The stored forms of weights, and their values as float32. Internal."""

from tokenmill.quant.formats import dequantize, row_bytes, take_apart

__all__ = ["dequantize", "row_bytes", "take_apart"]
