"""Access to the memory of a traced operation's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_paper_algos.kernels.openmp import LARGE_TENSOR_ELEMENTS
from sb3_paper_algos.kernels.tensor_views import get_flat_float_views
from sb3_paper_algos.kernels.torch_internals import CAN_SWAP_STORAGE, has_unstable_storage, make_storage_swapper

KernelCalls = list[Callable[[], Any]]


def are_dense_floats(*tensors: Tensor | None) -> bool:
    return all(tensor is not None and tensor.dtype == th.float32 and tensor.is_contiguous() for tensor in tensors)


class UnstableStorageError(Exception):
    """A tensor's address changes at every replay, so a NumPy view of it would be stale."""


def make_output_writer(out: Tensor) -> Callable[[Tensor], Any]:
    """A function that writes a newly allocated result to ``out``: by a copy or, if it is large, by a storage swap."""
    is_swapped = CAN_SWAP_STORAGE and out.numel() >= LARGE_TENSOR_ELEMENTS
    return make_storage_swapper(out.untyped_storage()) if is_swapped else out.copy_


def require_stable_storage(*tensors: Tensor) -> tuple[Tensor, ...]:
    if any(map(has_unstable_storage, tensors)):
        raise UnstableStorageError
    return tensors


def get_array_views(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy() for tensor in require_stable_storage(*tensors)]


def get_flat_operands(*tensors: Tensor) -> list[np.ndarray] | None:
    return get_flat_float_views(*require_stable_storage(*tensors))
