"""The objects of a run whose state a checkpoint holds: the model, its replay buffer and its callbacks."""

from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_paper_algos.capabilities import get_capabilities, get_replay_buffer
from sb3_paper_algos.serialization import baseline as baselines
from sb3_paper_algos.serialization.env_layers import list_layers
from sb3_paper_algos.serialization.model_file import get_checkpoint_only
from sb3_paper_algos.serialization.network_snapshot import get_state_dict_owners
from sb3_paper_algos.serialization.object_state import ObjectState
from sb3_paper_algos.serialization.observation_transforms import STORED_ATTRIBUTE
from sb3_paper_algos.stateful import get_stored_name

# Attributes that the constructor, the current `learn` call or `make` sets.
_NOT_MODEL_STATE = (
    *("policy_class", "n_envs", "observation_space", "_stats_window_size"),
    *("start_time", "_total_timesteps", "_num_timesteps_at_start"),
    *("run_metadata", "is_run_metadata_trusted", "n_timesteps", STORED_ATTRIBUTE, baselines.BASELINE_ATTRIBUTE),
)
# SB3's references to the run and to other callbacks, and attributes that only affect the display.
_NOT_CALLBACK_STATE = (
    *("model", "locals", "globals", "parent", "callbacks", "callback_on_new_best", "eval_env"),
    *("verbose", "pbar"),
)


def list_externals(model: Any) -> dict[str, Any]:
    """Return the objects that a checkpoint restores separately, by name. A user's attribute may refer to them."""
    externals = {"model": model, "replay_buffer": get_replay_buffer(model)}
    externals |= {f"policy.{name}": module for name, module in model.policy.named_modules()}
    externals |= {f"policy.{name}": tensor for name, tensor in model.policy.named_parameters()}
    externals |= {f"policy.{name}": tensor for name, tensor in model.policy.named_buffers()}
    externals |= get_state_dict_owners(model) | baselines.get_baseline(model).callbacks
    generators = get_capabilities(model).get_generators()
    externals |= {f"generator {name}": generator for name, generator in generators.items()}
    layers = list_layers(model.env)
    externals |= {f"env layer {index}": layer for index, layer in enumerate(layers)}
    if (logger := getattr(model, "_logger", None)) is not None:
        externals |= {"logger": logger} | {f"log {index}": output for index, output in enumerate(logger.output_formats)}
    return {name: member for name, member in externals.items() if member is not None}


def select_model_state(model: Any, externals: dict[str, Any]) -> ObjectState:
    state_dicts, variables = model._get_torch_save_params()
    excluded = set(model._excluded_save_params()).difference(get_checkpoint_only(type(model)), variables)
    excluded |= {*_NOT_MODEL_STATE, *baselines.FREE_SETTINGS, *baselines.read_settings(model)}
    return ObjectState(model, excluded | {name.partition(".")[0] for name in state_dicts}, externals, False)


def select_replay_state(replay: Any, externals: dict[str, Any] | None = None) -> ObjectState:
    return ObjectState(replay, ("env", "device"), externals)


def select_callback_state(callback: BaseCallback, externals: dict[str, Any]) -> ObjectState:
    is_function = isinstance(callback, ConvertCallback)  # the variables of its closure are the function's state
    return ObjectState(callback, _NOT_CALLBACK_STATE if is_function else (*_NOT_CALLBACK_STATE, "callback"), externals)


def name_callbacks(root: BaseCallback) -> dict[str, BaseCallback]:
    """Return the callbacks under ``root`` by name. Indices are per class, so other classes can be added or removed."""
    callbacks_by_name: dict[str, BaseCallback] = {}
    for callback in _iterate_callbacks(root):
        class_name = get_stored_name(type(callback))
        callbacks_by_name[
            f"{class_name} {sum(name.rpartition(' ')[0] == class_name for name in callbacks_by_name)}"
        ] = callback
    return callbacks_by_name


def _iterate_callbacks(callback: Any) -> Iterator[BaseCallback]:
    if isinstance(callback, BaseCallback):
        yield callback
        children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
        for child in [*getattr(callback, "callbacks", []), *children]:
            yield from _iterate_callbacks(child)
