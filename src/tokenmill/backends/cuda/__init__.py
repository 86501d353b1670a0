"""Runs a graph on an NVIDIA GPU, with PyTorch and our Triton kernels. Neither is imported until one is opened.

Internal.
"""

from tokenmill.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
