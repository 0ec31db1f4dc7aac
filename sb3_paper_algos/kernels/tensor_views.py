"""Flat views of tensors, for compiled loops and for shared memory."""

from collections.abc import Sequence

import numpy as np
import torch as th


def get_memory_order(tensor: th.Tensor) -> list[int]:
    """The axes with a size above 1, by decreasing stride."""
    return sorted(
        (axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1), key=lambda axis: -tensor.stride()[axis]
    )


def permute_to_memory_order(*tensors: th.Tensor) -> list[th.Tensor]:
    """Views of ``tensors``, with the axes in the memory order of the first."""
    if tensors[0].is_contiguous():
        return [tensor.detach() for tensor in tensors]
    order = get_memory_order(tensors[0])
    order += [axis for axis in range(tensors[0].ndim) if axis not in order]
    return [tensor.detach().permute(order) for tensor in tensors]


def get_flat_views(*tensors: th.Tensor) -> list[np.ndarray] | None:
    """A 1-D view of each tensor, or None unless all are dense CPU tensors with the same shape and memory order."""
    if not all(
        tensor.is_cpu and tensor.layout == th.strided and tensor.shape == tensors[0].shape for tensor in tensors
    ):
        return None
    ordered = permute_to_memory_order(*tensors)
    return [view.view(-1).numpy() for view in ordered] if all(view.is_contiguous() for view in ordered) else None


def get_flat_float_views(*tensors: th.Tensor) -> list[np.ndarray] | None:
    """``get_flat_views``, or None unless all are float32."""
    return get_flat_views(*tensors) if all(tensor.dtype == th.float32 for tensor in tensors) else None


def get_flat_length(tensors: Sequence[th.Tensor]) -> int:
    """The length of a flat float32 buffer that holds ``tensors`` in sequence, each padded to whole cache lines."""
    return sum(-(-tensor.numel() // 16) * 16 for tensor in tensors)


def unflatten_views(buffer: th.Tensor, tensors: Sequence[th.Tensor]) -> list[th.Tensor]:
    """Views of the flat ``buffer`` with the shapes and strides of ``tensors``."""
    return [
        buffer.as_strided(tensor.shape, tensor.stride(), get_flat_length(tensors[:index]))
        for index, tensor in enumerate(tensors)
    ]
