"""``make`` and ``make_env``, which build a model or its envs from a preset."""

import logging
import os
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.base.run_metadata import RunMetadata, set_run_metadata
from sb3_paper_algos.errors import SettingError, SpaceError, prefix_errors
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.environments import build_env, get_atari_note
from sb3_paper_algos.presets.kwargs_resolution import resolve_algorithm_kwargs, validate_kwargs
from sb3_paper_algos.presets.run_config import ENV_KEYS, RUNNER_KEYS, RunConfig, load_run_config
from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.setting_conflicts import allow_unused_settings
from sb3_paper_algos.settings import PositiveInt, Seed, get_init_parameters, get_package_base_class, validate_value

logger = logging.getLogger("sb3_paper_algos")


def make(
    algo: str,
    env_id: str,
    preset: str | None = None,
    seed: int | None = None,
    *,
    conf: str | os.PathLike | None = None,
    trust: bool = False,
    **overrides: Any,
) -> Any:
    """Build a model and its training envs from a preset.

    :param algo: The algorithm's name, such as ``"dqn2015"``. ``sb3-paper presets`` lists the names.
    :param env_id: A Gymnasium env id. It selects the config block: the env's own, else ``atari`` for an ALE game,
        else ``default``.
    :param preset: The name of a shipped or registered preset. None selects the algorithm's default preset.
    :param seed: The seed of the model and the envs, from 0 to 2**32 - 1. None uses the config's seed, if it has one.
    :param conf: The path of an RL Zoo YAML config to use instead of a preset.
    :param trust: Allow the config to name classes outside the allow-list, whose modules are then imported.
    :param overrides: Settings of the algorithm or of this package's env wrapper, or RL Zoo keys such as ``n_envs``
        and ``env_kwargs``. Mappings are merged into the preset's, and a dotted key such as
        ``"policy_kwargs.net_arch"`` sets one nested value.
    :return: An untrained SB3 model. Its ``n_timesteps`` attribute is the config's run length in env steps.
    :raises InputError: If a name is unknown, a setting is invalid or has no effect, both ``preset`` and ``conf`` are
        given, or the algorithm does not support the env's spaces.
    """
    ray_kwargs = {"ray_address": overrides.pop("ray_address")} if "ray_address" in overrides else {}
    run_config = load_run_config(algo, env_id, preset, conf, trust).apply_overrides(overrides)
    if run_config.config.get("callback"):
        raise SettingError(
            "`make` does not train, so callback has no effect; pass it to `learn`, and for a config that has one, "
            "pass callback=None to `make`"
        )
    model = build_model(run_config, seed, **ray_kwargs)
    log_config_notes(run_config)
    return model


def make_env(
    algo: str,
    env_id: str,
    preset: str | None = None,
    training: bool = False,
    n_envs: int | None = None,
    seed: int | None = None,
    *,
    conf: str | os.PathLike | None = None,
    trust: bool = False,
    render_mode: str | None = None,
    **overrides: Any,
) -> VecEnv:
    """Build the vectorized envs of a preset, with all of its wrappers.

    :param algo: The algorithm's name, such as ``"dqn2015"``.
    :param env_id: A Gymnasium env id. It selects the config block, as in :func:`make`.
    :param preset: The name of a shipped or registered preset. None selects the algorithm's default preset.
    :param training: True builds the training envs. False builds the evaluation envs, in which an Atari episode is a
        full game with unclipped rewards, and ``normalize`` neither updates its statistics nor scales rewards.
    :param n_envs: The number of envs. None means 1, or the ``n_envs`` of a user's config if ``training`` is True.
    :param seed: The seed of the first env; env ``i`` gets ``seed + i``. None uses the config's seed, if it has one.
    :param conf: The path of an RL Zoo YAML config to use instead of a preset.
    :param trust: Allow the config to name classes outside the allow-list, whose modules are then imported.
    :param render_mode: Gymnasium's render mode, such as ``"rgb_array"``.
    :param overrides: Settings of this package's env wrapper, or RL Zoo's env keys such as ``env_kwargs``.
    :return: A ``VecEnv``. Image observations have the shape (n_envs, channels, height, width).
    :raises InputError: If a name is unknown, or an override is invalid or has no effect on the envs.
    """
    run_config = load_run_config(algo, env_id, preset, conf, trust).apply_overrides(overrides)
    env_keys = [*ENV_KEYS, *["gamma"] * bool(run_config.config.get("normalize"))]
    model_keys = {*RUNNER_KEYS, *get_init_parameters(registry.get_algorithm_class(algo))}.difference(env_keys)
    if unused := sorted(run_config.overridden & model_keys):
        raise SettingError(f"{unused[0]} has no effect on an env; pass it to `make` or to the algorithm")
    if not training and (unused := [key for key in ("clip_reward", "terminal_on_life_loss") if overrides.get(key)]):
        raise SettingError(f"{unused[0]} has no effect with training=False; pass training=True")
    if n_envs is None:
        n_envs = run_config.config.get("n_envs", 1) if training and not run_config.is_shipped else 1
    env = build_env(
        run_config, training, validate_value("n_envs", n_envs, PositiveInt), _select_seed(run_config, seed), render_mode
    )
    log_config_notes(run_config)
    return env


