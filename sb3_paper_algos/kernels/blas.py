"""Native calls to ``sgemm`` in the BLAS library that SciPy exports to extensions."""

import ctypes
from functools import cache
from typing import Any

from numba.extending import get_cython_function_address
from numpy import ndarray
from threadpoolctl import threadpool_info

from sb3_paper_algos.kernels.native_calls import NativeCall

AVX512_KERNELS = ("SkylakeX", "Cooperlake", "SapphireRapids")


@cache
def uses_avx512() -> bool:
    """Whether OpenBLAS uses its AVX-512 kernels. CPU flags do not decide this: ``OPENBLAS_CORETYPE`` overrides them."""
    return any(library.get("architecture") in AVX512_KERNELS for library in threadpool_info())


def is_row_major(matrix: ndarray) -> bool:
    """Whether the float32 ``matrix`` has contiguous rows that do not overlap."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.strides
    return (columns == 1 or column_stride == 4) and (rows == 1 or row_stride >= 4 * columns)


@cache
def _get_cached_scalar(value: int, c_type: Any) -> Any:
    return c_type(value)


def _get_scalar_address(value: int, c_type: Any = ctypes.c_int) -> int:
    return ctypes.addressof(_get_cached_scalar(value, c_type))


@cache
def _get_sgemm_address() -> int:
    return get_cython_function_address("scipy.linalg.cython_blas", "sgemm")


def plan_sgemm(out: ndarray, left: ndarray, right: ndarray, accumulate: bool, work_fraction: float) -> NativeCall:
    """``out = left @ right``, or ``+=`` with ``accumulate``.

    BLAS is column-major, so the call computes ``out.T = right.T @ left.T``.
    """

    def get_matrix_arguments(matrix: ndarray) -> tuple[Any, ...]:
        transpose_flag, row_major = ("N", matrix) if is_row_major(matrix) else ("T", matrix.T)
        leading_dimension = max(row_major.strides[0] // 4, row_major.shape[1])
        return _get_scalar_address(ord(transpose_flag), ctypes.c_char), matrix, _get_scalar_address(leading_dimension)

    (right_flag, *a), (left_flag, *b), (_, *c) = map(get_matrix_arguments, (right, left, out))
    sizes = map(_get_scalar_address, (out.shape[1], out.shape[0], len(right)))
    alpha, beta = _get_scalar_address(1, ctypes.c_float), _get_scalar_address(int(accumulate), ctypes.c_float)
    return NativeCall(_get_sgemm_address(), [right_flag, left_flag, *sizes, alpha, *a, *b, beta, *c], work_fraction)
