"""Lookup and creation of envs by their Gymnasium id."""

from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id

from sb3_paper_algos.errors import InputError, format_unknown_name

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # set early, to suppress ALE's startup banner


def import_packages(names: Iterable[str]) -> None:
    """Import the modules that register a user's envs."""
    for name in names:
        try:
            import_module(name)
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(f"cannot import {name!r} from --gym-packages: {error}") from error


def find_env_spec(env_id: str) -> EnvSpec:
    """Return the spec of ``env_id``. An id without a version selects the latest one, as in ``gym.make``."""
    if env_id in gym.registry:
        return gym.registry[env_id]
    try:
        namespace, name, version = parse_env_id(env_id)
        return gym.registry[
            get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version)
        ]
    except gym.error.Error, KeyError:
        hint = " (a custom env needs --gym-packages, or an import)"
        raise InputError(format_unknown_name("env", env_id, gym.registry) + hint) from None


def is_atari(spec: EnvSpec) -> bool:
    """Return whether the entry point is ALE's env class or a subclass of it."""
    creator: object = spec.entry_point
    # Resolving every entry point would import MuJoCo before its rendering backend is selected.
    if isinstance(creator, str) and ("game" in spec.kwargs or "AtariEnv" in creator):
        with suppress(ImportError, AttributeError):  # `create_env` reports these errors
            creator = load_env_creator(creator)
    return isinstance(creator, type) and issubclass(creator, ale_py.AtariEnv)


def is_mujoco(spec: EnvSpec) -> bool:
    """Return whether ``spec`` is one of Gymnasium's MuJoCo tasks, which are registered by import path."""
    return isinstance(spec.entry_point, str) and spec.entry_point.startswith("gymnasium.envs.mujoco.")


def create_env(spec: EnvSpec, **env_kwargs: object) -> gym.Env:
    """Call ``gym.make``, converting missing dependencies and invalid ``env_kwargs`` to ``InputError``."""
    try:
        return gym.make(spec.id, **env_kwargs)  # type: ignore[arg-type]
    except (gym.error.Error, ImportError) as error:
        raise InputError(f"cannot make {spec.id}: {error}") from error
    except (TypeError, ValueError, AssertionError) as error:
        if not env_kwargs:
            raise
        raise InputError(f"cannot make {spec.id} with env_kwargs {env_kwargs}: {error}") from error
