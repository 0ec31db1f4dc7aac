"""Merging overrides into a config."""

from collections.abc import Iterable, Mapping
from typing import Any

from sb3_paper_algos.capabilities import get_class_capabilities
from sb3_paper_algos.errors import SettingError


def copy_containers(value: Any) -> Any:
    """Copy nested dicts and lists, without copying the other objects in them."""
    if type(value) is dict:
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if type(value) is list else value


def combine_overrides(pairs: Iterable[tuple[str, Any]], prefix: str = "") -> dict[str, Any]:
    """Merge pairs with repeated keys into one nested mapping. Different values for one setting are an error."""
    combined: dict[str, Any] = {}
    for key, value in pairs:
        previous = combined.get(key, value)
        if key in combined and isinstance(previous, dict) and isinstance(value, dict):
            value = combine_overrides([*previous.items(), *value.items()], f"{prefix}{key}.")
        elif previous is not value and previous != value:
            raise SettingError(f"{prefix}{key} is given twice, as {previous!r} and as {value!r}")
        combined[key] = value
    return combined


def nest_dotted_key(key: str, value: Any) -> tuple[str, Any]:
    """Convert ``("a.b", 1)`` to ``("a", {"b": 1})``."""
    head, *path = key.split(".")
    for segment in reversed(path):
        value = {segment: value}
    return head, value


def merge_value(old: Any, new: Any) -> Any:
    """Merge ``new`` into ``old`` recursively if both are mappings; otherwise return ``new``."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    # Replacing `x_class` discards the `x_kwargs` of the previous class.
    replaced_class_keys = [key for key in new if str(key).endswith("_class") and new[key] != old.get(key)]
    discarded_keys = [key.replace("_class", "_kwargs") for key in replaced_class_keys]
    retained = {key: value for key, value in old.items() if key not in discarded_keys}
    return retained | {key: merge_value(retained.get(key), value) for key, value in new.items()}


def find_superseded(cls: type, overrides: Mapping[str, Any]) -> set[str]:
    """Return the config keys that would take precedence over ``overrides`` and must therefore be removed."""
    conflicts = get_class_capabilities(cls).conflicting_settings | {
        "action_noise": ("noise_type", "noise_std"),
        "noise_type": ("action_noise",),
    }
    superseded = {name for key in overrides for name in conflicts.get(key, ())}
    if "noise_type" in overrides and overrides["noise_type"] is None:
        superseded = (superseded - {"action_noise"}) | {"noise_std"}
    return superseded - overrides.keys()
