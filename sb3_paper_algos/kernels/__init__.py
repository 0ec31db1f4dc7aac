"""CPU kernels for traced operations: Numba loops, BLAS calls and OpenMP parallelism."""
