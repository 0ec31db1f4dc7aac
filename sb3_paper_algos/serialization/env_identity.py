"""The part of a checkpoint's identity that comes from the envs: their id, spaces and constructor arguments."""

import functools
import inspect
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.envs.vec_env import get_env_attribute, list_gym_layers, list_vec_layers
from sb3_paper_algos.serialization.content_descriptions import (
    LOGGING_NAME,
    Contents,
    find_reassigned,
    read_parameter_attributes,
)
from sb3_paper_algos.serialization.env_layers import list_excluded_attributes, list_local_envs
from sb3_paper_algos.serialization.env_state import map_worker_envs
from sb3_paper_algos.serialization.identity import describe_value
from sb3_paper_algos.serialization.setting_values import copy_value
from sb3_paper_algos.stateful import is_plain_data

# Attributes that differ between equally configured runs: times, generated seeds and file names, the first observation.
_PROCESS_ATTRIBUTE = re.compile(
    r"t_start|.*start_time|_np_random_seed|_seeds|fullpath|_?video_(name|path)|_?metadata|buf_obs|_last_(original_)?obs"
)
_DATA_TYPES = (type(None), int, float, str, bytes, np.generic, np.ndarray, list, tuple, set, frozenset, dict, deque)

# The values, and the descriptions of those that hold config objects, which training may change in place.
Arguments = tuple[dict[str, Any], dict[str, str]]


class EnvArguments:
    """The arguments of the envs and wrappers in this process, read before training changes their attributes."""

    def __init__(self, env: VecEnv) -> None:
        self.env = env
        layers = enumerate(list_vec_layers(env)[::-1])
        self._vec_arguments = {f"VecEnv layer {depth}": _read_arguments(layer) for depth, layer in layers}
        self._env_arguments = list(map(_read_layers, list_local_envs(env)))
        self.attributes = describe_local_attributes(env)

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        env, spec = self.env, get_env_attribute(self.env, "spec")
        values: dict[str, Any] = {"env": spec and spec.id, "max_episode_steps": spec and spec.max_episode_steps}
        values |= {"n_envs": env.num_envs, "observation shape": env.observation_space.shape}
        values |= {"observation_space": env.observation_space, "action_space": env.action_space}
        identity = {name: describe_value(value) for name, value in values.items()} | _describe_layers(
            self._vec_arguments
        )
        envs = list(map(_describe_layers, self._env_arguments)) or map_worker_envs(env, describe_worker_env)
        return identity | _merge_envs(envs)


def describe_worker_env(env: gym.Env) -> dict[str, str]:
    return _describe_layers(_read_layers(env))


def _read_layers(env: gym.Env) -> dict[str, Arguments]:
    return {f"layer {depth}": _read_arguments(layer) for depth, layer in enumerate(list_gym_layers(env)[::-1])}


def _describe_layers(layers: dict[str, Arguments]) -> dict[str, str]:
    descriptions: dict[str, str] = {}
    for label, (arguments, contents) in layers.items():
        descriptions |= {f"{name} in {label}": describe_value(value) for name, value in arguments.items()}
        descriptions |= {f"{name} (by content) in {label}": text for name, text in contents.items()}
    return descriptions


def _read_arguments(layer: Any) -> Arguments:
    """Return the arguments that Gymnasium recorded, and the attributes named after the constructor's parameters."""
    recorded = vars(layer).get("_saved_kwargs") or vars(layer).get("_ezpickle_kwargs") or {}
    if (spec := vars(layer).get("spec")) is not None:  # one value, so that an added or removed keyword is a difference
        recorded = {"env_kwargs": _remove_logging_arguments(spec.kwargs)}
    cls: type = type(layer)
    skipped = recorded.keys() | find_reassigned(cls)
    attributes = {name: value for name, value in read_parameter_attributes(layer).items() if name not in skipped}
    arguments = _remove_logging_arguments(dict(recorded) | attributes)
    contents = {name: Contents(value) for name, value in arguments.items() if not is_plain_data(value)}
    return copy_value(arguments), {name: entry.text for name, entry in contents.items() if entry.has_objects}


def _remove_logging_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not LOGGING_NAME.fullmatch(name)}


def describe_attributes(attributes: dict[str, Any], location: str) -> dict[str, str]:
    """Describe the ``attributes`` that hold plain data or config objects, and the numeric globals of functions."""
    descriptions: dict[str, str] = {}
    for name, value in attributes.items():
        if _PROCESS_ATTRIBUTE.fullmatch(name) or LOGGING_NAME.fullmatch(name.lstrip("_")):
            continue
        if inspect.isfunction(value):
            variables = {key: value.__globals__.get(key) for key in value.__code__.co_names}
            numbers = {key: entry for key, entry in variables.items() if isinstance(entry, int | float)}
            descriptions |= {f"global {key} of {name} {location}": Contents(numbers[key]).text for key in numbers}
        elif (contents := Contents(value)).has_objects or isinstance(value, _DATA_TYPES):
            descriptions[f"{name} {location}"] = contents.text
    return descriptions


def describe_local_attributes(env: VecEnv) -> dict[str, str]:
    """Describe the attributes of the layers in this process."""
    descriptions = _describe_stack(list_vec_layers(env), "VecEnv layer")
    return descriptions | _merge_envs(map(_describe_env_attributes, list_local_envs(env)))


def describe_worker_attributes(env: VecEnv) -> dict[str, str]:
    return _merge_envs(map_worker_envs(env, _describe_env_attributes))


def _describe_env_attributes(env: gym.Env) -> dict[str, str]:
    return _describe_stack(list_gym_layers(env), "layer")


def _describe_stack(layers: list[Any], label: str) -> dict[str, str]:
    descriptions: dict[str, str] = {}
    for depth, layer in enumerate(layers[::-1]):
        excluded = list_excluded_attributes(layer)
        attributes = {name: value for name, value in vars(layer).items() if name not in excluded}
        descriptions |= describe_attributes(attributes, f"in {label} {depth}")
    return descriptions


def _merge_envs(envs: Iterable[dict[str, str]]) -> dict[str, str]:
    return {f"{name} of env {index}": entry[name] for index, entry in enumerate(envs) for name in entry}
