"""The implementations of `tokenmill.ops.backend`. Internal."""
