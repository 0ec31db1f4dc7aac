"""Kernels that replay single ATen operations on tensors with fixed addresses, with less overhead than torch.

A planner takes an operation's output and arguments. It returns the calls that recompute the output, or None to fall
back to torch. The choice depends only on shapes and on the CPU type, so runs are reproducible.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_paper_algos.kernels import numba_kernels
from sb3_paper_algos.kernels.matmul import plan_matmul, plan_single_image_convolution
from sb3_paper_algos.kernels.openmp import LARGE_TENSOR_ELEMENTS
from sb3_paper_algos.kernels.operands import (
    KernelCalls,
    are_dense_floats,
    get_array_views,
    get_flat_operands,
    require_stable_storage,
)
from sb3_paper_algos.kernels.tensor_views import get_flat_views, get_memory_order

aten = th.ops.aten
KERNELS: dict[Any, Callable[..., KernelCalls | None]] = {}


def register_kernel(*operations: Any) -> Callable:
    def register_planner(function: Callable[..., KernelCalls | None]) -> Callable:
        KERNELS.update(dict.fromkeys(operations, function))
        return function

    return register_planner


register_kernel(aten.mm.default)(plan_matmul)
register_kernel(aten.convolution.default)(plan_single_image_convolution)


@register_kernel(aten.addmm.default)
def _plan_linear(out: Tensor, bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> KernelCalls | None:
    return plan_matmul(out, left, right, bias) if not scales and bias.shape == out.shape[1:] else None


def _plan_arithmetic(
    ufunc: np.ufunc, function: Callable, out: Tensor, x: Tensor, y: Any, **options: Any
) -> KernelCalls | None:
    if options:
        return None
    if (
        function is th.div
        and x.dtype == th.uint8
        and not th.is_tensor(y)
        and (views := get_flat_views(*require_stable_storage(out, x)))
    ):
        return [partial(numba_kernels.divide_bytes, *views, float(y))]
    if (
        out.numel() >= LARGE_TENSOR_ELEMENTS
        or not th.is_tensor(x)
        or x.dtype != out.dtype
        or getattr(y, "dtype", x.dtype) != x.dtype
    ):
        return [partial(function, x, y, out=out)]
    return [partial(ufunc, *get_array_views(x, th.as_tensor(y, dtype=out.dtype), out))]


for _name, _ufunc in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}.items():
    _overloads = (getattr(aten, _name).Tensor, getattr(aten, _name).Scalar, getattr(aten, f"{_name}_").Tensor)
    register_kernel(*_overloads)(partial(_plan_arithmetic, _ufunc, getattr(th, _name)))


@register_kernel(aten.clone.default, aten._to_copy.default)
def _plan_copy(out: Tensor, source: Tensor, **_: Any) -> KernelCalls:
    # Layouts that differ by one rotation of the axes, such as channels first and last, need a batched transpose.
    output_order, source_order = get_memory_order(out), get_memory_order(source)
    views = [get_flat_operands(tensor) for tensor in (out, source)]
    for batch_axis_count in (0, 1):
        for split in range(batch_axis_count + 1, len(source_order)):
            if (
                views[0]
                and views[1]
                and output_order
                == source_order[:batch_axis_count] + source_order[split:] + source_order[batch_axis_count:split]
            ):
                batch, rows = (
                    int(np.prod([out.shape[axis] for axis in axes]))
                    for axes in (source_order[:batch_axis_count], source_order[batch_axis_count:split])
                )
                return [
                    partial(
                        numba_kernels.transpose,
                        views[0][0].reshape(batch, -1, rows),
                        views[1][0].reshape(batch, rows, -1),
                    )
                ]
    if out.numel() < LARGE_TENSOR_ELEMENTS and out.dtype == th.float32:
        return [partial(np.copyto, get_array_views(out)[0], get_array_views(source)[0], "unsafe")]
    return [partial(out.copy_, source)]


@register_kernel(aten.ones_like.default, aten.zeros_like.default, aten.new_zeros.default, aten.zeros.default)
def _plan_constant(out: Tensor, *_: Any, **__: Any) -> KernelCalls | None:
    return [partial(out.numpy().fill, out.numpy().flat[0])] if out.numel() else None


@register_kernel(aten.empty.memory_format, aten.empty_like.default)
def _plan_empty(*_: Any, **__: Any) -> KernelCalls:
    return []


@register_kernel(aten.cat.default)
def _plan_concatenate(out: Tensor, tensors: list[Tensor], axis: int = 0) -> KernelCalls | None:
    is_homogeneous = all(tensor.dtype == out.dtype and tensor.ndim == out.ndim for tensor in tensors)
    return [partial(np.concatenate, get_array_views(*tensors), axis, out.numpy())] if is_homogeneous else None


@register_kernel(aten.relu_.default, aten.relu.default)
def _plan_relu(out: Tensor, x: Tensor) -> KernelCalls:
    if out.numel() >= LARGE_TENSOR_ELEMENTS or not (views := get_flat_operands(out, x)):
        return [partial(th.clamp_min, x, 0, out=out)]
    return [
        partial(numba_kernels.relu, views[0])
        if out.data_ptr() == x.data_ptr()
        else partial(numba_kernels.relu_into, *views)
    ]


@register_kernel(aten.threshold_backward.default)
def _plan_relu_backward(out: Tensor, grad: Tensor, activation: Tensor, threshold: float) -> KernelCalls:
    if threshold == 0 and out.numel() < LARGE_TENSOR_ELEMENTS and (views := get_flat_operands(out, grad, activation)):
        return [partial(numba_kernels.relu_backward, *views)]
    # `grad` is not contiguous, as in the backward pass of a concatenation.
    if threshold == 0 and out.numel() < LARGE_TENSOR_ELEMENTS and (views := get_flat_operands(out, activation)):
        return [partial(np.copyto, *get_array_views(out, grad)), partial(numba_kernels.mask_nonpositive, *views)]
    return [partial(aten.threshold_backward.grad_input, grad, activation, threshold, grad_input=out)]


@register_kernel(aten.tanh.default)
def _plan_tanh(out: Tensor, x: Tensor) -> KernelCalls:
    return [partial(np.tanh, *views[::-1])] if (views := get_flat_operands(out, x)) else [partial(th.tanh, x, out=out)]


@register_kernel(aten.tanh_backward.default)
def _plan_tanh_backward(out: Tensor, grad: Tensor, activation: Tensor) -> KernelCalls | None:
    return (
        [partial(numba_kernels.tanh_backward, *views)] if (views := get_flat_operands(out, grad, activation)) else None
    )


@register_kernel(aten.sum.default)
def _plan_full_sum(out: Tensor, x: Tensor, scale: float = 1.0, **options: Any) -> KernelCalls | None:
    views = None if options or x.numel() >= LARGE_TENSOR_ELEMENTS else get_flat_operands(x)
    return [partial(numba_kernels.sum_scaled, out.view(1).numpy(), *views, scale)] if views else None


@register_kernel(aten.mean.default)
def _plan_mean(out: Tensor, x: Tensor, **options: Any) -> KernelCalls | None:
    return _plan_full_sum(out, x, 1 / x.numel(), **options) if x.numel() else None


@register_kernel(aten.neg.default)
def _plan_negate(out: Tensor, x: Tensor) -> KernelCalls:
    return [partial(np.negative, *get_array_views(x, out))]


@register_kernel(aten.sum.dim_IntList)
def _plan_sum(out: Tensor, x: Tensor, axes: list[int] | None, *_: Any, **__: Any) -> KernelCalls | None:
    if x.ndim == 2 and axes == [0] and are_dense_floats(out, x):
        return [partial(numba_kernels.sum_rows, *get_array_views(out.view(-1), x))]
    return None


@register_kernel(aten.amax.default)
def _plan_max(out: Tensor, x: Tensor, axes: list[int] | None = None, *_: Any) -> KernelCalls | None:
    if x.ndim == 2 and axes == [1] and are_dense_floats(out, x):
        return [partial(numba_kernels.compute_row_maxima, *get_array_views(out.view(-1), x))]
    return None


@register_kernel(aten.gather.default)
def _plan_gather(out: Tensor, x: Tensor, axis: int, index: Tensor, **_: Any) -> KernelCalls | None:
    if axis == 1 and index.shape == (len(x), 1) and are_dense_floats(out, x):
        return [partial(numba_kernels.gather_columns, *get_array_views(out, x, index))]
    return None


@register_kernel(aten.scatter_add.default)
def _plan_gather_backward(out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor) -> KernelCalls | None:
    if axis == 1 and index.shape == (len(x), 1) and are_dense_floats(out, x):
        return [partial(numba_kernels.scatter_add_columns, *get_array_views(out, x, index, values))]
    return None


_MEAN, _SUM = 1, 2  # at::Reduction


def _get_loss_scale(x: Tensor, reduction: int, scale: float) -> float:
    return scale / x.numel() if reduction == _MEAN else scale


@register_kernel(aten.huber_loss.default)
def _plan_huber(
    out: Tensor, x: Tensor, target: Tensor, reduction: int = _MEAN, threshold: float = 1.0, scale: float = 1.0
) -> KernelCalls | None:
    if reduction not in (_MEAN, _SUM) or not (views := get_flat_operands(x, target)):
        return None
    return [
        partial(numba_kernels.huber_sum, out.view(1).numpy(), *views, threshold, _get_loss_scale(x, reduction, scale))
    ]


@register_kernel(aten.huber_loss_backward.default)
def _plan_huber_backward(
    out: Tensor, grad: Tensor, x: Tensor, target: Tensor, reduction: int, threshold: float, scale: float = 1.0
) -> KernelCalls | None:
    if reduction not in (_MEAN, _SUM) or not (views := get_flat_operands(out, x, target)):
        return None
    return [
        partial(
            numba_kernels.huber_sum_backward,
            *views,
            grad.view(1).numpy(),
            threshold,
            _get_loss_scale(x, reduction, scale),
        )
    ]


# The squared error is twice a Huber loss with an infinite threshold.
register_kernel(aten.mse_loss.default)(partial(_plan_huber, threshold=np.inf, scale=2.0))
register_kernel(aten.mse_loss_backward.default)(partial(_plan_huber_backward, threshold=np.inf, scale=2.0))


@register_kernel(aten.native_batch_norm.default)
def _plan_batch_norm(out: tuple[Tensor, ...], *arguments: Any) -> KernelCalls | None:
    *tensors, training, momentum, eps = arguments  # input, weight, bias, running mean, running variance
    if tensors[0].ndim != 2 or not are_dense_floats(*tensors):
        return None
    if training:
        return [partial(numba_kernels.batch_norm_train, *get_array_views(*out, *tensors), momentum, eps)]
    return [partial(numba_kernels.batch_norm_eval, *get_array_views(out[0], *tensors), eps)]


@register_kernel(aten.native_batch_norm_backward.default)
def _plan_batch_norm_backward(
    out: tuple[Any, ...], grad: Tensor, x: Tensor, weight: Tensor, *arguments: Any
) -> KernelCalls | None:
    _, _, mean, inverse_std, training, _, _ = arguments
    tensors = (th.empty_like(x) if out[0] is None else out[0], *out[1:], grad, x, weight, mean, inverse_std)
    if x.ndim == 2 and training and are_dense_floats(*tensors):
        return [partial(numba_kernels.batch_norm_backward, *get_array_views(*tensors))]
    return None
