"""The changes that a callback or a script has made to a model's settings and layers since its baseline."""

import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.kernels.torch_internals import BUFFER_TABLE, list_non_persistent_buffers
from sb3_paper_algos.serialization import baseline as baselines
from sb3_paper_algos.serialization.baseline import get_baseline
from sb3_paper_algos.serialization.identity import describe_class, is_schedule, sample_schedule
from sb3_paper_algos.serialization.json_codec import needs_pickle
from sb3_paper_algos.serialization.network_snapshot import (
    NetworkSnapshot,
    format_structure_key,
    get_layer_path,
    get_optimizers,
    list_modules,
    list_parameters,
)
from sb3_paper_algos.serialization.object_state import ObjectState, get_missed
from sb3_paper_algos.serialization.setting_values import SCHEDULE_TYPES, copy_value, find_changed_values, is_same_value
from sb3_paper_algos.stateful import check_field_names, is_plain_data

_FIELDS = ("settings", "setting_objects", "layer_attributes", "requires_grad", "optimizer_classes", "unrestorable")


def capture_changes(model: Any, externals: dict[str, Any]) -> dict[str, Any]:
    """Return the changes since the baseline. Warns once about each that a resume cannot restore or needs trust for."""
    baseline, networks = get_baseline(model), NetworkSnapshot(model)
    settings = baselines.read_settings(model)
    settings = {name: settings[name] for name in baseline.pinned_settings} | find_changed_values(
        baseline.settings, settings
    )
    values, objects, unrestorable = {}, {}, []
    for name, value in settings.items():
        if not needs_pickle(value := _simplify_schedule(name, value)):
            values[name] = value
        elif (state := _capture_as_graph(value, externals | _list_callback_functions(model))) is not None:
            objects[name] = state
        elif _is_self_contained(value, set()):
            values[name] = value
            warn_once(model, "A resume will need trust=True (--trust) for the new", [name])
        else:
            unrestorable.append(name)
    structure_keys = baseline.networks.find_structure_changes(networks)
    callback_keys = [key for key in structure_keys if baseline.script_structure.get(key) != networks.structure.get(key)]
    warn_once(
        model, "A resume cannot restore the change of", [*unrestorable, *map(format_structure_key, callback_keys)]
    )
    unrestorable += map(format_structure_key, structure_keys)
    layers = baseline.networks.find_attribute_changes(networks)
    for name, module in list_modules(model.policy).items():
        if name in layers:  # a state dict omits these buffers
            layers[name] |= {key: getattr(module, key) for key in list_non_persistent_buffers(module)}
    return {
        "settings": values,
        "setting_objects": objects,
        "layer_attributes": {name: attributes for name, attributes in layers.items() if attributes},
        "requires_grad": find_changed_values(baseline.networks.requires_grad, networks.requires_grad),
        "optimizer_classes": _describe_optimizers(model),
        "unrestorable": unrestorable,
    }


def warn_once(model: Any, message_prefix: str, names: list[str]) -> None:
    """Warn with ``message_prefix`` and those ``names`` that no earlier warning of ``model`` has listed with it."""
    reported = get_baseline(model).reported
    if new_names := [name for name in names if f"{message_prefix} {name}" not in reported]:
        reported.update(f"{message_prefix} {name}" for name in new_names)
        warnings.warn(f"{message_prefix} {', '.join(new_names)}.", stacklevel=2)


def list_lost_changes(model: Any, changes: dict[str, Any]) -> list[str]:
    """Return the unrestorable entries of ``changes`` that the script has not repeated on ``model``."""
    repeated = set(
        map(format_structure_key, get_baseline(model).networks.find_structure_changes(NetworkSnapshot(model)))
    )
    return [description for description in changes["unrestorable"] if description not in repeated]


def _describe_optimizers(model: Any) -> dict[str, str]:
    return {name: describe_class(type(optimizer)) for name, optimizer in get_optimizers(model).items()}


def _list_callback_functions(model: Any) -> dict[str, Any]:
    """Return the callbacks' function attributes. A lambda that they define can be rebuilt from their code objects."""
    return {
        f"{name}.{attribute}": value
        for name, callback in get_baseline(model).callbacks.items()
        for attribute, value in vars(callback).items()
        if isinstance(value, types.FunctionType)
    }


def _capture_as_graph(value: Any, externals: dict[str, Any]) -> dict[str, Any] | None:
    """Return ``value`` as an object graph, or None if it cannot be rebuilt from the code that ``externals`` reach."""
    state = ObjectState(types.SimpleNamespace(value=value), externals=externals).capture()
    try:
        _rebuild_from_graph(state, externals, trust=False)
    except InputError:
        return None
    return None if get_missed(state) else state


