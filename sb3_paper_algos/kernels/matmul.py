"""Kernel selection for traced matrix products. It depends only on shapes and on OpenBLAS's kernel set."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import torch as th
from numpy import ndarray
from torch import Tensor

from sb3_paper_algos.kernels import numba_kernels
from sb3_paper_algos.kernels.blas import is_row_major, plan_sgemm, uses_avx512
from sb3_paper_algos.kernels.openmp import ParallelCalls
from sb3_paper_algos.kernels.operands import KernelCalls, are_dense_floats, get_array_views
from sb3_paper_algos.kernels.torch_internals import has_unstable_storage

# Up to this size OpenBLAS uses one thread, and so does not compete with torch's thread pool.
MAX_SINGLE_THREAD_MULTIPLICATIONS = 64**3
# Up to this size its AVX-512 kernels use one thread and do not pack their operands.
MAX_UNPACKED_MULTIPLICATIONS = 100**3
MIN_MULTIPLICATIONS_PER_THREAD = 1 << 18
MAX_BLOCK_DEPTH = 512  # the inner dimension of one block
MIN_DOT_LENGTH = 32  # the inner dimension from which a column-major right operand needs no transpose


def plan_matmul(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None) -> KernelCalls | None:
    """``out = left @ right + bias``."""
    if not are_dense_floats(out):
        return None
    if out.numel() * len(right) <= MAX_SINGLE_THREAD_MULTIPLICATIONS:
        steps: KernelCalls = [partial(np.dot, *get_array_views(left, right, out))]
    elif uses_avx512() and (bias is None or are_dense_floats(bias)):
        # On AMD processors, MKL (which `torch.mm` calls) leaves AVX-512 unused.
        return _plan_blocked_matmul(out, left, right, bias)
    else:
        steps = [partial(th.mm, left, right, out=out)]
    return steps if bias is None else [*steps, partial(numba_kernels.add_to_rows, *get_array_views(out, bias))]


def _prepare_blas_operand(matrix: Tensor, row_major: bool) -> tuple[ndarray, KernelCalls]:
    """``matrix`` as an array with a fixed address, and the calls that refresh the array if it is a copy.

    :param row_major: False also accepts a column-major array.
    """
    if not has_unstable_storage(matrix):
        array = matrix.numpy()
        if is_row_major(array) or (is_row_major(array.T) and not row_major):
            return array, []
    copy = th.empty(matrix.shape)
    if matrix.t().is_contiguous() and not has_unstable_storage(matrix):
        return copy.numpy(), [partial(numba_kernels.transpose, *get_array_views(copy[None], matrix.t()[None]))]
    return copy.numpy(), [partial(copy.copy_, matrix)]


def _plan_blocked_matmul(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> KernelCalls:
    """Split the product into blocks that OpenBLAS multiplies without packing."""
    (rows, columns), inner = out.shape, len(right)
    # A layer's weight is column-major. For a very short or long inner dimension, transpose the smaller operand.
    right_array, steps = _prepare_blas_operand(right, row_major=inner < MIN_DOT_LENGTH or rows >= 2 * inner)
    is_weight = not is_row_major(right_array)
    left_transposed, left_steps = _prepare_blas_operand(
        left.t(), row_major=is_weight and inner > 2 * MAX_BLOCK_DEPTH and rows >= 16
    )
    left_array, depth = (
        left_transposed.T,
        math.ceil(inner / math.ceil(inner / (MAX_BLOCK_DEPTH if is_weight else MAX_BLOCK_DEPTH // 2))),
    )
    if is_weight:
        height, width = (24, 48) if is_row_major(left_array) else (64, 24)
    else:
        # With a short inner dimension, writing the result dominates, and whole rows are fastest.
        width = min(columns, 128 if depth > 64 else MAX_UNPACKED_MULTIPLICATIONS // (6 * depth))
        height = min(MAX_UNPACKED_MULTIPLICATIONS // (width * depth), rows // 2 + 5) // 6 * 6 or 6
    slices = _split_range(rows, height), _split_range(columns, width)
    # For cache locality, each thread gets the same weights as in the optimizer step.
    if is_row_major(left_array) or is_weight:
        blocks = [(row_slice, column_slice) for column_slice, row_slice in itertools.product(*slices[::-1])]
    else:
        blocks = list(itertools.product(*slices))

    calls, planned_elements, (result,), ones = [], 0, get_array_views(out), np.ones((height, 1), np.float32)
    for row_slice, column_slice in blocks:
        block = result[row_slice, column_slice]
        terms = [
            (left_array[row_slice, inner_slice], right_array[inner_slice, column_slice])
            for inner_slice in _split_range(inner, depth)
        ]
        if bias is not None:
            terms.append((ones[: len(block)], get_array_views(bias)[0][None, column_slice]))
        work_fraction = (planned_elements + block.size / 2) / result.size
        calls += [
            plan_sgemm(block, *term, accumulate=index > 0, work_fraction=work_fraction)
            for index, term in enumerate(terms)
        ]
        planned_elements += block.size
    return [*steps, *left_steps, ParallelCalls(calls, result.size * inner // MIN_MULTIPLICATIONS_PER_THREAD)]


def _split_range(length: int, block_size: int) -> list[slice]:
    return [slice(start, start + block_size) for start in range(0, length, block_size)]


def plan_single_image_convolution(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], *options: Any
) -> KernelCalls | None:
    """Convolution by im2col, which for one image costs less than oneDNN's reordering of the weights."""
    padding, dilation, transposed, _, groups = options
    if x.ndim != 4 or len(x) > 1 or any(padding) or max(dilation) > 1 or transposed or groups > 1 or len(stride) != 2:
        return None
    pixels, filters, feature_maps = (tensor.permute(0, 2, 3, 1) for tensor in (x, weight, out))
    if not are_dense_floats(pixels, filters, feature_maps):
        return None
    (_, height, width, channels), (_, rows, columns, _) = filters.shape, feature_maps.shape
    row_stride = pixels.shape[2] * channels
    patches = pixels.as_strided(
        (rows, columns, height, width * channels), (stride[0] * row_stride, stride[1] * channels, row_stride, 1)
    )
    matrix = th.empty(patches.shape)
    steps = plan_matmul(
        feature_maps.view(rows * columns, -1), matrix.view(rows * columns, -1), filters.view(len(weight), -1).t(), bias
    )
    return [partial(np.copyto, *get_array_views(matrix, patches)), *steps] if steps else None
