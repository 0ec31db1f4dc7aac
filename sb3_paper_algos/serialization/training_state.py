"""The training state of a run, captured from its components and restored in two phases: validate, then modify."""

import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import CSVOutputFormat
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.capabilities import get_replay_buffer, restart_episodes, set_start_step
from sb3_paper_algos.envs.vec_env import list_monitors, list_vec_layers
from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.kernels.torch_internals import COMPILED_MODULE_NAME
from sb3_paper_algos.serialization import initial_values, run_components
from sb3_paper_algos.serialization.baseline import FIRST_ENV_PREFIX, get_baseline
from sb3_paper_algos.serialization.changes import (
    capture_changes,
    list_lost_changes,
    prepare_changes,
    validate_changes,
    warn_once,
)
from sb3_paper_algos.serialization.env_layers import list_layer_names
from sb3_paper_algos.serialization.env_state import capture_env, prepare_env, read_log_file, rewrite_log_file, track_env
from sb3_paper_algos.serialization.identity import STATEFUL_SCHEDULE, check_identity
from sb3_paper_algos.serialization.loaded_weights import describe_loaded_weights
from sb3_paper_algos.serialization.network_snapshot import get_state_dict_owners
from sb3_paper_algos.serialization.object_state import get_missed
from sb3_paper_algos.serialization.stateful_schedules import StatefulSchedules
from sb3_paper_algos.stateful import check_field_names, is_plain_data

# Schedules are stored with the callbacks, and restored with them: after a setting's assignment has called them.
_SCHEDULES_KEY = "stateful schedules"
_FIELDS = (
    *("step", "threads", "identity", "changes", "parameters", "model", "replay", "replay_missed", "env"),
    *("logs", "unlogged", "generators", "cuda_generator", "callbacks", "checkpointer"),
)


def record_call_start(model: Any) -> None:
    """Record the run's identity and the start of a ``learn`` call, before any callback's ``_on_training_start``."""
    get_baseline(model).get_identity()
    get_baseline(model).start_call(model)
    initial_values.get_initial_values(model)


def record_call_end(model: Any) -> None:
    """Record the end of a ``learn`` call. Later changes are the script's own, which a rerun repeats."""
    get_baseline(model).end_call(model)


def track_run(root: BaseCallback, checkpointer: BaseCallback) -> None:
    """Record the objects of a ``learn`` call and its callbacks. Call it before any capture or restoration."""
    model: Any = checkpointer.model
    baseline, callbacks = get_baseline(model), run_components.name_callbacks(root)
    previous_callbacks, baseline.callbacks = baseline.callbacks, callbacks
    externals = run_components.list_externals(model)
    track_env(model.env)
    if "model" not in baseline.origins:
        baseline.origins["model"] = run_components.select_model_state(model, externals).find_origins()
        identity = baseline.get_identity()
        if schedules := {
            name: value for name, value in baseline.settings.items() if identity.get(name) == STATEFUL_SCHEDULE
        }:
            baseline.stateful_schedules = StatefulSchedules(schedules, externals)
    for name, callback in callbacks.items():
        if not isinstance(callback, type(checkpointer)) and previous_callbacks.get(name) is not callback:
            baseline.origins[name] = run_components.select_callback_state(callback, externals).find_origins()
            if isinstance(env := getattr(callback, "eval_env", None), VecEnv):
                track_env(env)


def _list_log_files(model: BaseAlgorithm) -> list[tuple[Any, Any]]:
    """Return (writer, stream) for each open CSV log of the run."""
    assert model.env is not None
    writers = [monitor.results_writer for monitor in list_monitors(model.env)]
    writers += [getattr(layer, "results_writer", None) for layer in list_vec_layers(model.env)]
    csv_logs = [(output, output.file) for output in model.logger.output_formats if isinstance(output, CSVOutputFormat)]
    return [(writer, writer.file_handler) for writer in writers if writer is not None] + csv_logs


def _capture_log_state(writer: Any, stream: Any) -> dict[str, Any]:
    return {"content": read_log_file(stream), "columns": getattr(writer, "keys", None)}


def capture_run(model: Any) -> dict[str, Any]:
    """Return the state of the run, apart from its callbacks. Call it between an update and the next rollout."""
    baseline, externals = get_baseline(model), run_components.list_externals(model)
    parameters = model.get_parameters()  # first, because a model with workers updates its counters in this call
    model_state = run_components.select_model_state(model, externals).capture(baseline.origins.get("model"))
    warn_once(model, "A resume cannot restore", get_missed(model_state))
    _warn_about_env_changes(model)
    replay = get_replay_buffer(model)
    replay_state = None if replay is None else run_components.select_replay_state(replay, externals).capture()
    return {
        "step": model.num_timesteps,
        "threads": th.get_num_threads(),
        "identity": baseline.get_identity()
        | baseline.get_replaced_env_identity()
        | describe_loaded_weights(model)
        | initial_values.find_unchanged(model),
        "changes": capture_changes(model, externals),
        "parameters": parameters,
        "model": model_state,
        "replay": replay_state,
        "replay_missed": get_missed(replay_state),
        "env": capture_env(model.env),
        "logs": [_capture_log_state(*log) for log in _list_log_files(model)],
        "unlogged": [
            (key, value, model.logger.name_to_excluded[key])
            for key, value in model.logger.name_to_value.items()
            if is_plain_data(value) and key in model.logger.name_to_excluded
        ],
        "generators": [random.getstate(), np.random.get_state(), th.get_rng_state()],
        "cuda_generator": th.cuda.get_rng_state(model.device) if model.device.type == "cuda" else None,
    }


