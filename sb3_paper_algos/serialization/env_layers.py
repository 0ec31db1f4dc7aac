"""The layers of an env in a checkpoint: their stored names and their excluded attributes."""

import random
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.utils import EzPickle, RecordConstructorArgs
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
)

from sb3_paper_algos.envs.atari import Atari2013, EpisodicControlAtari, NatureAtari
from sb3_paper_algos.envs.env_pickling import SOURCE_ATTRIBUTE
from sb3_paper_algos.envs.maze import Maze
from sb3_paper_algos.envs.pixels import RenderedPixels
from sb3_paper_algos.envs.vec_env import ShallowCopyVecEnv, list_gym_layers, list_vec_layers
from sb3_paper_algos.serialization.object_graph import Root
from sb3_paper_algos.serialization.object_graph.user_code import UserCode
from sb3_paper_algos.stateful import is_plain_data

TRACKER_ATTRIBUTE = "_checkpoint_tracker"
_DECLARATIONS = (".metadata", ".saved_fields", ".transient_attributes")
_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, th.Generator, gym.Space)
# Part of the file format. Any other class is stored under its own name.
_STORED_NAMES: dict[type, str] = {
    ShallowCopyVecEnv: "sequential_vec_env",
    NatureAtari: "atari_2015",
    Atari2013: "atari_2013",
    EpisodicControlAtari: "episodic_control_atari",
    RenderedPixels: "rendered_pixels",
    Maze: "maze",
}
# References between layers, and attributes for construction, rendering and logging. Each applies only to its class.
_EXCLUDED_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    object: (TRACKER_ATTRIBUTE, "render_mode"),
    gym.Env: ("spec", SOURCE_ATTRIBUTE),
    gym.Wrapper: ("env", "_cached_spec"),
    EzPickle: ("_ezpickle_args", "_ezpickle_kwargs"),
    RecordConstructorArgs: ("_saved_kwargs",),
    Monitor: ("results_writer",),
    VecMonitor: ("results_writer",),
    VecEnvWrapper: ("venv", "class_attributes"),
    DummyVecEnv: ("envs", "buf_infos"),
    SubprocVecEnv: ("remotes", "work_remotes", "processes", "waiting", "closed"),
}


def list_layers(env: VecEnv | gym.Env) -> list[Any]:
    """Return the wrappers and envs in this process, outermost first."""
    if isinstance(env, gym.Env):
        return list_gym_layers(env)
    return [*list_vec_layers(env), *(layer for sub_env in list_local_envs(env) for layer in list_gym_layers(sub_env))]


def list_local_envs(env: VecEnv) -> list[gym.Env]:
    """Return the Gymnasium envs that ``env`` runs in this process."""
    return [sub_env for sub_env in getattr(env.unwrapped, "envs", []) if isinstance(sub_env, gym.Env)]


def list_layer_names(env: VecEnv | gym.Env) -> list[str]:
    """Return the stored names of the layers that ``list_layers`` returns."""
    return [_STORED_NAMES.get(type(layer), type(layer).__name__) for layer in list_layers(env)]


def collect_shared_state(layers: list[Any]) -> SimpleNamespace:
    """Return the state that the user's layers keep in class attributes and in module-level generators."""
    shared = {}
    for owner, name, value in UserCode(layers).iterate_variables(layers):
        is_data = isinstance(owner, type) and not name.endswith(_DECLARATIONS) and is_plain_data(value)
        if is_data or isinstance(value, _GENERATOR_TYPES):
            shared[name] = value
    return SimpleNamespace(**shared)


def list_excluded_attributes(layer: Any) -> set[str]:
    return {name for cls, names in _EXCLUDED_ATTRIBUTES.items() if isinstance(layer, cls) for name in names}


def make_root(layer: Any, use_state_methods: bool) -> Root:
    return Root(layer, list_excluded_attributes(layer), use_state_methods)