def log_config_notes(run_config: RunConfig) -> None:
    """Log the defaults that were selected implicitly. Without a logging configuration, they go to stderr."""
    for note in list_config_notes(run_config):
        logger.warning(note)


def list_config_notes(run_config: RunConfig) -> list[str]:
    return [*run_config.notes, *filter(None, [get_atari_note(run_config)])]


def _select_seed(run_config: RunConfig, seed: int | None) -> int | None:
    """Return ``seed``, or the config's seed if ``seed`` is None."""
    config_seed = run_config.config.get("seed")
    if "seed" in run_config.overridden and seed not in (None, config_seed):
        raise SettingError(f"seed is given twice, as {seed} and among the overrides as {config_seed}")
    return validate_value("seed", config_seed if seed is None else seed, Seed | None)


def _check_baseline_n_steps(kwargs: dict[str, Any]) -> None:
    """SB3 passes ``n_steps`` only to a replay buffer that it selects itself."""
    n_steps, buffer_kwargs = kwargs.get("n_steps", 1), kwargs.get("replay_buffer_kwargs") or {}
    if kwargs.get("replay_buffer_class") and n_steps not in (1, buffer_kwargs.get("n_steps")):
        raise SettingError(f"n_steps={n_steps} has no effect in SB3 with a replay_buffer_class; remove one of them")


def build_model(run_config: RunConfig, seed: int | None, **extra_kwargs: Any) -> Any:
    """Build the model and the training envs of ``run_config``. ``extra_kwargs`` go to the model's constructor."""
    cls = registry.get_algorithm_class(run_config.algo)
    kwargs = validate_kwargs(cls, resolve_algorithm_kwargs(run_config.settings, run_config.trust) | extra_kwargs)
    if get_package_base_class(cls) is object and not run_config.is_stored:
        _check_baseline_n_steps(kwargs)
    kwargs["seed"] = _select_seed(run_config, seed)
    env = build_env(run_config, training=True, n_envs=run_config.config.get("n_envs", 1), seed=kwargs["seed"])
    if run_config.config.get("noise_type"):
        if "action_noise" not in get_init_parameters(cls) or not isinstance(env.action_space, spaces.Box):
            raise SettingError(
                f"{run_config.location}: noise_type needs an algorithm that adds noise to continuous actions"
            )
        noise_class: Any = (
            NormalActionNoise if run_config.config["noise_type"] == "normal" else OrnsteinUhlenbeckActionNoise
        )
        shape = env.action_space.shape
        kwargs["action_noise"] = noise_class(np.zeros(shape), np.full(shape, run_config.config["noise_std"]))
    try:
        policy = _select_policy(run_config, env.observation_space)
        with allow_unused_settings():  # `run_config` has already checked the settings that the user gave
            model = cls(policy, env, **kwargs)
    except MemoryError as error:
        raise SettingError(
            f"{run_config.location}: the model does not fit in memory ({error}); lower buffer_size"
        ) from None
    except SettingError as error:
        raise SettingError(f"{run_config.location}: {error}") from None
    except (AssertionError, ValueError) as error:  # SB3 raises these for an invalid space or setting
        raise SpaceError(f"{run_config.env_id}: {' '.join(str(error).split())}") from None
    attach_run_metadata(model, run_config)
    return model


def attach_run_metadata(model: Any, run_config: RunConfig) -> None:
    """Store in ``model``, and thus in its saved file, the values from which ``evaluate`` rebuilds its envs."""
    env_block = {key: value for key, value in run_config.config.items() if key in ENV_KEYS}
    metadata = RunMetadata(
        run_config.algo, run_config.env_id, run_config.protocol, run_config.preset, env_block, run_config.trust
    )
    set_run_metadata(model, metadata, run_config.config.get("n_timesteps"))


def infer_policy(space: spaces.Space) -> str:
    """Return the policy alias for an observation space."""
    return (
        "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if is_image_space(space) else "MlpPolicy"
    )


def pin_policy(run_config: RunConfig, space: spaces.Space) -> RunConfig:
    """Return ``run_config`` with the policy that ``build_model`` infers for ``space`` set explicitly."""
    return run_config.with_overrides({"policy": infer_policy(space)}) if run_config.infers_policy else run_config


def _select_policy(run_config: RunConfig, space: spaces.Space) -> Any:
    policy = infer_policy(space) if run_config.infers_policy else run_config.config["policy"]
    if policy != run_config.config.get("policy", policy):
        run_config.notes.append(f"The policy is {policy}, inferred from the observation space.")
    if run_config.infers_policy and policy != "MlpPolicy" and not run_config.is_stored:
        pinned = pin_policy(run_config, space)
        pinned.check_settings_used(pinned.config)  # a setting's effect can depend on the policy
    if isinstance(policy, str) and "." in policy:
        with prefix_errors("policy"):
            return allow_list.resolve_name(policy, run_config.trust)
    return policy
