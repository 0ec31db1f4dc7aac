"""Conversion of a config's plain values into constructor arguments."""

import inspect
import re
from typing import Any

from stable_baselines3.common.utils import LinearSchedule

from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.settings import (
    NonNegativeFloat,
    get_init_parameters,
    get_package_base_class,
    validate_settings,
    validate_value,
)


def resolve_class_entries(
    entries: list[dict[Any, dict[str, Any]]] | None, trust: bool
) -> list[tuple[Any, dict[str, Any]]]:
    """Return the class and the keyword arguments of each wrapper or callback entry of a config."""
    pairs = [pair for entry in entries or [] for pair in entry.items()]
    return [
        (allow_list.resolve_name(name, trust) if isinstance(name, str) else name, dict(kwargs))
        for name, kwargs in pairs
    ]


def resolve_algorithm_kwargs(settings: dict[str, Any], trust: bool) -> dict[str, Any]:
    """Resolve class names to classes, and RL Zoo's ``lin_0.001`` to a schedule that decays linearly to 0."""
    kwargs = allow_list.resolve_classes(settings, trust)
    for key, value in kwargs.items():
        if key.endswith("learning_rate") and (schedule := re.fullmatch(r"(lin|const)_(.+)", str(value))):
            rate = validate_value(key, schedule[2], NonNegativeFloat)
            kwargs[key] = LinearSchedule(rate, 0.0, 1.0) if schedule[1] == "lin" else rate
        elif key == "train_freq" and isinstance(value, list):
            kwargs[key] = tuple(value)
        elif key == "policy_kwargs" and isinstance(value, dict) and isinstance(value.get("net_arch"), tuple):
            kwargs[key] = value | {"net_arch": list(value["net_arch"])}  # SB3's TD3 rejects a tuple
    return kwargs


def validate_kwargs(target: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Apply ``validate_settings``. For an external class, infer scalar types from its annotations and defaults."""
    if not inspect.isclass(target):
        return kwargs
    kwargs = validate_settings(target, kwargs)
    if get_package_base_class(target) is object:
        for key, parameter in get_init_parameters(target).items():
            if key in kwargs and parameter.annotation in (int, float, bool):
                kwargs[key] = validate_value(key, kwargs[key], parameter.annotation)
            elif key in kwargs and type(parameter.default) in (int, float) and isinstance(kwargs[key], str | float):
                kwargs[key] = validate_value(key, kwargs[key], type(parameter.default) | float)
    return kwargs
