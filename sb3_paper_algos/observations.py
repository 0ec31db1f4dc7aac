"""Batches of observations, which are arrays or, for a Dict space, mappings of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

Obs = Any  # the first axis is the env index or the batch index


def map_obs(obs: Obs, function: Callable[[Any], Any]) -> Obs:
    """Apply ``function`` to an array observation, or to each value of a Dict observation."""
    return {key: function(leaf) for key, leaf in obs.items()} if isinstance(obs, dict) else function(obs)


def get_obs_leaves(obs: Obs) -> list[Any]:
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def get_batch_size(obs: Obs) -> int:
    return len(get_obs_leaves(obs)[0])


def allocate_like(obs: Obs) -> Obs:
    """Allocate uninitialized arrays shaped like ``obs``. Images get a channels-last memory layout."""

    def allocate_leaf(leaf: np.ndarray) -> np.ndarray:
        if leaf.ndim == 4:
            return np.empty(leaf.transpose(0, 2, 3, 1).shape, leaf.dtype).transpose(0, 3, 1, 2)
        return np.empty(leaf.shape, leaf.dtype)

    return map_obs(obs, allocate_leaf)


def copy_obs(destination: Obs, obs: Obs, rows: Any = ...) -> None:
    if isinstance(destination, dict):
        for key, leaf in destination.items():
            leaf[rows] = obs[key]
    else:
        destination[rows] = obs
