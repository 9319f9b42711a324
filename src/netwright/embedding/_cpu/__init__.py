"""Numba kernels, which run on PyTorch's threads, and the memory that they write to."""
