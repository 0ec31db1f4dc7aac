"""Pickling of envs for worker processes. A worker rebuilds the env from its factory if possible, or gets a copy."""

import dataclasses
import inspect
import io
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper

from sb3_paper_algos.envs.vec_env import list_gym_layers
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.stateful import is_plain_data

SOURCE_ATTRIBUTE = "_env_source"


class _EnvSource:
    """The factory and spec of an env, and the settings of its layers at construction."""

    def __init__(self, env: gym.Env, factory: Callable[[], gym.Env], spec: EnvSpec) -> None:
        self._factory, self._spec = factory, spec
        self._settings = {id(layer): _read_settings(layer) for layer in list_gym_layers(env)}

    def __reduce__(self) -> tuple:
        return type(None), ()  # the layer ids are invalid in a copy

    def reduce_env(self, env: gym.Env) -> tuple | None:
        """Return a ``__reduce__`` value that rebuilds ``env``, or None if its layers have been replaced."""
        layers = list_gym_layers(env)
        if list(map(id, layers)) != list(self._settings):
            return None
        changes = [
            {name: value for name, value in _read_settings(layer).items() if initial.get(name, self) is not value}
            for layer, initial in zip(layers, self._settings.values(), strict=True)
        ]
        # The worker may not have registered the id, and cannot import a class from this process's `__main__`.
        entry_point = self._spec.entry_point
        creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        return _rebuild_env, (self._factory, dataclasses.replace(self._spec, entry_point=creator), changes)


def _read_settings(layer: gym.Env) -> dict[str, Any]:
    """Return the attributes that a script may assign, as with ``set_attr``, and that hold no random generator."""
    return {
        name: value for name, value in vars(layer).items() if is_plain_data(value) or type(value) is types.FunctionType
    }


def _rebuild_env(factory: Callable[[], gym.Env], spec: EnvSpec, changes: list[dict[str, Any]]) -> gym.Env:
    gym.registry.setdefault(spec.id, spec)
    env = factory()
    for layer, attributes in zip(list_gym_layers(env), changes, strict=True):
        vars(layer).update(attributes)
    return env


def create_rebuildable_env(factory: Callable[[], gym.Env], spec: EnvSpec) -> gym.Env:
    """Call ``factory`` and mark the env so that workers call it too. A copy would duplicate the env's RNG state."""
    env = factory()
    vars(env)[SOURCE_ATTRIBUTE] = _EnvSource(env, factory, spec)
    return env


def _rebuild_vec_wrapper(cls: type[VecEnvWrapper], attributes: dict[str, Any]) -> VecEnvWrapper:
    wrapper = object.__new__(cls)
    vars(wrapper).update(attributes, class_attributes=dict(inspect.getmembers(cls)))
    return wrapper


class _EnvPickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._sources: dict[int, _EnvSource | None] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, DummyVecEnv):  # outermost layers only: a wrapper may reference any layer below it
            self._sources |= {id(env): vars(env).get(SOURCE_ATTRIBUTE) for env in obj.envs}
        if (source := self._sources.get(id(obj))) and (reduce_value := source.reduce_env(obj)):
            return reduce_value
        if isinstance(obj, ResultsWriter):  # only the parent process writes the log
            return type(None), ()
        if isinstance(obj, VecEnvWrapper):  # its `__getattr__` recurses infinitely under default unpickling
            return _rebuild_vec_wrapper, (
                type(obj),
                {key: item for key, item in vars(obj).items() if key != "class_attributes"},
            )
        return super().reducer_override(obj)


def pickle_env(env_or_factory: Any) -> bytes:
    """Serialize an env, a ``VecEnv`` or a factory for a worker process.

    :raises InputError: If it cannot be pickled.
    """
    stream = io.BytesIO()
    try:
        _EnvPickler(stream).dump(env_or_factory)
    except Exception as error:  # a custom `__reduce__` or `__getstate__` may raise any exception
        raise InputError(
            f"the env cannot be copied to the workers ({error}); pass a function that creates the env, or an env id"
        ) from error
    return stream.getvalue()
