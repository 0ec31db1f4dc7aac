"""The update rules, each written once for scalars.

On the CPU, Numba compiles a rule into one loop over a parameter. On any other device the same lines run on tensors.
An optimizer's rule takes (weight, gradient, two statistics, constants) and returns the new weight and statistics.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

# Decay drives idle weights and statistics toward denormal numbers, on which some processors are 100 times slower.
WEIGHT_FLUSH_THRESHOLD = np.float32(1e-12)
MEAN_FLUSH_THRESHOLD = np.float32(1e-18)
SQUARE_FLUSH_THRESHOLD = np.float32(1e-36)


def sqrt(x: Any) -> Any:
    return x.sqrt()


def flush_to_zero(x: Any, threshold: Any) -> Any:
    return x  # a GPU processes denormal numbers at full speed


@overload(sqrt)
def _overload_sqrt(x: Any) -> Callable:
    def compute_scalar(x: Any) -> Any:
        return np.sqrt(x)

    return compute_scalar


@overload(flush_to_zero)
def _overload_flush_to_zero(x: Any, threshold: Any) -> Callable:
    def compute_scalar(x: Any, threshold: Any) -> Any:
        return np.float32(0) if abs(x) < threshold else x

    return compute_scalar


@register_jitable(error_model="numpy")
def rmsprop(weight: Any, grad: Any, mean: Any, square: Any, constants: Any) -> tuple[Any, Any, Any]:
    """RMSProp with eps inside the root (Mnih et al. 2015). With ``mean_rate`` 0 it is uncentered."""
    lr, decay, mean_rate, square_rate, eps, weight_decay = constants
    grad = grad + weight_decay * weight
    mean = flush_to_zero(decay * mean + mean_rate * grad, MEAN_FLUSH_THRESHOLD)
    square = flush_to_zero(decay * square + square_rate * grad * grad, SQUARE_FLUSH_THRESHOLD)
    # Rounding can leave the variance of a steady gradient just below zero.
    return (
        flush_to_zero(weight - lr * grad / sqrt(abs(square - mean * mean) + eps), WEIGHT_FLUSH_THRESHOLD),
        mean,
        square,
    )


@register_jitable(error_model="numpy")
def adam(weight: Any, grad: Any, mean: Any, square: Any, constants: Any) -> tuple[Any, Any, Any]:
    """Adam (Kingma and Ba 2015). ``lr`` and ``eps`` already hold the bias corrections.

    ``weight_decay`` passes through the statistics, as an L2 loss would. ``weight_scale`` is decoupled decay.
    """
    lr, mean_rate, square_rate, eps, weight_decay, weight_scale = constants
    grad = grad + weight_decay * weight
    mean = flush_to_zero(mean + mean_rate * (grad - mean), MEAN_FLUSH_THRESHOLD)
    square = flush_to_zero(square + square_rate * (grad * grad - square), SQUARE_FLUSH_THRESHOLD)
    return flush_to_zero(weight_scale * weight - lr * mean / (sqrt(square) + eps), WEIGHT_FLUSH_THRESHOLD), mean, square


@register_jitable(error_model="numpy")
def adagrad(weight: Any, grad: Any, mean: Any, square: Any, constants: Any) -> tuple[Any, Any, Any]:
    """AdaGrad (Duchi et al. 2011). ``square`` is the sum of all squared gradients, and ``mean`` is not used."""
    lr, eps = constants
    square = flush_to_zero(square + grad * grad, SQUARE_FLUSH_THRESHOLD)
    return weight - lr * grad / (sqrt(square) + eps), mean, square


@register_jitable
def soft_update(target: Any, online: Any, constants: Any) -> tuple[Any]:
    """theta' <- tau theta + (1 - tau) theta' (Lillicrap et al. 2016)."""
    (tau,) = constants
    return (flush_to_zero(target + tau * (online - target), WEIGHT_FLUSH_THRESHOLD),)


# The loops, which `plan_elementwise_call` compiles. Their arguments are pointers to float32.


def rmsprop_kernel(length: int, c: Any, weight: Any, grad: Any, mean: Any, square: Any) -> None:
    constants = (c[0], c[1], c[2], c[3], c[4], c[5])
    if c[2] == 0:  # uncentered: writing the unused mean would only move it between the workers' caches
        for i in range(length):
            weight[i], _, square[i] = rmsprop(weight[i], grad[i], np.float32(0), square[i], constants)
        return
    for i in range(length):
        weight[i], mean[i], square[i] = rmsprop(weight[i], grad[i], mean[i], square[i], constants)


def adam_kernel(length: int, c: Any, weight: Any, grad: Any, mean: Any, square: Any) -> None:
    constants = (c[0], c[1], c[2], c[3], c[4], c[5])
    for i in range(length):
        weight[i], mean[i], square[i] = adam(weight[i], grad[i], mean[i], square[i], constants)


def adagrad_kernel(length: int, c: Any, weight: Any, grad: Any, mean: Any, square: Any) -> None:
    constants = (c[0], c[1])
    for i in range(length):
        weight[i], _, square[i] = adagrad(weight[i], grad[i], mean[i], square[i], constants)


def soft_update_kernel(length: int, c: Any, target: Any, online: Any) -> None:
    constants = (c[0],)
    for i in range(length):
        (target[i],) = soft_update(target[i], online[i], constants)
