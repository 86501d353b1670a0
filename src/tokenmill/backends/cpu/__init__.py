"""Runs a graph on the C++ kernels in csrc/. Internal."""

from tokenmill.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
