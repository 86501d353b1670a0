"""Plain NumPy in float32: slow, easy to read, and the oracle for the other backends. Internal."""

from tokenmill.backends.reference.model_runner import ReferenceBackend

__all__ = ["ReferenceBackend"]