def _warn_about_env_changes(model: Any) -> None:
    """A rerun does not repeat the changes that a callback made to the env's layers before the checkpoint."""
    if (call_start := get_baseline(model).call_start) is None:
        return
    if call_start.env is not model.env:
        warn_once(model, "A resume must start in an env like the one given to", ["set_env"])
    elif (names := list_layer_names(model.env)) != call_start.env_layer_names:
        changed_names = [
            name
            for name in dict.fromkeys(names + call_start.env_layer_names)
            if names.count(name) != call_start.env_layer_names.count(name)
        ]
        problem = "A resume will be rejected unless the script repeats, before `learn`, the change of the env wrappers:"
        warn_once(model, problem, changed_names or ["their order"])


def validate_first_call(model: Any, state: dict[str, Any]) -> None:
    """Raise ``InputError`` if ``state`` is of a run that began with another identity than ``model`` has.

    The rest is validated in the ``learn`` call that wrote ``state``, since the script may change it before that call.
    """
    check_field_names(state, _FIELDS)
    first_env_identity = {
        name.removeprefix(FIRST_ENV_PREFIX): description
        for name, description in state["identity"].items()
        if name.startswith(FIRST_ENV_PREFIX)
    }
    check_identity(state["identity"] | first_env_identity, get_baseline(model).get_identity())


def validate_run(model: Any, state: dict[str, Any]) -> None:
    """Raise ``InputError`` if ``state`` is of another run. Modifies nothing, and may precede ``learn``."""
    check_field_names(state, _FIELDS)
    check_identity(state["identity"], get_baseline(model).get_identity())
    validate_changes(model, state["changes"])
    _validate_parameters(model, state["parameters"])
    with prefix_errors("model"):
        run_components.select_model_state(model, {}).validate_fields(state["model"])
    if (replay := get_replay_buffer(model)) is not None:
        with prefix_errors("replay"):
            run_components.select_replay_state(replay).validate_fields(state["replay"])


def _validate_parameters(model: Any, parameters: dict[str, Any]) -> None:
    owners = get_state_dict_owners(model)
    check_field_names(parameters, owners)
    for name, owner in owners.items():
        with prefix_errors(name):
            if isinstance(owner, th.optim.Optimizer):
                groups = parameters[name]["param_groups"], owner.param_groups
                stored_sizes, sizes = ([len(group["params"]) for group in param_groups] for param_groups in groups)
                if stored_sizes != sizes:
                    raise InputError(f"the stored parameter groups have the sizes {stored_sizes}, not {sizes}")
            elif isinstance(owner, th.nn.Module):
                _validate_module(owner, parameters[name])


def _validate_module(module: th.nn.Module, state_dict: dict[str, Any]) -> None:
    module = getattr(module, COMPILED_MODULE_NAME, module)  # SB3 stores the module inside a `torch.compile` wrapper
    for key, tensor in module.named_parameters():
        shape = tuple(state_dict[key].shape) if key in state_dict else "none"
        if not th.nn.parameter.is_lazy(tensor) and shape != tuple(tensor.shape):
            raise InputError(f"the stored {key} has the shape {shape}, not {tuple(tensor.shape)}")
    check_field_names(state_dict, module.state_dict())


def restore_run(model: Any, state: dict[str, Any], trust: bool = False) -> None:
    """Restore ``state`` into ``model`` at the start of ``learn``. It modifies nothing until all of it is validated."""
    _restore_components(model, state, trust)
    initial_values.report_differences(model, state["identity"])
    _report_inexactness(model, state)


def restore_for_skipped_calls(model: Any, state: dict[str, Any], trust: bool = False) -> bool:
    """Restore what is compatible with ``model`` in a ``learn`` call that precedes the one that wrote ``state``.

    :return: Whether the policy has the checkpoint's weights.
    """
    with suppress(InputError):
        _restore_components(model, state, trust)
        return True
    # The script replaces the env, an optimizer or a layer before that call.
    with suppress(InputError):
        check_identity(state["identity"], get_baseline(model).get_identity())
        prepare_env(model.env, state["env"], trust)()
    with suppress(InputError):
        _validate_module(model.policy, state_dict := state["parameters"].get("policy", {}))
        model.set_parameters({"policy": state_dict}, exact_match=False)
        return True
    return False


