"""Node kinds for objects that cannot be created from data: simulators, models, files, windows, native types."""

import dataclasses
import io
import operator
import pickle
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from ale_py import ALEInterface, ALEState
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.object_graph.nodes import (
    KINDS,
    Action,
    Binding,
    Description,
    Kind,
    is_loaded_subclass,
)
from sb3_paper_algos.serialization.object_graph.user_code import get_name

# They display or log the state, and do not influence it.
_RESOURCE_CLASSES = (
    "io.IOBase",
    "_csv.Writer",
    "csv.DictWriter",
    "logging.Handler",
    "logging.Logger",
    "tempfile.TemporaryDirectory",
    "tempfile._TemporaryFileWrapper",
    "weakref.finalize",
    "gymnasium.envs.registration.EnvSpec",
    "gymnasium.envs.mujoco.mujoco_rendering.MujocoRenderer",
    "gymnasium.envs.mujoco.mujoco_rendering.BaseRender",
    "matplotlib.artist.Artist",
    "matplotlib.backend_bases.FigureCanvasBase",
    *(f"mujoco.{name}" for name in ("Renderer", "GLContext", "MjrContext", "MjrRect", "MjvScene", "MjvCamera")),
    *(f"mujoco.{name}" for name in ("MjvOption", "MjvPerturb", "MjSpec", "MjOption", "viewer.Handle")),
    *(f"pygame.{name}" for name in ("time.Clock", "font.Font", "mixer.Sound", "window.Window")),
    "stable_baselines3.common.logger.KVWriter",
    "stable_baselines3.common.logger.Logger",
    "stable_baselines3.common.monitor.ResultsWriter",
    "torch.utils.tensorboard.SummaryWriter",
    "tqdm.tqdm",
)
# The integer arrays of a MuJoCo model that are not indices. A wrong index would make MuJoCo write out of bounds.
_MUJOCO_FLAG_SUFFIXES = ("_contype", "_conaffinity", "_group", "_priority", "_sameframe", "tex_data")
# The fields of an EnvSpec that `gym.make` sets. Its entry points are code, so they come from the registry.
_SPEC_FIELDS = ("kwargs", "max_episode_steps", "order_enforce", "disable_env_checker")
_MUJOCO_SIZES = ("nq", "nv", "nu", "nbody", "ngeom", "nsite", "nsensordata", "neq", "nmeshvert", "nhfielddata")


def describe_native(value: Any) -> Description | None:
    cls = type(value)
    if issubclass(cls, ALEInterface):
        if value.getFloat("repeat_action_probability") > 0:  # a saved ALE state omits the action being held
            return Description("uncapturable", ("the action that ALE's own sticky actions hold",))
        return Description("ale", items=(value.cloneState(include_rng=True).serialize(),))
    if issubclass(cls, BaseAlgorithm | BaseModel):
        weights = _get_weights(value)
        return Description("weights", (tuple(weights),), tuple(weights.values()))
    if is_loaded_subclass(cls, "mujoco.MjModel", "mujoco.MjData"):
        return _describe_mujoco(value)
    if cls.__name__.endswith("Views") and is_loaded_subclass(cls, f"mujoco._structs.{cls.__name__}"):
        return Description("mujoco_view", (cls.__name__, value.id))  # such as `data.body("torso")`
    if is_loaded_subclass(cls, "pygame.Surface"):
        with suppress(sys.modules["pygame"].error):  # its display was closed
            return Description("surface", (value.get_size(), value.get_pitch()), (_get_pixels(value).copy(),))
        return Description("resource")
    if issubclass(cls, io.IOBase) and not value.closed and value.readable() and not value.writable():
        with suppress(OSError):  # a pipe, or a text file that is being iterated over
            return Description("input_file", items=(value.tell(),))
        return Description("uncapturable")
    is_compiled_function = callable(value) and is_loaded_subclass(cls, "numba.core.dispatcher.Dispatcher")
    if is_compiled_function or is_loaded_subclass(cls, *_RESOURCE_CLASSES):
        return Description("resource")
    return None


def describe_spec(spec: Any) -> Description | None:
    """For the spec of an env that was built during training, which has no live counterpart."""
    if type(spec) is not EnvSpec or spec.id not in gym.registry or spec.additional_wrappers:
        return None
    return Description("env_spec", (spec.id, *(getattr(spec, name) for name in _SPEC_FIELDS)))


def _create_spec(env_id: str, *values: Any) -> EnvSpec:
    if env_id not in gym.registry:
        raise InputError(f"the stored state holds the env {env_id!r}, which this program has not registered")
    fields = dict(zip(_SPEC_FIELDS, values, strict=True))
    return dataclasses.replace(gym.registry[env_id], additional_wrappers=(), **fields)


def _get_weights(model: Any) -> dict[str, Any]:
    return (model.policy if isinstance(model, BaseAlgorithm) else model).state_dict()


def _prepare_weights(_restorer: Any, model: Any, items: tuple) -> Action:
    pairs = list(zip(_get_weights(model).values(), items, strict=True))
    if any(live.shape != stored.shape for live, stored in pairs):
        raise ValueError(f"the weights of {type(model).__name__} have other shapes")
    return lambda: [live.copy_(stored.detach()) for live, stored in pairs]


def _get_pixels(surface: Any) -> np.ndarray:
    return np.frombuffer(surface.get_buffer(), np.uint8)


