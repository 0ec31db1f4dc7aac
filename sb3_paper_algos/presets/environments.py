"""Construction of a config's envs, with the wrappers in RL Zoo's order."""

from functools import partial
from typing import Any

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from sb3_paper_algos.envs import registration
from sb3_paper_algos.envs.atari import EVALUATION_FRAMES, NatureAtari
from sb3_paper_algos.envs.env_pickling import create_rebuildable_env
from sb3_paper_algos.envs.vec_env import ShallowCopyVecEnv
from sb3_paper_algos.errors import SettingError, prefix_errors
from sb3_paper_algos.presets.kwargs_resolution import resolve_class_entries, validate_kwargs
from sb3_paper_algos.presets.run_config import RunConfig

# ALE keyword -> the equivalent keyword of this package's Atari wrappers.
_WRAPPER_KEYWORD_BY_ALE_KEYWORD = {
    "frameskip": "frame_skip",
    "repeat_action_probability": "sticky_actions",
    "max_num_frames_per_episode": "max_frames",
}


def _is_wrapper_subclass(wrapper: Any, base: type) -> bool:
    return isinstance(wrapper, type) and issubclass(wrapper, base)


def _check_atari_keywords(
    run_config: RunConfig, wrapper: type, kwargs: dict[str, Any], env_kwargs: dict[str, Any]
) -> None:
    """Reject the ALE keywords that the wrapper would override, or that would override the wrapper's own."""
    if env_kwargs.get("obs_type", "grayscale") != "grayscale":
        raise SettingError(
            f"env_kwargs obs_type={env_kwargs['obs_type']!r} has no effect under {wrapper.__name__}, which returns "
            "grayscale frames; remove it, or set env_wrapper to None"
        )
    for ale_name, name in _WRAPPER_KEYWORD_BY_ALE_KEYWORD.items():
        # env_kwargs takes precedence over a shipped preset's value.
        is_given = not run_config.is_shipped or run_config.overridden & {name, "env_wrapper"}
        if is_given and ale_name in env_kwargs and kwargs.get(name, env_kwargs[ale_name]) != env_kwargs[ale_name]:
            raise SettingError(
                f"{wrapper.__name__}'s {name}={kwargs[name]!r} conflicts with env_kwargs "
                f"{ale_name}={env_kwargs[ale_name]!r}; give only {name}"
            )


def resolve_wrappers_and_kwargs(
    run_config: RunConfig, training: bool
) -> tuple[list[tuple[Any, dict[str, Any]]], dict[str, Any]]:
    """Return the wrapper classes of one env with their keyword arguments, and the env's keyword arguments."""
    wrappers = resolve_class_entries(run_config.config.get("env_wrapper"), run_config.trust)
    env_kwargs = dict(run_config.config.get("env_kwargs") or {})
    for wrapper, kwargs in wrappers:
        if _is_wrapper_subclass(wrapper, NatureAtari):
            if not run_config.is_stored:  # a stored run keeps the precedence that it was trained with
                _check_atari_keywords(run_config, wrapper, kwargs, env_kwargs)
            kwargs |= {
                name: env_kwargs.pop(ale_name)
                for ale_name, name in _WRAPPER_KEYWORD_BY_ALE_KEYWORD.items()
                if ale_name in env_kwargs
            }
            kwargs |= {} if training else {"training": False}
        elif _is_wrapper_subclass(wrapper, AtariWrapper) and registration.is_atari(
            registration.find_env_spec(run_config.env_id)
        ):
            env_kwargs = {"frameskip": 1, "repeat_action_probability": 0.0} | env_kwargs
            if not training:
                env_kwargs = {"max_num_frames_per_episode": EVALUATION_FRAMES} | env_kwargs
                kwargs |= {"terminal_on_life_loss": False, "clip_reward": False}
    return wrappers, env_kwargs


def get_atari_note(run_config: RunConfig) -> str | None:
    """Return a note if the wrapper overrides the frame skip or the sticky actions that the env id specifies."""
    spec = registration.find_env_spec(run_config.env_id)
    wrappers, env_kwargs = resolve_wrappers_and_kwargs(run_config, training=True)
    atari_kwargs = [
        kwargs
        for wrapper, kwargs in wrappers
        if _is_wrapper_subclass(wrapper, NatureAtari) or _is_wrapper_subclass(wrapper, AtariWrapper)
    ]
    if not atari_kwargs or (spec.kwargs.get("frameskip") == 1 and not spec.kwargs.get("repeat_action_probability")):
        return None
    sticky_probability = atari_kwargs[0].get("sticky_actions") or env_kwargs.get("repeat_action_probability")
    equivalence = (
        ""
        if sticky_probability
        else f": the same game as {str(spec.kwargs.get('game')).title().replace('_', '')}NoFrameskip-v4"
    )
    stickiness = f"sticky actions at {sticky_probability}" if sticky_probability else "no sticky actions"
    return f"{spec.id} runs without its own frame skip and with {stickiness}{equivalence}."


def build_env(
    run_config: RunConfig, training: bool, n_envs: int, seed: int | None, render_mode: str | None = None
) -> VecEnv:
    config, spec = run_config.config, registration.find_env_spec(run_config.env_id)
    wrappers, env_kwargs = resolve_wrappers_and_kwargs(run_config, training)
    if render_mode and env_kwargs.get("render_mode") not in (None, render_mode) and not run_config.is_stored:
        raise SettingError(f"render_mode={render_mode!r} conflicts with env_kwargs {env_kwargs['render_mode']!r}")
    env_kwargs |= {"render_mode": render_mode} if render_mode else {}
    monitor_kwargs = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in (config.get("monitor_kwargs") or {}).items()
    }

    def create_wrapped_env() -> gym.Env:
        env: gym.Env = Monitor(registration.create_env(spec, **env_kwargs), **monitor_kwargs)  # type: ignore[arg-type]
        for wrapper, kwargs in wrappers:
            env = wrapper(env, **validate_kwargs(wrapper, kwargs))
        return env

    env: VecEnv = ShallowCopyVecEnv([partial(create_rebuildable_env, create_wrapped_env, spec)] * n_envs)
    env.seed(seed)
    for wrapper, kwargs in resolve_class_entries(config.get("vec_env_wrapper"), run_config.trust):
        env = wrapper(env, **validate_kwargs(wrapper, kwargs))
    if normalize := config.get("normalize"):
        kwargs = ({"gamma": config["gamma"]} if "gamma" in config else {}) | ({} if normalize is True else normalize)
        with prefix_errors("normalize"):
            kwargs = validate_kwargs(
                VecNormalize, kwargs if training else kwargs | {"training": False, "norm_reward": False}
            )
        env = VecNormalize(env, **kwargs)
    if config.get("frame_stack"):
        env = VecFrameStack(env, config["frame_stack"])
    return BaseAlgorithm._wrap_env(env)  # transposes images to channels-first
