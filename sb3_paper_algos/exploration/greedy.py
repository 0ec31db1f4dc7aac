"""Epsilon-greedy action selection with random tie-breaking."""

from collections.abc import Callable, Sequence

import numpy as np


def select_epsilon_greedy(
    action_values: Callable[[], Sequence[Sequence[float]]],
    n_envs: int,
    n_actions: int,
    epsilon: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return action indices with shape (n_envs,). Exploration is sampled independently for each env.

    :param action_values: Returns Q with shape (n_envs, n_actions). It is not called if every action is random.
    """
    values = None
    actions = np.empty(n_envs, np.int64)
    for env_index in range(n_envs):
        if epsilon and rng.random() < epsilon:
            actions[env_index] = int(rng.random() * n_actions)
        else:
            values = values or action_values()
            actions[env_index] = sample_argmax(values[env_index], rng)
    return actions


def sample_argmax(values: Sequence[float], rng: np.random.Generator) -> int:
    """Return the index of the largest value, sampled uniformly among ties."""
    max_value = max(values)
    if values.count(max_value) == 1:
        return values.index(max_value)
    # The identity test matches NaN.
    ties = [index for index, value in enumerate(values) if value == max_value or value is max_value]
    return ties[int(rng.random() * len(ties))]
