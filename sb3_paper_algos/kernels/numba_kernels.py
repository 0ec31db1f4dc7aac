"""Compiled loops for operations whose cost in torch is mostly overhead. Each writes into its first arguments."""

import numba
import numpy as np
from numpy import ndarray

jit_kernel = numba.njit(cache=True, error_model="numpy", nogil=True)
ZERO = np.float32(0)


@jit_kernel
def relu(x: ndarray) -> None:
    for i in range(len(x)):
        x[i] = ZERO if x[i] < 0 else x[i]


@jit_kernel
def relu_into(out: ndarray, x: ndarray) -> None:
    for i in range(len(x)):
        out[i] = ZERO if x[i] < 0 else x[i]


@jit_kernel
def relu_backward(out: ndarray, grad: ndarray, activation: ndarray) -> None:
    for i in range(len(out)):
        value = grad[i]
        out[i] = ZERO if activation[i] <= 0 else value


@jit_kernel
def mask_nonpositive(x: ndarray, activation: ndarray) -> None:
    for i in range(len(x)):
        value = x[i]
        x[i] = ZERO if activation[i] <= 0 else value


@jit_kernel
def tanh_backward(out: ndarray, grad: ndarray, activation: ndarray) -> None:
    for i in range(len(out)):
        out[i] = grad[i] * (1 - activation[i] * activation[i])


@jit_kernel
def sum_scaled(out: ndarray, x: ndarray, scale: float) -> None:
    result = 0.0
    for value in x:
        result += value
    out[0] = scale * result


@numba.njit(cache=True, fastmath={"reassoc"})  # reassociation lets the sum be vectorized
def sum_squares(x: ndarray) -> float:
    result = 0.0
    for i in range(len(x)):
        result += x[i] * x[i]
    return result


@jit_kernel
def divide_bytes(out: ndarray, pixels: ndarray, divisor: float) -> None:
    for i in range(len(out)):
        out[i] = np.float32(pixels[i]) / np.float32(divisor)


@jit_kernel
def add_to_rows(out: ndarray, bias: ndarray) -> None:
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            out[row, column] += bias[column]


@jit_kernel
def sum_rows(out: ndarray, x: ndarray) -> None:
    for column in range(len(out)):
        out[column] = 0
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            out[column] += x[row, column]


@jit_kernel
def transpose(out: ndarray, x: ndarray) -> None:
    """(batch, rows, columns) to (batch, columns, rows)."""
    for batch_index in range(len(x)):
        source, target = x[batch_index], out[batch_index]
        blocked_rows = len(source) // 8 * 8
        for row in range(0, blocked_rows, 8):  # eight rows at once use half of each cache line that is written
            a, b, c, d = source[row], source[row + 1], source[row + 2], source[row + 3]
            e, f, g, h = source[row + 4], source[row + 5], source[row + 6], source[row + 7]
            for i in range(len(target)):
                t = target[i, row : row + 8]
                t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7] = a[i], b[i], c[i], d[i], e[i], f[i], g[i], h[i]
        for row in range(blocked_rows, len(source)):
            for i in range(len(target)):
                target[i, row] = source[row, i]


@jit_kernel
def compute_row_maxima(out: ndarray, x: ndarray) -> None:
    for row in range(len(x)):
        maximum = x[row, 0]
        for column in range(1, x.shape[1]):  # `max` would take half a second to compile
            maximum = maximum if x[row, column] <= maximum or maximum != maximum else x[row, column]  # a NaN propagates
        out[row] = maximum


@numba.njit(cache=True, boundscheck=True)
def gather_columns(out: ndarray, x: ndarray, columns: ndarray) -> None:
    for row in range(len(out)):
        out[row, 0] = x[row, columns[row, 0]]


@numba.njit(cache=True, boundscheck=True)
def scatter_add_columns(out: ndarray, x: ndarray, columns: ndarray, values: ndarray) -> None:
    for row in range(len(out)):
        for column in range(out.shape[1]):
            out[row, column] = x[row, column]
        out[row, columns[row, 0]] += values[row, 0]


@jit_kernel
def huber_sum(out: ndarray, x: ndarray, target: ndarray, threshold: float, scale: float) -> None:
    result = 0.0
    for i in range(len(x)):
        error = abs(x[i] - target[i])
        result += 0.5 * error * error if error < threshold else threshold * (error - 0.5 * threshold)
    out[0] = scale * result


@jit_kernel
def huber_sum_backward(
    out: ndarray, x: ndarray, target: ndarray, grad: ndarray, threshold: float, scale: float
) -> None:
    for i in range(len(x)):
        out[i] = scale * grad[0] * np.minimum(np.maximum(x[i] - target[i], -threshold), threshold)


@jit_kernel
def normalize_columns(
    out: ndarray, x: ndarray, weight: ndarray, bias: ndarray, mean: ndarray, inverse_std: ndarray
) -> None:
    scale = weight * inverse_std
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            out[row, column] = (x[row, column] - mean[column]) * scale[column] + bias[column]


@jit_kernel
def batch_norm_eval(
    out: ndarray, x: ndarray, weight: ndarray, bias: ndarray, mean: ndarray, variance: ndarray, eps: float
) -> None:
    normalize_columns(out, x, weight, bias, mean, np.float32(1) / np.sqrt(variance + np.float32(eps)))


@jit_kernel
def batch_norm_train(
    out: ndarray,
    mean: ndarray,
    inverse_std: ndarray,
    x: ndarray,
    weight: ndarray,
    bias: ndarray,
    running_mean: ndarray,
    running_variance: ndarray,
    momentum: float,
    eps: float,
) -> None:
    rows, columns = x.shape
    sum_rows(mean, x)
    mean /= np.float32(rows)
    squares = np.zeros(columns, np.float32)
    for row in range(rows):
        for column in range(columns):
            squares[column] += (x[row, column] - mean[column]) * (x[row, column] - mean[column])
    for column in range(columns):
        inverse_std[column] = 1 / np.sqrt(squares[column] / rows + eps)
        running_mean[column] += momentum * (mean[column] - running_mean[column])
        running_variance[column] += momentum * (squares[column] / (rows - 1) - running_variance[column])
    normalize_columns(out, x, weight, bias, mean, inverse_std)


@jit_kernel
def batch_norm_backward(
    x_grad: ndarray,
    weight_grad: ndarray,
    bias_grad: ndarray,
    grad: ndarray,
    x: ndarray,
    weight: ndarray,
    mean: ndarray,
    inverse_std: ndarray,
) -> None:
    rows, columns = x.shape
    sum_rows(bias_grad, grad)
    weight_grad[:] = 0
    for row in range(rows):
        for column in range(columns):
            weight_grad[column] += grad[row, column] * (x[row, column] - mean[column])
    weight_grad *= inverse_std
    scale, shift, slope = (
        weight * inverse_std,
        bias_grad / np.float32(rows),
        weight_grad * inverse_std / np.float32(rows),
    )
    for row in range(rows):
        for column in range(columns):
            centered = x[row, column] - mean[column]
            x_grad[row, column] = (grad[row, column] - shift[column] - centered * slope[column]) * scale[column]
