"""Descriptions of user-defined wrappers. Their behavior is unknown, so a saved file records only their names."""

import zlib
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib.common import wrappers as contrib_wrappers
from stable_baselines3.common import atari_wrappers, monitor, vec_env

from sb3_paper_algos.settings import get_package_base_class

_LIBRARY_CLASSES = {
    value
    for module in (gym, gym.wrappers, contrib_wrappers, atari_wrappers, monitor, vec_env)
    for value in vars(module).values()
    if isinstance(value, type)
}


def get_custom_name(layer: Any) -> str | None:
    """Return the class name of ``layer`` if it is a wrapper from outside Gymnasium, SB3 and this package, else None."""
    cls = type(layer)
    is_custom = issubclass(cls, gym.Wrapper | vec_env.VecEnvWrapper) and cls not in _LIBRARY_CLASSES
    return cls.__name__ if is_custom and get_package_base_class(cls) is object else None


def get_moments(wrapper: Any) -> dict[str, dict[str, np.ndarray]]:
    """Return copies of the attributes that have the interface of ``RunningMeanStd``, by attribute name."""
    fields = ("mean", "var", "count")
    return {
        name: {field: np.array(getattr(value, field)) for field in fields}
        for name, value in vars(wrapper).items()
        if hasattr(type(value), "update")
        and all(isinstance(getattr(value, "__dict__", {}).get(f), np.ndarray | np.number | float | int) for f in fields)
    }


def compute_array_checksums(wrapper: Any) -> dict[str, int]:
    """Return the CRC-32 of each floating-point array attribute, since any of them may hold running statistics."""
    arrays = {name: value for name, value in vars(wrapper).items() if isinstance(value, np.ndarray)}
    return {name: zlib.crc32(array.tobytes()) for name, array in arrays.items() if array.dtype.kind == "f"}
