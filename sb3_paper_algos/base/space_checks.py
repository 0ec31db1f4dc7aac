"""Validation of an env's spaces against an algorithm or a saved model."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.errors import InputError, SpaceError


def check_action_space(algorithm: str, supported: tuple[type[spaces.Space], ...], env: Any) -> None:
    space = env.action_space
    if not isinstance(space, supported):
        type_names = " or ".join(space_type.__name__ for space_type in supported)
        alternatives = {spaces.Discrete: "DQN2015 (--algo dqn2015)", spaces.Box: "DDPG2016 (--algo ddpg2016)"}
        hint = f"; try {alternatives[type(space)]}" if type(space) in alternatives else ""
        raise SpaceError(f"{algorithm} needs {type_names} actions, but the env has {space}{hint}")
    if isinstance(space, spaces.Box) and not (np.isfinite(space.low).all() and np.isfinite(space.high).all()):
        raise SpaceError(f"{algorithm} needs bounded actions, but the env's action space {space} is unbounded")


def check_observation_space(space: spaces.Space) -> None:
    leaves = space.values() if isinstance(space, spaces.Dict) else [space]
    if not all(
        isinstance(leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) for leaf in leaves
    ):
        raise SpaceError(
            f"SB3 does not support observation_space={space}; wrap the env in gymnasium.wrappers.FlattenObservation"
        )


def check_same_spaces(env: VecEnv, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    try:
        check_for_correct_spaces(env, observation_space, action_space)
    except ValueError as error:
        raise InputError(f"the env's spaces do not match the model's: {error}") from None
