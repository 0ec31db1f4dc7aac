"""Reference layers, gradients and optimizers in float64 NumPy, independent of the package and of torch.

Layers are named after their torch counterparts. Each maps an input to its output and a backward function.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def linear(params, name):
    def layer(x):
        def backward(grad, grads):
            grads[f"{name}.weight"] = grad.T @ x
            grads[f"{name}.bias"] = grad.sum(0) if params[f"{name}.bias"].size > 1 else grad.sum().reshape(1)
            return grad @ params[f"{name}.weight"]

        return x @ params[f"{name}.weight"].T + params[f"{name}.bias"], backward

    return layer


def convolution(params, name, stride):
    def layer(x):
        weight = params[f"{name}.weight"]
        kernel_size = weight.shape[-1]
        patches = sliding_window_view(x, (kernel_size, kernel_size), (2, 3))[:, :, ::stride, ::stride]

        def backward(grad, grads):
            grads[f"{name}.weight"] = np.einsum("boyx,bcyxij->ocij", grad, patches, optimize=True)
            grads[f"{name}.bias"] = grad.sum((0, 2, 3))
            patch_grads, input_grad = np.einsum("boyx,ocij->bcyxij", grad, weight, optimize=True), np.zeros_like(x)
            for y, z in np.ndindex(*grad.shape[2:]):
                input_grad[:, :, y * stride : y * stride + kernel_size, z * stride : z * stride + kernel_size] += (
                    patch_grads[:, :, y, z]
                )
            return input_grad

        return np.einsum("bcyxij,ocij->boyx", patches, weight, optimize=True) + params[f"{name}.bias"][
            :, None, None
        ], backward

    return layer


def batch_norm(params, name, training, momentum=0.1, eps=1e-5):
    def layer(x):
        mean, variance = (
            (x.mean(0), x.var(0)) if training else (params[f"{name}.running_mean"], params[f"{name}.running_var"])
        )
        if training:
            params[f"{name}.running_mean"] = (1 - momentum) * params[f"{name}.running_mean"] + momentum * mean
            params[f"{name}.running_var"] = (1 - momentum) * params[f"{name}.running_var"] + momentum * x.var(0, ddof=1)
        normalized = (x - mean) / np.sqrt(variance + eps)

        def backward(grad, grads):
            grads[f"{name}.weight"], grads[f"{name}.bias"] = (grad * normalized).sum(0), grad.sum(0)
            grad = grad - grad.mean(0) - normalized * (grad * normalized).mean(0) if training else grad
            return grad * params[f"{name}.weight"] / np.sqrt(variance + eps)

        return normalized * params[f"{name}.weight"] + params[f"{name}.bias"], backward

    return layer


def relu(x):
    return np.maximum(x, 0), lambda grad, _: grad * (x > 0)


def tanh(x):
    return np.tanh(x), lambda grad, _: grad * (1 - np.tanh(x) ** 2)


def flatten(x):
    return x.reshape(len(x), -1), lambda grad, _: grad.reshape(x.shape)


def apply_layers(layers, x):
    backwards = []
    for layer in layers:
        x, step = layer(x)
        backwards.append(step)

    def backward(grad, grads):
        for step in reversed(backwards):
            grad = step(grad, grads)
        return grad

    return x, backward


def centered_rmsprop(params, grads, state, lr):
    for name, grad in grads.items():
        m, v = state.get(name, (0, 0))
        m, v = state[name] = 0.95 * m + 0.05 * grad, 0.95 * v + 0.05 * grad * grad
        params[name] = params[name] - lr * grad / np.sqrt(v - m * m + 0.01)


def adam(params, grads, state, lr, eps):
    for name, grad in grads.items():
        t, m, v = state.get(name, (0, 0, 0))
        t, m, v = state[name] = t + 1, 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad * grad
        params[name] = params[name] - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + eps)


def get_parameter_arrays(network):
    return {
        name: value.double().cpu().numpy().copy()
        for name, value in network.state_dict().items()
        if "batches" not in name
    }


def spy_on_batches(model):
    """Return a list that receives (step, indices) for each minibatch that the model samples."""
    batches, gather = [], model.replay_buffer.gather_transitions

    def record_batch(indices, *rest):
        batches.append((model.num_timesteps, indices.copy()))
        return gather(indices, *rest)

    model.replay_buffer.gather_transitions = record_batch
    return batches


def log_transitions(env):
    """Return a list that receives (obs, action, reward, next_obs, terminated) directly from a Gymnasium env."""
    log, reset, step, current = [], env.reset, env.step, {}

    def log_reset(**kwargs):
        current["obs"], info = reset(**kwargs)
        return current["obs"], info

    def log_step(action):
        result = step(action)
        log.append((current["obs"], action, result[1], result[0], result[2]))
        current["obs"] = result[0]
        return result

    env.reset, env.step = log_reset, log_step
    return log


def gather_logged_batch(log, indices):
    return [np.array(column, float) for column in zip(*(log[index] for index in indices), strict=True)]
