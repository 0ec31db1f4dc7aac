"""How ``load`` applies the caller's settings and ``custom_objects`` to the content of a model file."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from sb3_paper_algos import setting_conflicts
from sb3_paper_algos.errors import SettingError, format_unknown_name
from sb3_paper_algos.serialization.allow_list import resolve_classes
from sb3_paper_algos.serialization.setting_values import is_same_value
from sb3_paper_algos.settings import get_init_parameters, get_package_base_class, validate_settings

# Scripts and RL Zoo pass these to every algorithm's `load`, to avoid unpickling what SB3's own classes store.
_CONVENTIONAL_OBJECTS = ("learning_rate", "clip_range", "clip_range_vf", "exploration_schedule")
_NOT_SETTINGS = ("env", "device", "_init_setup_model")


def split_overrides(
    cls: type, kwargs: Mapping[str, Any], custom_objects: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the validated settings among ``kwargs`` and ``custom_objects``, and the other objects by attribute."""
    keywords = get_init_parameters(cls).keys() | get_init_parameters(get_package_base_class(cls)).keys()
    objects = {"policy" if name == "policy_class" else name: value for name, value in custom_objects.items()}
    for name in _NOT_SETTINGS:
        if name in kwargs or name in objects:
            raise SettingError(f"{name} is not a stored setting; `load` takes env and device as its own arguments")
    if (schedule := objects.pop("lr_schedule", None)) is not None:
        rate = kwargs.get("learning_rate", objects.setdefault("learning_rate", schedule))
        if _get_initial_rate(rate) != _get_initial_rate(schedule):
            raise SettingError("lr_schedule in custom_objects contradicts learning_rate; give only one of them")
    given = {name: objects.pop(name) for name in list(objects) if name in keywords}
    settings = validate_settings(
        get_package_base_class(cls),
        {name: value for name, value in given.items() if name in get_init_parameters(get_package_base_class(cls))},
    )
    settings = given | settings
    for name, value in validate_settings(cls, kwargs).items():
        if name in settings and settings[name] is not value and settings[name] != value:
            raise SettingError(f"{name} is {value!r} as a keyword and {settings[name]!r} in custom_objects")
        settings[name] = value
    return settings, objects


def _get_initial_rate(rate: Callable[[float], float] | float) -> float:
    return rate(1.0) if callable(rate) else rate


def apply_overrides(
    cls: Any, stored: dict[str, Any], changes: dict[str, Any], objects: dict[str, Any]
) -> dict[str, Any]:
    """Merge the results of ``split_overrides`` into ``stored``. Rejects an override that would have no effect."""
    for name in objects.keys() - stored.keys():
        if name not in _CONVENTIONAL_OBJECTS:
            raise SettingError(format_unknown_name("key in custom_objects:", name, [*stored, "lr_schedule"]))
        if name == "exploration_schedule":
            warnings.warn(f"{cls.__name__} has no exploration_schedule; change its exploration settings.", stacklevel=3)
    for name in cls.initial_settings:
        if changes.get(name) not in (None, stored.get(name)):
            raise SettingError(f"{name} has no effect in `load`, where the file gives the weights")
    superseded = {other for name in changes for other in cls.conflicting_settings.get(name, ())}
    attributes = {name: value for name, value in stored.items() if name not in superseded} | changes
    attributes |= {name: value for name, value in objects.items() if name in stored}
    if "policy" in changes:
        attributes["policy_class"] = attributes.pop("policy")
    if "policy_kwargs" in changes:
        attributes["policy_kwargs"] = _merge_policy_kwargs(stored.get("policy_kwargs", {}), changes["policy_kwargs"])
    if "replay_buffer_kwargs" in changes:
        attributes["replay_buffer_kwargs"] = changes["replay_buffer_kwargs"] or {}
    changed = {name: value for name, value in changes.items() if not is_same_value(stored.get(name), value)}
    values = attributes | {"policy": attributes.get("policy_class")}
    setting_conflicts.check_settings_used(
        cls.__name__, get_init_parameters(get_package_base_class(cls)), changed, values
    )
    return attributes


def check_attributes_exist(model: Any, changes: Mapping[str, Any]) -> None:
    """Raise ``SettingError`` if a setting in ``changes`` has no attribute of its name for ``load`` to assign."""
    for name in changes.keys() - {"policy"}:
        if not hasattr(model, name):
            raise SettingError(f"`load` cannot change {name}: {type(model).__name__} has no attribute of that name")


def _merge_policy_kwargs(stored: Mapping[str, Any], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Merge ``given`` into ``stored``, dropping the kwargs of a replaced class. A class left pickled is None."""
    given = given or {}
    old, new = resolve_classes(dict(stored)), resolve_classes(dict(given))
    replaced = [key for key in new if key.endswith("_class") and (old.get(key, ...) or new[key]) is not new[key]]
    dropped = [key.replace("_class", "_kwargs") for key in replaced]
    return {key: value for key, value in stored.items() if key not in dropped} | dict(given)


def adapt_optimizer_states(stored: dict[str, Any], built: dict[str, Any]) -> None:
    """Copy the hyperparameters of ``built`` into ``stored``. An optimizer of another class gets an empty state."""
    for name in stored.keys() & built.keys():
        groups = list(zip(stored[name].get("param_groups", []), built[name].get("param_groups", []), strict=False))
        if any(old.keys() - {"initial_lr"} != new.keys() - {"initial_lr"} for old, new in groups):
            stored[name] = built[name]
            continue
        for old, new in groups:
            old |= {key: value for key, value in new.items() if key not in ("params", "step")}
