"""The stored forms of weights, and their values as float32. Internal."""

from tokenmill.quant.formats import dequantize, row_bytes

__all__ = ["dequantize", "row_bytes"]