def _rebuild_from_graph(state: dict[str, Any], externals: dict[str, Any], trust: bool) -> Any:
    target = types.SimpleNamespace(value=None)
    ObjectState(target, externals=externals).prepare(state, trust)()
    return target.value


def _simplify_schedule(name: str, value: Any) -> Any:
    """Convert a constant function, such as ``lambda _: 1e-4``, to a schedule that is stored without code."""
    function = value.value_schedule if type(value) is FloatSchedule else value
    if isinstance(function, types.FunctionType) and is_schedule(name, value) and _is_self_contained(function, set()):
        first, *others = sample_schedule(function)
        if first is not None and all(other == first for other in others):
            return ConstantSchedule(first)
    return value


def _is_self_contained(value: Any, visited: set[int]) -> bool:
    """Whether a pickled copy behaves like ``value``: it refers to no object that the run can still modify."""
    if id(value) in visited or isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return True
    visited.add(id(value))
    if isinstance(value, types.FunctionType):
        variables = inspect.getclosurevars(value)
        members = [*variables.nonlocals.values(), *variables.globals.values(), *(value.__defaults__ or ())]
    elif isinstance(value, (*SCHEDULE_TYPES, tuple)):
        members = list(value if isinstance(value, tuple) else vars(value).values())
    else:
        return is_plain_data(value) and not isinstance(value, list | dict)
    return all(_is_self_contained(member, visited) for member in members)


def validate_changes(model: Any, changes: dict[str, Any]) -> None:
    check_field_names(changes, _FIELDS)
    baseline = get_baseline(model)
    for name, current in _describe_optimizers(model).items():
        if (stored := changes["optimizer_classes"].get(name, current)) != current:
            raise InputError(
                f"the checkpoint's {name} is a {stored}, not a {current}; assign one before that `learn` call"
            )
    unknown = [name for name in changes["settings"] | changes["setting_objects"] if name not in baseline.settings]
    networks = baseline.networks
    for field, known_names in (("requires_grad", networks.requires_grad), ("layer_attributes", networks.attributes)):
        unknown += [name for name in changes[field] if name not in known_names and not _is_replaced(name, changes)]
    if unknown:
        raise InputError(f"the checkpoint holds a change of {unknown[0]!r}, which this model does not have")


def prepare_changes(
    model: Any, changes: dict[str, Any], identity: dict[str, str], externals: dict[str, Any], trust: bool
) -> Callable[[], None]:
    """Return the function that applies ``changes`` and resets all other settings and layers to the baseline."""
    baseline = get_baseline(model)
    externals = externals | _list_callback_functions(model)
    objects = {name: _rebuild_from_graph(state, externals, trust) for name, state in changes["setting_objects"].items()}
    settings = baseline.settings | changes["settings"] | objects
    pinned = changes["settings"].keys() - identity.keys()

    def restore_changes() -> None:
        for name in sorted(pinned - baseline.pinned_settings):
            if settings[name] != baseline.settings[name]:
                warnings.warn(f"The run continues with its original {name}={settings[name]!r}.", stacklevel=2)
        baseline.pinned_settings |= pinned
        for name, value in settings.items():
            if not is_same_value(value, vars(model).get(name)) and name not in changes["unrestorable"]:
                setattr(model, name, copy_value(value))  # its descriptor updates the derived attributes
        _restore_layers(model, changes)

    return restore_changes


def _restore_buffer(module: th.nn.Module, name: str, stored: th.Tensor | None) -> None:
    buffer = getattr(module, name)
    if stored is not None and buffer is not None and buffer.shape == stored.shape:
        buffer.detach().copy_(stored)
    else:
        setattr(module, name, stored if stored is None or buffer is None else stored.to(buffer.device))


def _is_replaced(name: str, changes: dict[str, Any]) -> bool:
    """Whether the checkpoint's module or parameter ``name`` was replaced or added after the baseline."""
    return format_structure_key(("class", get_layer_path(name))) in changes["unrestorable"]


def _restore_layers(model: Any, changes: dict[str, Any]) -> None:
    networks = get_baseline(model).networks
    for name, module in list_modules(model.policy).items():
        is_replaced = networks.layer_types.get(name) is not type(module)
        attributes = {} if is_replaced else dict(networks.attributes[name])
        if is_replaced == _is_replaced(name, changes):  # otherwise the stored attributes belong to another class
            attributes |= changes["layer_attributes"].get(name, {})
        for key in attributes.keys() & vars(module)[BUFFER_TABLE].keys():
            _restore_buffer(module, key, attributes.pop(key))
        vars(module).update(copy_value(find_changed_values(vars(module), attributes)))
    requires_grad = networks.requires_grad | changes["requires_grad"]
    for name, parameter in list_parameters(model.policy).items():
        parameter.requires_grad_(requires_grad.get(name, parameter.requires_grad))