def _restore_components(model: Any, state: dict[str, Any], trust: bool) -> None:
    validate_run(model, state)
    baseline, externals = get_baseline(model), run_components.list_externals(model)
    restore_changes = prepare_changes(model, state["changes"], state["identity"], externals, trust)
    actions: list[Callable[[], Any]] = [
        prepare_env(model.env, state["env"], trust),
        restore_changes,
        lambda: model.set_parameters(state["parameters"]),
        run_components.select_model_state(model, externals).prepare(
            state["model"], trust, baseline.origins.get("model")
        ),
    ]
    if state["replay"] is not None:
        actions.append(
            run_components.select_replay_state(model.replay_buffer, externals).prepare(state["replay"], trust)
        )
    for action in actions:
        action()
    baseline.restore_changes = restore_changes
    set_start_step(model, model.num_timesteps)
    _restore_logs(model, state)
    _restore_global_generators(model, state)


def _restore_logs(model: Any, state: dict[str, Any]) -> None:
    for (writer, stream), log in zip(_list_log_files(model), state["logs"], strict=False):
        rewrite_log_file(stream, log["content"])
        if log["columns"] is not None:
            writer.keys = log["columns"]
    for entry in state["unlogged"]:
        model.logger.record(*entry)


def _restore_global_generators(model: Any, state: dict[str, Any]) -> None:
    python_state, numpy_state, torch_state = state["generators"]
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    th.set_rng_state(torch_state)
    if state["cuda_generator"] is not None and model.device.type == "cuda":
        th.cuda.set_rng_state(state["cuda_generator"], model.device)


def _report_inexactness(model: Any, state: dict[str, Any]) -> None:
    if state["env"]["missed"]:
        warnings.warn(
            f"The env's state cannot be captured ({', '.join(state['env']['missed'][:3])}), so the run continues with "
            "a new episode. All other state is restored.",
            stacklevel=2,
        )
        _start_new_episodes(model)
    if state["replay_missed"]:
        warnings.warn(
            f"These attributes of the replay buffer are reset: {', '.join(state['replay_missed'])}.", stacklevel=2
        )
    if lost_names := [*get_missed(state["model"]), *list_lost_changes(model, state["changes"])]:
        warnings.warn(
            f"The checkpoint does not hold {', '.join(lost_names)}, so the resume is not exact.", stacklevel=2
        )
    if state["threads"] != th.get_num_threads():
        warnings.warn(
            f"The run had {state['threads']} torch threads and now has {th.get_num_threads()}: rounding differs.",
            stacklevel=2,
        )


def _start_new_episodes(model: Any) -> None:
    model.env.seed(int(np.random.default_rng([model.seed or 0, model.num_timesteps]).integers(2**31)))
    restart_episodes(model)


def capture_callbacks(checkpointer: BaseCallback) -> dict[str, Any]:
    """Return the state of the callbacks that ``track_run`` recorded, their evaluation envs and the schedules."""
    model, states = checkpointer.model, {}
    baseline, externals = get_baseline(model), run_components.list_externals(model)
    for name, callback in baseline.callbacks.items():
        if not isinstance(callback, type(checkpointer)):
            state = run_components.select_callback_state(callback, externals).capture(baseline.origins.get(name))
            env = getattr(callback, "eval_env", None)
            states[name] = {"state": state, "env": capture_env(env) if isinstance(env, VecEnv) else None}
            warn_once(model, "A resume cannot restore", get_missed(state))
    if baseline.stateful_schedules is not None:
        states[_SCHEDULES_KEY], missed_names = baseline.stateful_schedules.capture_state(externals)
        warn_once(model, "A resume cannot restore", missed_names)
    return states


def restore_callbacks(checkpointer: BaseCallback, states: dict[str, Any], trust: bool = False) -> None:
    """Restore ``states``, and the model's settings again. Call it after every callback's ``_on_training_start``."""
    baseline, externals = get_baseline(checkpointer.model), run_components.list_externals(checkpointer.model)
    actions = [baseline.restore_changes]
    if baseline.stateful_schedules is not None and _SCHEDULES_KEY in states:
        with prefix_errors(_SCHEDULES_KEY):
            actions.append(baseline.stateful_schedules.prepare_state(states[_SCHEDULES_KEY], externals, trust))
    for name, callback in baseline.callbacks.items():
        if name in states and not isinstance(callback, type(checkpointer)):
            with prefix_errors(f"callback {name}"):
                check_field_names(states[name], ["state", "env"])
                callback_state = run_components.select_callback_state(callback, externals)
                actions.append(callback_state.prepare(states[name]["state"], trust, baseline.origins.get(name)))
                if states[name]["env"] is not None and isinstance(env := getattr(callback, "eval_env", None), VecEnv):
                    actions.append(prepare_env(env, states[name]["env"], trust))
    for action in actions:
        action()
