"""A network's forward pass from NumPy input to NumPy output, as a traced function."""

import threading
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_paper_algos.observations import allocate_like, copy_obs, get_batch_size, map_obs
from sb3_paper_algos.tracing.traced_function import EagerCallback, ExecutionMode, TracedFunction
from sb3_paper_algos.tracing.trees import list_leaves, map_leaves

MAX_TRACED_BATCH_SIZE = 64  # a larger batch hides torch's overhead, and its trace would use much memory
MAX_TRACED_SHAPES = 4


def to_tensors(obs: Any, device: th.device) -> Any:
    """Tensors on ``device``; on the CPU they share the arrays' memory."""
    return map_obs(obs, lambda array: th.as_tensor(array).to(device))


def bind_device_inputs(device: th.device, arrays: Any, run_eagerly: EagerCallback) -> Any:
    """Inside a traced function: tensors on ``device`` that mirror the nested ``arrays`` at every replay."""
    sources = map_leaves(np.ndarray, th.from_numpy, arrays)
    if device.type == "cpu":
        return sources
    tensors = map_leaves(th.Tensor, lambda source: th.empty_like(source, device=device), sources)
    pairs = list(zip(list_leaves(th.Tensor, tensors), list_leaves(th.Tensor, sources), strict=True))
    # A copy from pageable memory has read its source when it returns, even if it is non-blocking.
    run_eagerly(lambda: [tensor.copy_(source, non_blocking=tensor.is_cuda) for tensor, source in pairs])
    return tensors


def _bind_host_output(tensor: th.Tensor, run_eagerly: EagerCallback) -> np.ndarray:
    if tensor.is_cpu:
        return tensor.numpy()
    host_tensor = th.empty_like(tensor, device="cpu")
    run_eagerly(lambda: host_tensor.copy_(tensor))
    return host_tensor.numpy()


class Inference:
    """Calls a method of ``owner`` on a batch of observations. It may be used from several threads."""

    def __init__(self, owner: nn.Module, method: str = "__call__") -> None:
        self._owner, self._method = owner, method
        self._traced_functions: dict[Any, tuple[Any, TracedFunction]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple]:
        return Inference, (self._owner, self._method)

    def __call__(self, obs: Any, execution_mode: ExecutionMode = "auto") -> np.ndarray:
        signature = (
            tuple([(key, x.shape, x.dtype) for key, x in obs.items()])
            if isinstance(obs, dict)
            else (obs.shape, obs.dtype)
        )
        entry = self._traced_functions.get(signature)
        if entry is None and get_batch_size(obs) > MAX_TRACED_BATCH_SIZE:
            return self._forward_large_batch(obs, execution_mode)
        with self._lock:
            input_buffer, traced_function = entry or self._create_traced_function(signature, obs)
            copy_obs(input_buffer, obs)
            return traced_function(execution_mode).copy()

    def _get_device(self) -> th.device:
        return next(self._owner.parameters()).device

    def _forward(self, arrays: Any, run_eagerly: EagerCallback) -> np.ndarray:
        with th.no_grad():
            inputs = bind_device_inputs(self._get_device(), arrays, run_eagerly)
            return _bind_host_output(getattr(self._owner, self._method)(inputs), run_eagerly)

    def _create_traced_function(self, signature: Any, obs: Any) -> tuple[Any, TracedFunction]:
        if len(self._traced_functions) == MAX_TRACED_SHAPES:
            del self._traced_functions[next(iter(self._traced_functions))]
        input_buffer = allocate_like(obs)
        entry = self._traced_functions[signature] = (
            input_buffer,
            TracedFunction(partial(self._forward, input_buffer), self._owner, self._method, has_gradients=False),
        )
        return entry

    def _forward_large_batch(self, obs: Any, execution_mode: ExecutionMode) -> np.ndarray:
        if isinstance(obs, np.ndarray) and obs.ndim == 4 and self._get_device().type == "cpu":
            # Traced chunks are faster, since their feature maps fit in the cache. The last overlaps the previous one.
            size, starts = MAX_TRACED_BATCH_SIZE, range(0, len(obs), MAX_TRACED_BATCH_SIZE)
            return np.concatenate(
                [self(obs[: start + size][-size:], execution_mode)[-min(size, len(obs) - start) :] for start in starts]
            )
        with self._lock:
            return self._forward(map_leaves(np.ndarray, np.array, obs), lambda step: step())
