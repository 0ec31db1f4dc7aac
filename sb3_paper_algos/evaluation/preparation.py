"""Temporary reconfiguration of an env for evaluation."""

import copy
import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor
from stable_baselines3.common.vec_env.util import obs_space_info

from sb3_paper_algos.base.run_metadata import get_run_metadata
from sb3_paper_algos.capabilities import restart_episodes
from sb3_paper_algos.envs.vec_env import list_gym_layers, list_vec_layers
from sb3_paper_algos.evaluation.episodes import count_base_layers, report_raw_episodes
from sb3_paper_algos.evaluation.wrapper_chain import WrapperChain, WrapperFactory, patch_attributes
from sb3_paper_algos.presets.kwargs_resolution import resolve_class_entries, validate_kwargs
from sb3_paper_algos.presets.run_config import RunConfig
from sb3_paper_algos.serialization.env_state import capture_env, restore_env
from sb3_paper_algos.serialization.observation_transforms import (
    OBSERVATION_WRAPPERS,
    Layer,
    get_observation_transforms,
    map_gym_envs,
)

_SCOPE_ATTRIBUTE = "_evaluation_scope"


@dataclasses.dataclass(frozen=True)
class _EnvEdits:
    """The changes to each Gymnasium env, which are applied in the process that owns the env."""

    layers: list[Layer]
    is_complete: bool
    factories: list[WrapperFactory]
    is_training_env: bool
    max_steps: int
    custom_wrappers: list[dict[str, Any]]
    training_layers: list[gym.Env]

    def apply_edits(self, env: gym.Env) -> tuple[gym.Space, list[str]]:
        """Return the new observation space, and the remaining differences from the training env."""
        scope = vars(env)[_SCOPE_ATTRIBUTE] = ExitStack()
        chain = WrapperChain(list_gym_layers(env)[::-1], scope, self.training_layers)
        chain.add_missing_wrappers(self.factories, count_base_layers(chain.layers))
        chain.align_transforms(self.layers, self.is_complete)
        differences = chain.align_custom_wrappers(self.custom_wrappers)
        observation_space = chain.link_layers().observation_space
        report_raw_episodes(chain, self.max_steps)
        if self.is_training_env:
            chain.remove_layers(Monitor)
        # The VecEnv still calls `env`, so its methods are redirected to the chain. A proxy retains the originals.
        if env in chain.layers:
            proxy = gym.Wrapper(env)
            vars(proxy).update(step=env.step, reset=env.reset)
            chain.layers.insert(chain.layers.index(env) + 1, proxy)
        outermost = chain.link_layers()
        patch_attributes(scope, env, step=outermost.step, reset=outermost.reset)
        return observation_space, differences


def _undo_edits(env: gym.Env) -> None:
    vars(env).pop(_SCOPE_ATTRIBUTE, ExitStack()).close()


def _is_stateless_transform(cls: Any) -> bool:
    transforms = (*OBSERVATION_WRAPPERS, TimeFeatureWrapper)
    return isinstance(cls, type) and issubclass(cls, transforms) and not issubclass(cls, NormalizeObservation)


def _copy_wrapper(wrapper: gym.Wrapper, env: gym.Env) -> gym.Env:
    duplicate = copy.deepcopy(wrapper, {id(wrapper.env): env})
    duplicate.observation_space = wrapper.observation_space
    return duplicate


def _get_training_layers(model: Any, env: VecEnv) -> list[Any]:
    """Return the layers of the first training env, innermost first, if it and ``env`` are in this process."""
    if model.env is None or not all(isinstance(vec_env.unwrapped, DummyVecEnv) for vec_env in (model.env, env)):
        return []
    return list_gym_layers(model.env.unwrapped.envs[0])[::-1]


