"""A model's observation transforms as plain data: the effect of its training env's wrappers on observations.

The description is ``{"is_complete": bool, "layers": [...]}``, innermost wrapper first. A layer has a ``kind`` (a key of
``KINDS``), its ``input_shape`` and ``output_shape``, the constructor ``arguments`` that affect observations, and for a
normalizer its ``statistics`` (``mean`` and ``var``). For a Dict space, shapes and statistics are mappings by key.
A layer's ``subclass`` names the user's subclass of its kind, if any. ``custom_wrappers`` lists the user's other
wrappers, and ``task`` identifies the env under them; format 1 has none of the three.
An incomplete description, as format 1 gives, may lack layers, and its shapes may be None.
"""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from sb3_paper_algos.envs.custom_wrappers import compute_array_checksums, get_custom_name, get_moments
from sb3_paper_algos.envs.vec_env import list_gym_layers, list_vec_layers
from sb3_paper_algos.observations import map_obs
from sb3_paper_algos.serialization.env_state import map_worker_envs

Layer = dict[str, Any]
Transforms = dict[str, Any]

# The keys are stored in files. The last two kinds are for wrappers that cannot be rebuilt from the description.
KINDS: dict[str, Any] = {
    "normalize_observation": wrappers.NormalizeObservation,
    "frame_stack": wrappers.FrameStackObservation,
    "vec_normalize": VecNormalize,
    "vec_frame_stack": VecFrameStack,
    "vec_transpose_image": VecTransposeImage,
    "vec_extract_dict_obs": VecExtractDictObs,
    "other": gym.Wrapper,
    "vec_other": VecEnvWrapper,
}
# These change observations even where they keep the observation space.
OBSERVATION_WRAPPERS = (
    gym.ObservationWrapper,
    wrappers.FrameStackObservation,
    wrappers.MaxAndSkipObservation,
    MaxAndSkipEnv,
)
NORMALIZERS = (VecNormalize, wrappers.NormalizeObservation)
_EVALUATION_KEYWORDS = ("render_mode", "max_num_frames_per_episode")  # an evaluation env may have its own
STORED_ATTRIBUTE = "stored_observation_transforms"


def get_observation_transforms(model: Any) -> Transforms:
    """Return a copy of the transforms that ``model`` was last trained with."""
    transforms: Transforms
    progress, transforms = vars(model).get(STORED_ATTRIBUTE, (None, {}))
    if progress == _get_progress(model):
        return copy.deepcopy(transforms)
    if model.env is None:
        return {"is_complete": False, "layers": []}
    # SB3's `load` and `set_env` clear `_last_obs`: the model was trained in another env than its current one.
    return describe_env(model.env) | {"is_complete": model._last_obs is not None or model.num_timesteps == 0}


def set_observation_transforms(model: Any, transforms: Transforms) -> None:
    """Make ``transforms`` take precedence over those of ``model.env`` until the model is trained further."""
    setattr(model, STORED_ATTRIBUTE, (_get_progress(model), transforms))


def adopt_observation_transforms(model: Any, transforms: Transforms | None) -> None:
    """Use the ``transforms`` of a file whose weights ``model`` has received. The model keeps its own ``task``."""
    if transforms is not None and (transforms["is_complete"] or transforms["layers"]):
        adopted = {key: value for key, value in transforms.items() if key != "task"}
        task = {key: value for key, value in get_observation_transforms(model).items() if key == "task"}
        set_observation_transforms(model, adopted | task)


def _get_progress(model: Any) -> tuple[float, int]:
    return model.start_time, model.num_timesteps  # every `learn` call sets `start_time`


def map_gym_envs(env: VecEnv, function: Callable[[gym.Env], Any]) -> list[Any]:
    """Apply ``function`` to each Gymnasium env in the process that holds it. Returns [] for a custom VecEnv."""
    if isinstance(base := env.unwrapped, DummyVecEnv):
        return list(map(function, base.envs))
    return map_worker_envs(env, function) if isinstance(base, SubprocVecEnv) else []


def describe_env(env: VecEnv) -> Transforms:
    """Return the transforms of ``env``. Gymnasium wrappers exist once per sub-env; those of index 0 are described."""
    outer = _describe_layers(list_vec_layers(env))
    inner = next(iter(map_gym_envs(env, _describe_gym_env)), _describe_layers([]) | {"task": "a custom VecEnv"})
    return inner | {key: inner[key] + outer[key] for key in outer} | {"is_complete": True}


