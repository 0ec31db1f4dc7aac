"""The backward pass, gradient clipping and optimizer step for a loss."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_paper_algos.kernels.numba_kernels import sum_squares
from sb3_paper_algos.kernels.tensor_views import get_memory_order
from sb3_paper_algos.kernels.torch_internals import ACCUMULATION_HOOKS, get_tensor_hooks
from sb3_paper_algos.optim.optimizers import step_optimizer
from sb3_paper_algos.tracing.cuda_graphs import EagerCallback


def apply_gradient_step(
    loss: th.Tensor,
    optimizer: th.optim.Optimizer,
    run_eagerly: EagerCallback,
    max_norm: Callable[[], float | None] | None = None,
    parameter_copies: Mapping[Any, th.Tensor] | None = None,
    step_enabled: bool = True,
) -> None:
    """Make one step of ``optimizer`` to minimize ``loss``. Only its own parameters get a gradient.

    :param run_eagerly: The traced function's callback, through which the step runs at every replay.
    :param max_norm: Returns the current limit on the gradient's global norm, or None for no clipping.
    :param parameter_copies: If ``loss`` was computed with copies of the optimizer's parameters: each parameter's copy.
    :param step_enabled: False only stores the gradients in ``.grad``, for a step that a parameter server makes.
    """
    # As after `zero_grad`, a frozen or unused parameter has no gradient, and so is not updated.
    grads: dict[th.Tensor, th.Tensor | None] = dict.fromkeys(
        weight for group in optimizer.param_groups for weight in group["params"]
    )
    if weights := [weight for weight in grads if weight.requires_grad and loss.requires_grad]:
        sources = [(parameter_copies or {}).get(weight, weight) for weight in weights]
        for weight, grad in zip(weights, th.autograd.grad(loss, sources, allow_unused=True), strict=True):
            has_layout = grad is None or get_memory_order(grad) == get_memory_order(weight)
            grads[weight] = grad if has_layout else th.empty_like(weight).copy_(grad)
    pairs = list(grads.items())
    updated = [weight for weight, grad in pairs if grad is not None]
    if weights and not updated:
        warnings.warn(
            f"The loss depends on none of the parameters in its {type(optimizer).__name__}, so that network does not "
            "learn. After replacing a network, replace its optimizer too.",
            stacklevel=2,
        )

    def run_step() -> None:
        for weight, grad in pairs:
            if weight.grad is not grad:
                weight.grad = grad
            if grad is not None:
                for hook in get_tensor_hooks(weight, ACCUMULATION_HOOKS):  # `autograd.grad` does not call them
                    hook(weight)
        if updated and max_norm is not None and (limit := max_norm()) is not None:
            clip_gradient_norm([weight.grad for weight in updated], limit)
        if step_enabled:
            step_optimizer(optimizer)

    run_eagerly(run_step)


def clip_gradient_norm(grads: Sequence[th.Tensor | None], limit: float) -> None:
    """As ``torch.nn.utils.clip_grad_norm_``, with less overhead."""
    present = [grad for grad in grads if grad is not None]
    if all(grad.is_cpu and grad.dtype == th.float32 for grad in present):
        arrays = [grad.numpy() for grad in present]  # torch would wake its threads for a layer of 256 by 256
        norm = math.sqrt(sum(sum_squares(array.ravel("K")) for array in arrays))
        if norm > limit:
            for array in arrays:
                array *= np.float32(limit / (norm + 1e-6))
    elif (norm := float(th.nn.utils.get_total_norm(present))) > limit:
        for grad in present:
            grad.mul_(limit / (norm + 1e-6))
