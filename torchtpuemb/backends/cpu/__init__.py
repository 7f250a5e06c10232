"""The back end of the CPU: fused, threaded, vectorised Numba kernels."""