def _list_wrapper_factories(model: Any, run_config: RunConfig | None, env: VecEnv) -> list[WrapperFactory]:
    """Return factories for the training observation wrappers that cannot be rebuilt from a layer description."""
    if run_config is not None and get_run_metadata(model) is not None:
        wrappers = resolve_class_entries(run_config.config.get("env_wrapper"), run_config.trust)
        return [
            (cls, partial(cls, **validate_kwargs(cls, kwargs)))
            for cls, kwargs in wrappers
            if _is_stateless_transform(cls)
        ]
    layers = _get_training_layers(model, env)
    added = layers[count_base_layers(layers) :] if layers else []
    return [(type(layer), partial(_copy_wrapper, layer)) for layer in added if _is_stateless_transform(type(layer))]


def _get_unwrapped_ids(env: VecEnv) -> set[int]:
    return {id(env.unwrapped), *(id(gym_env.unwrapped) for gym_env in getattr(env.unwrapped, "envs", []))}


def _preserve_training_episode(model: Any, scope: ExitStack) -> None:
    """When ``scope`` closes, the training episode continues if the env can be restored, and restarts otherwise."""
    if model._last_obs is None:
        return
    if not (state := capture_env(model.env))["missed"]:
        scope.callback(restore_env, model.env, state, trust=True)
    else:
        scope.callback(restart_episodes, model)


@contextmanager
def prepare_evaluation_env(model: Any, env: VecEnv, run_config: RunConfig | None, max_steps: int) -> Iterator[VecEnv]:
    """Yield ``env`` with the model's frozen observation transforms. It reports episodes under ``RAW_EPISODE``."""
    transforms, base = get_observation_transforms(model), env.unwrapped
    vec_layers = [layer for layer in transforms["layers"] if layer["kind"].startswith("vec_")]
    gym_layers = [layer for layer in transforms["layers"] if not layer["kind"].startswith("vec_")]
    is_training_env = model.env is not None and bool(_get_unwrapped_ids(env) & _get_unwrapped_ids(model.env))
    custom_wrappers = transforms.get("custom_wrappers", [])
    edits = _EnvEdits(
        gym_layers,
        transforms["is_complete"],
        _list_wrapper_factories(model, run_config, env),
        is_training_env,
        max_steps,
        [wrapper for wrapper in custom_wrappers if not wrapper["is_vec"]],
        _get_training_layers(model, env),
    )
    with ExitStack() as scope:
        if is_training_env:
            _preserve_training_episode(model, scope)
        scope.callback(map_gym_envs, env, _undo_edits)
        results = map_gym_envs(env, edits.apply_edits)
        spaces, differences = [space for space, _ in results], results[0][1] if results else []
        chain = WrapperChain(list_vec_layers(env)[::-1], scope, [] if model.env is None else list_vec_layers(model.env))
        if spaces and spaces[0] != (previous := base.observation_space):
            for layer in chain.layers:
                if layer.observation_space == previous:
                    patch_attributes(scope, layer, observation_space=spaces[0])
            keys, shapes, dtypes = obs_space_info(spaces[0])
            buffers = {key: np.zeros((env.num_envs, *shapes[key]), dtypes[key]) for key in keys}
            patch_attributes(scope, base, keys=keys, buf_obs=buffers)
        chain.align_transforms(vec_layers, transforms["is_complete"])
        differences += chain.align_custom_wrappers([wrapper for wrapper in custom_wrappers if wrapper["is_vec"]])
        if differences:
            warnings.warn(
                f"The evaluation env differs from the training env: {'; '.join(differences)}. If that affects "
                "observations or actions, the score is wrong; pass an env with the training wrappers and their state.",
                stacklevel=5,
            )
        if is_training_env:
            chain.remove_layers(VecMonitor)
        prepared = BaseAlgorithm._wrap_env(chain.link_layers())  # transposes images to channels-first
        actual, expected = prepared.observation_space, model.observation_space
        is_renormalized = any(layer["statistics"] for layer in gym_layers) or (spaces and spaces[0] != previous)
        if is_renormalized and expected.shape and (actual.shape, actual.dtype) == (expected.shape, expected.dtype):
            # A wrapper above an inserted or removed NormalizeObservation still declares its former bounds.
            patch_attributes(scope, prepared, observation_space=expected)
        yield prepared