def _prepare_surface(_restorer: Any, surface: Any, items: tuple) -> Action:
    pixels = np.asarray(items[0], np.uint8).reshape(_get_pixels(surface).shape)
    return lambda: np.copyto(_get_pixels(surface), pixels)


def _get_mujoco_fields(struct: Any) -> tuple[dict[str, tuple[Any, str]], list[np.ndarray]]:
    """The owner and attribute of each field by its stored name, and the arrays of indices."""
    mujoco = sys.modules["mujoco"]
    is_data = isinstance(struct, mujoco.MjData)
    # The contact and constraint arrays, which every step rebuilds, are empty in a new MjData.
    template = mujoco.MjData(struct.model) if is_data else struct
    parts = {"": struct} if is_data else {"": struct, "opt.": struct.opt, "stat.": struct.stat}
    parts |= {} if is_data else {"vis.headlight.": struct.vis.headlight}
    fields, indices = {}, []
    for prefix, owner in parts.items():
        for name in dir(owner):
            value = None if name.startswith("_") else getattr(owner if prefix else template, name)
            if isinstance(value, np.ndarray) and value.size:
                if value.dtype.kind in "fb" or name.endswith(_MUJOCO_FLAG_SUFFIXES):
                    fields[prefix + name] = owner, name
                elif not is_data:
                    indices.append(value)
            elif isinstance(value, float | (int if prefix else bool)) and getattr(type(owner), name).fset:
                fields[prefix + name] = owner, name
    return fields, indices


def _describe_mujoco(struct: Any) -> Description:
    fields, indices = _get_mujoco_fields(struct)
    values = {name: getattr(*field) for name, field in fields.items()}
    # A view is a new object, so it is found under this node even if an attribute holds the same array.
    items = [(name, value.view() if isinstance(value, np.ndarray) else value) for name, value in values.items()]
    model = getattr(struct, "model", struct)
    sizes = tuple(getattr(model, name) for name in _MUJOCO_SIZES)
    content = np.concatenate([array.ravel() for array in indices]) if indices else None
    return Description("mujoco", (type(struct).__name__, sizes), ((sys.modules["mujoco"].__version__, content), *items))


def prepare_mujoco(restorer: Any, struct: Any, items: tuple) -> Action:
    fields, indices = _get_mujoco_fields(struct)
    actions: list[Action] = []
    # Another version's internal arrays may have other layouts. The simulation state's do not change.
    version, content = items[0]
    is_same_version = version == sys.modules["mujoco"].__version__
    if (
        is_same_version
        and content is not None
        and not np.array_equal(content, np.concatenate([array.ravel() for array in indices]))
    ):
        restorer.symbols.require_trust(
            "the stored MuJoCo model has other types or indices, which MuJoCo does not check"
        )
        stored = np.split(content, np.cumsum([array.size for array in indices])[:-1])
        for live, values in zip(indices, stored, strict=True):
            actions.append(partial(np.copyto, live, values.astype(live.dtype).reshape(live.shape)))
    for name, value in items[1:]:
        if not is_same_version and (name not in fields or np.shape(getattr(*fields[name])) != np.shape(value)):
            continue
        live = getattr(*fields[name])
        if isinstance(live, np.ndarray):
            actions.append(partial(np.copyto, live, np.asarray(value, live.dtype).reshape(live.shape)))
        else:
            actions.append(partial(setattr, *fields[name], type(live)(value)))
    return lambda: [action() for action in actions]


def _prepare_simulation(restorer: Any, struct: Any, items: tuple) -> Action:
    if hasattr(struct, "model"):
        restorer.final_actions.append(partial(_restore_contacts, struct))
    return prepare_mujoco(restorer, struct, items)


def _restore_contacts(data: Any) -> None:
    """The last step's contacts follow from the geom positions, which are restored."""
    if data.time > 0:
        sys.modules["mujoco"].mj_collision(data.model, data)


def describe_foreign(value: Any) -> Description:
    """An object of an unknown native type, as its own pickle."""
    stream = io.BytesIO()
    try:
        cloudpickle.dump(value, stream)
    except Exception:  # whatever the object's own pickling raises
        return Description("uncapturable")
    return Description("foreign", (get_name(type(value)), stream.getvalue()))


def _create_foreign(restorer: Any, index: int, name: tuple[str, str], pickled: bytes) -> Any:
    """Called only if the stored object differs from the live object."""
    restorer.symbols.require_trust(
        f"{restorer.format_path(index)} is a pickled {name[1]} that has changed, and opening it runs its code"
    )
    return pickle.loads(pickled)


KINDS.update(
    env_spec=Kind.from_builder(_create_spec),
    ale=Kind(Binding.ATTACHED, None, lambda _, ale, items: partial(ale.restoreState, ALEState(*items))),
    weights=Kind(Binding.ATTACHED, None, _prepare_weights, is_late=True),
    mujoco=Kind(Binding.ATTACHED, None, _prepare_simulation, is_late=True),
    mujoco_view=Kind(Binding.ATTACHED),
    surface=Kind(Binding.RESOURCE, None, _prepare_surface, is_late=True),
    input_file=Kind(Binding.ATTACHED, None, lambda _, file, items: partial(file.seek, operator.index(*items))),
    foreign=Kind(Binding.VALUE, _create_foreign),
)
