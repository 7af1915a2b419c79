"""The `torch` backend on a CPU: the decoder over Numba kernels."""
