"""The section of a model file that holds the changes made to the policy's layers since ``_setup_model`` built them."""

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch as th

from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.kernels.torch_internals import BUFFER_TABLE, PARAMETER_TABLE, SUBMODULE_TABLE
from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.serialization.identity import describe_class
from sb3_paper_algos.serialization.network_snapshot import (
    MODULE_INTERNALS,
    NetworkSnapshot,
    format_structure_key,
    get_layer_path,
    list_modules,
    list_parameters,
)
from sb3_paper_algos.serialization.setting_values import find_changed_values
from sb3_paper_algos.stateful import check_field_names, is_plain_data

BUILT_LAYERS_ATTRIBUTE = "_built_layers"
_FIELDS = ("layers", "requires_grad", "unrestorable")
_LAYER_FIELDS = ("built_class", "built_attributes", "new_class", "attributes")


def record_layers_after(setup_model: Callable[..., None]) -> Callable[..., None]:
    """Wrap a ``_setup_model`` method so that it records the layers, which ``load`` would build identically."""

    @functools.wraps(setup_model)
    def setup_and_record(model: Any, *args: Any, **kwargs: Any) -> None:
        setup_model(model, *args, **kwargs)
        if "policy" in vars(model):
            vars(model)[BUILT_LAYERS_ATTRIBUTE] = NetworkSnapshot(model)

    return setup_and_record


def capture_layer_changes(model: Any) -> dict[str, Any]:
    """Return the section as plain data. Warns about the changes that it cannot hold."""
    current, modules = NetworkSnapshot(model), list_modules(model.policy)
    built: NetworkSnapshot = vars(model).get(BUILT_LAYERS_ATTRIBUTE, current)
    # An optimizer that a subclass creates after `_setup_model` has no recorded structure to compare with.
    unrestorable = [
        (aspect, path)
        for aspect, path in built.find_structure_changes(current)
        if path.startswith("policy.") or ("class", path) in built.structure
    ]
    layers = {}
    for name, attributes in built.find_attribute_changes(current).items():
        built_type = built.layer_types.get(name)
        is_replaced = built_type is not current.layer_types[name]
        if is_replaced and _is_rebuildable(name, modules[name], built, current):
            unrestorable.remove(("class", get_layer_path(name)))
        elif is_replaced or not attributes:
            continue
        layers[name] = {
            "built_class": built_type and describe_class(built_type),
            "built_attributes": {
                key: value for key, value in built.attributes.get(name, {}).items() if key in attributes
            },
            "new_class": describe_class(type(modules[name])) if is_replaced else None,
            "attributes": attributes,
        }
    descriptions = list(map(format_structure_key, unrestorable))
    if descriptions:
        warnings.warn(
            f"A model file cannot hold the change of {', '.join(descriptions)}, so `load` will build another model or "
            "reject the file. Make the change in `_setup_model` of a subclass, or through policy_kwargs.",
            stacklevel=4,
        )
    requires_grad = find_changed_values(built.requires_grad, current.requires_grad)
    return {"layers": layers, "requires_grad": requires_grad, "unrestorable": descriptions}


def _is_rebuildable(name: str, layer: th.nn.Module, built: NetworkSnapshot, current: NetworkSnapshot) -> bool:
    """Whether the class name and the plain attributes of a replaced or appended ``layer`` describe it completely."""
    parent_name, path = name.rpartition(".")[0], get_layer_path(name)
    return (
        allow_list.get_public_name(type(layer)) is not None
        and not any(vars(layer)[table] for table in (PARAMETER_TABLE, BUFFER_TABLE, SUBMODULE_TABLE))
        and vars(layer).keys() - MODULE_INTERNALS == current.attributes[name].keys()
        and ("hooks", path) not in current.structure
        and built.layer_types.get(parent_name) is current.layer_types[parent_name]
        and not any(member_path.startswith(f"{path}.") for _, member_path in built.structure)
    )


def apply_layer_changes(model: Any, changes: Any, overridden_settings: Collection[str]) -> None:
    """Apply a result of ``capture_layer_changes`` to a newly built ``model``. Warns about what it omits.

    :param overridden_settings: The settings that the caller of ``load`` gave. They take precedence over ``changes``.
    """
    with prefix_errors("layer_changes"):
        check_field_names(changes, _FIELDS)
        if not is_plain_data(changes):
            raise InputError("the section holds objects; expected plain data")
        try:
            omitted = [*changes["unrestorable"], *_apply_layers(model, changes["layers"], overridden_settings)]
            for name, parameter in list_parameters(model.policy).items():
                parameter.requires_grad_(changes["requires_grad"].get(name, parameter.requires_grad))
            description = ", ".join(omitted)
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(f"damaged ({error!r})") from error
    if description:
        warnings.warn(f"The loaded model differs from the saved one in {description}.", stacklevel=3)


def _apply_layers(model: Any, layers: dict[str, Any], overridden_settings: Collection[str]) -> list[str]:
    """Return the descriptions of the changes that do not match the layers of ``model``."""
    modules, omitted = list_modules(model.policy), []
    has_new_policy_kwargs = "policy_kwargs" in overridden_settings
    for name, change in layers.items():
        check_field_names(change, _LAYER_FIELDS)
        layer, attributes = modules.get(name), change["attributes"]
        if change["built_class"] != (None if layer is None else describe_class(type(layer))):
            if not has_new_policy_kwargs:
                omitted.append(format_structure_key(("class", get_layer_path(name))))
            continue
        if change["new_class"] is not None:
            parent_name, _, child_name = name.rpartition(".")
            layer = _create_empty_layer(change["new_class"]).train(modules[parent_name].training)
            modules[parent_name].add_module(child_name, layer)
        else:
            rebuilt = find_changed_values(vars(layer), change["built_attributes"]) if has_new_policy_kwargs else {}
            # A setting reaches the layers under the end of its name, as `batch_norm_momentum` does.
            attributes = {
                key: value
                for key, value in attributes.items()
                if key not in rebuilt and not any(f"_{setting}".endswith(f"_{key}") for setting in overridden_settings)
            }
        for key, value in attributes.items():
            if key in MODULE_INTERNALS or (key not in vars(layer) and not is_plain_data(getattr(layer, key, None))):
                omitted.append(f"{get_layer_path(name)}.{key}")  # it would shadow a method, a parameter or a child
            else:
                vars(layer)[key] = value
    return omitted


def _create_empty_layer(class_name: str) -> th.nn.Module:
    """Create an instance of an allow-listed module class without calling its constructor."""
    cls = allow_list.resolve_name(class_name)
    if not issubclass(cls, th.nn.Module):
        raise InputError(f"new_class={class_name!r} is invalid; expected a subclass of torch.nn.Module")
    layer = object.__new__(cls)
    th.nn.Module.__init__(layer)
    return layer
