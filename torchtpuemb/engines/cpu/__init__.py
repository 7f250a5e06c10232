"""The CPU engine: fused, threaded, vectorised Numba kernels."""
