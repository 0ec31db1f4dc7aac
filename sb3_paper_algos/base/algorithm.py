"""The base class that adds validated settings, per-model random generators and pickle-free files to SB3's."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import recursive_getattr, recursive_setattr
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.base.policy import PaperPolicy
from sb3_paper_algos.base.space_checks import check_action_space, check_observation_space, check_same_spaces
from sb3_paper_algos.capabilities import Capabilities
from sb3_paper_algos.envs import registration
from sb3_paper_algos.envs.env_pickling import create_rebuildable_env
from sb3_paper_algos.envs.vec_env import ShallowCopyVecEnv
from sb3_paper_algos.errors import InputError, SettingError, format_unknown_name, prefix_errors
from sb3_paper_algos.serialization import baseline, layer_changes, load_overrides, loaded_weights, model_file
from sb3_paper_algos.serialization.allow_list import resolve_classes
from sb3_paper_algos.serialization.archive import PathOrStream
from sb3_paper_algos.serialization.observation_transforms import (
    STORED_ATTRIBUTE,
    Transforms,
    adopt_observation_transforms,
    get_observation_transforms,
    set_observation_transforms,
)
from sb3_paper_algos.settings import get_init_parameters, get_package_base_class, validate_settings
from sb3_paper_algos.stateful import NOT_STORED, Stateful, get_saved_fields, get_transient_attributes

_SPACE_NAMES = ("observation_space", "action_space")
_STOCK_POLICIES = {
    cls: alias
    for algorithm in (DQN, PPO, SAC, TD3)  # A2C and DDPG share these classes
    for alias, cls in algorithm.policy_aliases.items()
}


class PaperAlgorithm(Stateful, Capabilities, BaseAlgorithm):
    """Base class of all algorithms. Each constructor keyword is stored in the attribute of the same name.

    Keywords are saved under their own names. Every other attribute must be declared, as docs/files.md describes.
    """

    stored_name: ClassVar[str] = "PaperAlgorithm"
    # Whether each worker process may need its own env. `env` can then also be a function that creates one.
    supports_workers: ClassVar[bool] = False
    random_streams: ClassVar[tuple[str, ...]] = ("exploration", "prediction")
    # Settings that determine the initial weights, and that `load` therefore cannot override.
    initial_settings: ClassVar[tuple[str, ...]] = ()
    saved_fields: ClassVar = {
        "step_count": "num_timesteps",
        "episode_count": "_episode_num",
        "update_count": "_n_updates",
        "progress_remaining": "_current_progress_remaining",
        "last_obs": "_last_obs",
        "last_original_obs": "_last_original_obs",
        "last_episode_starts": "_last_episode_starts",
        "episode_infos": "ep_info_buffer",
        "episode_successes": "ep_success_buffer",
        "generators": "generators",
    }
    # Saved attributes that a checkpoint holds and a model file does not.
    checkpoint_only: ClassVar[tuple[str, ...]] = ()
    # Fields stored in model files only; a resumed run gets them from its env, `make` and `learn`.
    model_file_fields: ClassVar[Mapping[str, str]] = {
        "policy": "policy_class",
        "observation_space": "observation_space",
        "action_space": "action_space",
        "n_envs": "n_envs",
        "total_step_count": "_total_timesteps",
        "start_step": "_num_timesteps_at_start",
        "start_time": "start_time",
        "run_metadata": "run_metadata",
        "preset_step_count": "n_timesteps",
        "observation_transforms": "_observation_transforms",
    }
    transient_attributes: ClassVar[tuple[str, ...]] = (
        *("lr_schedule", "is_run_metadata_trusted", "_stats_window_size", "_subclass_arguments"),
        *("env_factory", "checkpoint_directory"),
        baseline.BASELINE_ATTRIBUTE,
        layer_changes.BUILT_LAYERS_ATTRIBUTE,
        loaded_weights.CHECKSUM_ATTRIBUTE,
        STORED_ATTRIBUTE,
    )
    generators: dict[str, np.random.Generator]
    env_factory: Callable[[], GymEnv] | None = None
    checkpoint_directory: Path | None = None
    run_metadata: dict[str, Any] | None = None  # the fields of `RunMetadata`
    is_run_metadata_trusted = False
    n_timesteps: int | None = None  # the preset's run length in env steps, set by `make`

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Record the layers after the outermost ``_setup_model``, so that ``save`` can store later changes to them."""
        super().__init_subclass__(**kwargs)
        if "_setup_model" in vars(cls):
            cls._setup_model = layer_changes.record_layers_after(cls._setup_model)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record the arguments that a subclass adds, which are part of a checkpoint's identity."""
        model, arguments = super().__new__(cls), dict(zip(get_init_parameters(cls), args, strict=False)) | kwargs
        inherited_names = get_init_parameters(get_package_base_class(cls))
        vars(model)["_subclass_arguments"] = {
            name: value for name, value in arguments.items() if name not in inherited_names
        }
        return model

    @classmethod
    def _validate_env(cls, env: Any) -> Any:
        """Return ``env``, instantiated if it is an id or a factory. Raise ``SpaceError`` for unsupported spaces."""
        if cls.supports_workers and callable(env):
            env = env()
        if isinstance(env, str):
            spec = registration.find_env_spec(env)
            if cls.supports_workers:
                env = create_rebuildable_env(partial(_create_monitored_env, spec), spec)
            else:
                env = _create_env(spec)
        if env is not None:
            check_action_space(cls.__name__, cls.action_spaces, env)
            check_observation_space(env.observation_space)
        return env

    def _record_env_factory(self, env: Any) -> None:
        if self.supports_workers:
            self.env_factory = env if callable(env) else None

    def _check_workers(self) -> None:
        """Raise ``SettingError`` for a setting or an env that the algorithm's workers do not support."""

    def set_checkpoint_directory(self, directory: Path | None) -> None:
        self.checkpoint_directory = directory

    def get_generators(self) -> dict[str, np.random.Generator]:
        return self.generators

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, gym.Env):
            monitored = _add_monitor(env) if monitor_wrapper else env
            env = ShallowCopyVecEnv([lambda: monitored])
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            raise SettingError(format_unknown_name("policy", policy_name, self.policy_aliases))
        return self.policy_aliases[policy_name]

    @classmethod
    def _validate_policy(cls, policy: str | type[BasePolicy]) -> str | type[BasePolicy]:
        """Return ``policy``, or the alias of the equivalent policy if it is one of SB3's stock policy classes."""
        if isinstance(policy, str):
            return policy
        if policy in _STOCK_POLICIES:
            return _STOCK_POLICIES[policy]
        if not issubclass(policy, PaperPolicy):
            raise SettingError(
                f"derive {policy.__name__} from one of {cls.__name__}.policy_aliases, not from SB3's policy"
            )
        return policy

    def _build_policy(self, **extra: Any) -> None:
        if "observation_space" not in vars(self):
            raise SettingError(f"{type(self).__name__} needs an env, got env=None; only `load` accepts None")
        with prefix_errors("policy_kwargs"):
            keywords = validate_settings(self.policy_class, resolve_classes(self.policy_kwargs))
            if duplicates := [name for name in extra if name in keywords]:
                raise SettingError(f"{duplicates[0]} is a setting of {type(self).__name__}; pass it to the algorithm")
            policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **extra | keywords)
        self.policy = policy.to(self.device)

    def get_settings(self) -> dict[str, Any]:
        """Return the current value of each constructor keyword, except ``policy``, ``env`` and ``device``."""
        attributes = self.get_attributes()
        return {name: attributes[name] for name in get_init_parameters(type(self)) if name in attributes}

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the global generators and the envs as SB3 does, and the model's own generator for each random stream.

        :param seed: The seed. None keeps existing generators, and seeds new ones from NumPy's global generator.
        """
        super().set_random_seed(seed)
        if seed is None and "generators" in vars(self):
            return
        entropy = np.random.randint(2**31) if seed is None else seed
        generators = vars(self).setdefault("generators", {})
        for name in self.random_streams:
            generator = np.random.default_rng([entropy, zlib.crc32(name.encode())])
            generators.setdefault(name, generator).bit_generator.state = generator.bit_generator.state

    @property
    def _observation_transforms(self) -> Transforms:
        return get_observation_transforms(self)

    def restore_state(self, state: dict[str, Any]) -> None:
        self._set_generator_states(state["generators"])
        super().restore_state(state | {"generators": NOT_STORED})
        self._resize_episode_buffers()

    def _set_generator_states(self, generators: dict[str, np.random.Generator]) -> None:
        """Restore the generators in place, because the action noise holds a reference to one of them."""
        for name, generator in generators.items():
            self.generators.setdefault(name, generator).bit_generator.state = generator.bit_generator.state

    def get_attributes(self, exclude: Iterable[str] = (), include: Iterable[str] = ()) -> dict[str, Any]:
        """Return the attributes that ``save`` stores besides the parameters, keyed by attribute name.

        :param exclude: Names of attributes to omit.
        :param include: Names of attributes to add although they are excluded by default.
        """
        excluded = {*exclude, *self._excluded_save_params()}.difference(include)
        excluded.update(name.partition(".")[0] for names in self._get_torch_save_params() for name in names)
        declared = [*model_file.get_fields(type(self)).values()]
        attributes = vars(self) | {name: getattr(self, name) for name in declared if name not in excluded}
        aliases = {cls: alias for alias, cls in self.policy_aliases.items()}
        attributes["policy_class"] = aliases.get(self.policy_class, self.policy_class)
        return {name: value for name, value in attributes.items() if name not in excluded}

    def _excluded_save_params(self) -> list[str]:
        declared = get_transient_attributes(type(self)) | model_file.get_checkpoint_only(type(self))
        return [*super()._excluded_save_params(), *declared]

    def save(
        self, path: PathOrStream, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
    ) -> None:
        """Write the model to a zip file atomically. Only values that are user code are pickled.

        :param path: A file path or a writable binary stream. A path without a suffix gets ``.zip``.
        :param exclude: Names of attributes to omit.
        :param include: Names of attributes to save although they are excluded by default.
        """
        model_file.write_model(self, path, self.get_attributes(exclude or (), include or ()))

    @classmethod
    def load(
        cls,
        path: PathOrStream,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        trust: bool = False,
        **kwargs: Any,
    ) -> Self:
        """Create a model from a file that ``save`` wrote.

        :param path: A file path or a readable binary stream.
        :param env: The env for further training. ``predict`` needs none.
        :param device: The torch device; "auto" selects CUDA if it is available.
        :param custom_objects: Values that replace stored attributes, keyed by name. The stored values are not
            unpickled.
        :param print_system_info: Whether to print the system information stored in the file.
        :param force_reset: Whether the next ``learn`` call resets ``env``.
        :param trust: Whether to unpickle user code, such as a lambda or a custom class. Unpickling runs code from the
            file.
        :param kwargs: Settings that replace the stored ones. They are validated as in the constructor.
        :return: The loaded model.
        :raises TrustError: If the file holds pickled code and ``trust`` is False.
        :raises InputError: If the file is corrupt, holds another algorithm, or does not match ``env`` or ``kwargs``.
        """
        overrides, objects = load_overrides.split_overrides(cls, kwargs, custom_objects or {})
        stored = model_file.read_model(cls, path, trust, overrides | objects)
        if print_system_info:
            print(f"== SAVED MODEL SYSTEM INFO ==\n{stored.system_info}")
        attributes = load_overrides.apply_overrides(cls, stored.attributes, overrides, objects)
        env_argument = env
        if env is not None:
            env = cls._wrap_env(cls._validate_env(env), attributes.get("verbose", 0))
            check_same_spaces(env, *(attributes.get(name, getattr(env, name)) for name in _SPACE_NAMES))
            if force_reset or env.num_envs != attributes.get("n_envs"):
                attributes["_last_obs"] = None
            attributes["n_envs"] = env.num_envs
        saved_env = attributes.pop("env", None)
        model = cls(policy=attributes.pop("policy_class"), env=env or saved_env, device=device, _init_setup_model=False)
        model._record_env_factory(env_argument)
        load_overrides.check_attributes_exist(model, overrides)
        generators = attributes.pop("generators", {})
        transforms = attributes.pop("_observation_transforms", {"is_complete": False, "layers": []})
        model._set_attributes(attributes | {"is_run_metadata_trusted": trust})
        set_observation_transforms(model, transforms)
        model._setup_model()
        with prefix_errors(path):
            layer_changes.apply_layer_changes(model, stored.layer_changes, overrides)
        if "seed" not in overrides:
            model._set_generator_states(generators)
        if any(name == "policy_kwargs" or name.endswith("learning_rate") for name in overrides):
            load_overrides.adapt_optimizer_states(stored.parameters, model.get_parameters())
        try:
            model.set_parameters(stored.parameters)
            loaded_weights.record_loaded_weights(model)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{path}: the stored weights do not fit policy_kwargs={model.policy_kwargs} and the other settings "
                f"({error})"
            ) from error
        for name, tensor in stored.torch_variables.items():
            recursive_setattr(model, f"{name}.data", tensor.detach().to(recursive_getattr(model, name).device))
        return model

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Replace the training env.

        :param env: An env with the model's spaces and ``n_envs``. Algorithms with workers also accept an id or a
            factory.
        :param force_reset: Whether the next ``learn`` call resets ``env``.
        :raises ValueError: If the spaces of ``env`` differ from the model's.
        """
        if self.num_timesteps:  # `evaluate` keeps using the previous transforms until the model trains in `env`
            set_observation_transforms(self, get_observation_transforms(self))
        needs_instantiation = self.supports_workers and (isinstance(env, str) or callable(env))
        super().set_env(self._validate_env(env) if needs_instantiation else env, force_reset)
        self._record_env_factory(env)
        self._check_workers()

    def _set_attributes(self, attributes: dict[str, Any]) -> None:
        """Set loaded attributes. Call it before ``_setup_model``, since it bypasses the setting descriptors."""
        fields = get_saved_fields(type(self)).values()
        vars(self).update({name: value for name, value in attributes.items() if name not in fields})
        for name in attributes.keys() & fields:
            setattr(self, name, attributes[name])
        self._stats_window_size = vars(self)["stats_window_size"]
        self._resize_episode_buffers()

    def _resize_episode_buffers(self) -> None:
        """Apply ``stats_window_size`` to the episode buffers, which may have been stored with another size."""
        for name in ("ep_info_buffer", "ep_success_buffer"):
            if getattr(self, name) is not None:
                setattr(self, name, deque(getattr(self, name), self._stats_window_size))

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load the state dicts of the policy and its optimizers.

        :param load_path_or_dict: The result of ``get_parameters``, or the path or stream of a model file. A file also
            provides the observation statistics that its weights were trained with.
        :param exact_match: Whether every module and every parameter must be present.
        :param device: Accepted for compatibility with SB3. The parameters are copied to the model's device.
        :raises ValueError: If the module names do not match.
        :raises RuntimeError: If a state dict does not match its module.
        """
        if isinstance(load_path_or_dict, dict):
            super().set_parameters(load_path_or_dict, exact_match, device)
        else:
            parameters, transforms = model_file.read_parameters(load_path_or_dict)
            super().set_parameters(parameters, exact_match, device)
            adopt_observation_transforms(self, transforms)
            loaded_weights.record_loaded_weights(self)


def _create_env(spec: EnvSpec) -> gym.Env:
    try:
        return registration.create_env(spec, render_mode="rgb_array")
    except InputError:  # not every env accepts render_mode
        return registration.create_env(spec)


def _add_monitor(env: gym.Env) -> gym.Env:
    return env if is_wrapped(env, Monitor) else Monitor(env)


def _create_monitored_env(spec: EnvSpec) -> gym.Env:
    return _add_monitor(_create_env(spec))


def validate_device(device: th.device | str) -> th.device | str:
    """Return "auto" or a ``torch.device``. Raise ``SettingError`` for an unknown device name."""
    try:
        return device if device == "auto" else th.device(device)
    except RuntimeError:
        raise SettingError(format_unknown_name("device", device, ["auto", "cpu", "cuda", "mps"])) from None
