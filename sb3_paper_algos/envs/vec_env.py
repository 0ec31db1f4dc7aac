"""A ``DummyVecEnv`` that avoids deep copies, and functions that inspect the layers of any ``VecEnv``."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecFrameStack
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

_SCALAR_TYPES = frozenset({bool, int, float, str, type(None), np.float32, np.float64, np.int64, np.bool_})


class ShallowCopyVecEnv(DummyVecEnv):
    """A ``DummyVecEnv`` that uses a shallow copy wherever it is equivalent to ``deepcopy``."""

    def step_wait(self) -> VecEnvStepReturn:
        for index, env in enumerate(self.envs):
            obs, self.buf_rews[index], terminated, truncated, info = env.step(self.actions[index])
            info = dict(info) if _SCALAR_TYPES.issuperset(map(type, info.values())) else deepcopy(info)
            info["TimeLimit.truncated"] = truncated and not terminated
            self.buf_dones[index] = terminated or truncated
            if terminated or truncated:
                info["terminal_observation"] = deepcopy(obs)
                obs, self.reset_infos[index] = env.reset()
            self.buf_infos[index] = info
            self._save_obs(index, obs)
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), self.buf_infos.copy()

    def _obs_from_buf(self) -> VecEnvObs:
        buffers: dict[Any, np.ndarray] = self.buf_obs  # a non-composite space has the key None
        return buffers[None].copy() if None in buffers else super()._obs_from_buf()


def list_vec_layers(env: VecEnv) -> list[VecEnv]:
    """Return ``env`` and every ``VecEnv`` that it wraps, outermost first."""
    return [env, *list_vec_layers(env.venv)] if isinstance(env, VecEnvWrapper) else [env]


def get_env_attribute(env: VecEnv, name: str, default: Any = None) -> Any:
    """Return the attribute ``name`` of the first env or of one of its wrappers, or ``default``."""
    return env.get_attr(name, 0)[0] if env.has_attr(name) else default


def get_stack_size(env: VecEnv) -> int:
    """Return the number of steps stacked in an observation, inferred from the wrappers or else from its shape."""
    for layer in list_vec_layers(env):
        if isinstance(layer, VecFrameStack):
            return layer.stacked_obs.n_stack
    has_four_channels = (env.observation_space.shape or (0,))[0] == 4
    return get_env_attribute(env, "stack_size", 4 if has_four_channels else 1)


def list_gym_layers(env: gym.Env) -> list[gym.Env]:
    """Return ``env`` and every wrapper and env that it wraps, outermost first."""
    return [env, *list_gym_layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def list_monitors(env: VecEnv) -> list[Monitor]:
    """Return the ``Monitor`` wrappers of the envs that run in this process."""
    gym_envs = getattr(env.unwrapped, "envs", [])
    return [layer for gym_env in gym_envs for layer in list_gym_layers(gym_env) if isinstance(layer, Monitor)]