def _describe_gym_env(env: gym.Env) -> dict[str, Any]:
    return _describe_layers(list_gym_layers(env)) | {"task": describe_task(env)}


def _describe_layers(layers: list[Any]) -> dict[str, Any]:
    custom_wrappers = [
        {
            "name": name,
            "is_vec": isinstance(layer, VecEnv),
            "moments": get_moments(layer),
            "checksums": compute_array_checksums(layer) if describe_layer(layer) else {},
        }
        for layer in reversed(layers)
        if (name := get_custom_name(layer)) and not isinstance(layer, (gym.RewardWrapper, *NORMALIZERS))
    ]
    return {"layers": list(filter(None, map(describe_layer, reversed(layers)))), "custom_wrappers": custom_wrappers}


def describe_task(env: gym.Env) -> str:
    """Describe the id, the scalar keywords and the time limit that ``env`` was constructed with."""
    if (spec := env.unwrapped.spec) is None:
        return "an unregistered env"
    keywords: dict[str, Any] = {
        key: value for key, value in spec.kwargs.items() if np.isscalar(value) and key not in _EVALUATION_KEYWORDS
    }
    limits = [vars(layer).get("_saved_kwargs", {}).get("max_episode_steps") for layer in list_gym_layers(env)]
    keywords["max_episode_steps"] = min(filter(None, limits), default=None)
    return f"{spec.id} ({', '.join(f'{key}={value}' for key, value in sorted(keywords.items()))})"


def describe_normalizer(normalizer: VecNormalize) -> Transforms:
    """Return the incomplete description that an unpickled ``VecNormalize``, which wraps no env, provides."""
    layer = {"kind": "vec_normalize", "input_shape": None, "output_shape": None}
    return {"is_complete": False, "layers": [layer | _get_parameters(normalizer)] if normalizer.norm_obs else []}


def describe_layer(wrapper: Any) -> Layer | None:
    """Return the description of ``wrapper``, or None unless it is a wrapper that changes observations."""
    if not isinstance(wrapper, gym.Wrapper | VecEnvWrapper):
        return None
    kind = next(kind for kind, cls in KINDS.items() if isinstance(wrapper, cls))
    inner_space = (wrapper.env if isinstance(wrapper, gym.Wrapper) else wrapper.venv).observation_space
    if isinstance(wrapper, VecNormalize):
        changes_observations = wrapper.norm_obs
    elif isinstance(wrapper, OBSERVATION_WRAPPERS) and not isinstance(wrapper, wrappers.FlattenObservation):
        changes_observations = True
    else:
        changes_observations = wrapper.observation_space is not inner_space and wrapper.observation_space != inner_space
    if not changes_observations:
        return None
    shapes = {"input_shape": get_shape(inner_space), "output_shape": get_shape(wrapper.observation_space)}
    subclass = None if kind in ("other", "vec_other") else get_custom_name(wrapper)
    return {"kind": kind, "subclass": subclass} | shapes | _get_parameters(wrapper)


def get_shape(space: gym.Space) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: get_shape(subspace) for key, subspace in space.items()}
    return None if space.shape is None else [int(size) for size in space.shape]


def _get_parameters(wrapper: Any) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    statistics = None
    match wrapper:
        case VecNormalize():
            arguments = {name: getattr(wrapper, name) for name in ("clip_obs", "epsilon", "norm_obs_keys")}
        case wrappers.NormalizeObservation():
            arguments = {"epsilon": wrapper.epsilon}
        case wrappers.FrameStackObservation():
            padding = wrapper.padding_type if wrapper.padding_type in ("reset", "zero") else wrapper.padding_value
            arguments = {"stack_size": wrapper.stack_size, "padding_type": padding}
        case VecFrameStack():
            stack = wrapper.stacked_obs
            substacks = getattr(stack, "sub_stacked_observations", stack)
            order = map_obs(substacks, lambda substack: "first" if substack.channels_first else "last")
            arguments = {"n_stack": stack.n_stack, "channels_order": order}
        case VecExtractDictObs():
            arguments = {"key": wrapper.key}
    if isinstance(wrapper, VecNormalize | wrappers.NormalizeObservation):
        statistics = {
            "mean": map_obs(wrapper.obs_rms, lambda moments: np.array(moments.mean)),
            "var": map_obs(wrapper.obs_rms, lambda moments: np.array(moments.var)),
        }
    return {"arguments": copy.deepcopy(arguments), "statistics": statistics}
