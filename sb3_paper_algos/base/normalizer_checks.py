"""Detection of normalization wrappers that update their statistics, which MFEC and multiple workers do not support."""

import gymnasium as gym
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_paper_algos.envs.vec_env import list_gym_layers, list_vec_layers
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.serialization.observation_transforms import map_gym_envs


def find_moving_normalizer(env: VecEnv | None) -> str | None:
    """Return the class name of such a wrapper in ``env``, or None."""
    if env is None:
        return None
    for layer in list_vec_layers(env):
        if isinstance(layer, VecNormalize) and layer.training and (layer.norm_obs or layer.norm_reward):
            return "VecNormalize"
    return next(filter(None, map_gym_envs(env, _find_moving_gym_normalizer)), None)


def _find_moving_gym_normalizer(env: gym.Env) -> str | None:
    layers = [layer for layer in list_gym_layers(env) if isinstance(layer, NormalizeObservation | NormalizeReward)]
    return next((type(layer).__name__ for layer in layers if layer.update_running_mean), None)


def check_worker_normalizers(env: VecEnv | None) -> None:
    """Raise ``SettingError`` if ``env`` has such a wrapper."""
    if name := find_moving_normalizer(env):
        raise SettingError(
            f"{name} is unsupported with several workers: their statistics are not synchronized and would "
            "drift apart; use n_workers=1"
        )
