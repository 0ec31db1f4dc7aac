"""Format 1's env state and attribute snapshots, as the current format. Pure functions of stored data."""

from collections.abc import Mapping
from typing import Any

PART, DECLARED, _EXTRA = ":part:", ":declared:", "extra_attributes"
_LAYER_NAMES = {
    "LeanVecEnv": "sequential_vec_env",
    "NatureAtari": "atari_2015",
    "Atari2013": "atari_2013",
    "EpisodicControlAtari": "episodic_control_atari",
    "RenderedPixels": "rendered_pixels",
    "Maze": "maze",
}
# Format 1's attribute -> the stored name, or None for an attribute that is no longer stored.
_ATARI_SETTINGS = (
    "frame_skip",
    "noop_max",
    "terminal_on_life_loss",
    "clip_reward",
    "sticky_actions",
    "blank_background",
)
_ATARI_FIELDS = {
    "_stack": "frame_stack",
    "_screens": "screens",
    "_held_action": "held_action",
    "_lives": "lives",
    "_between_lives": "is_between_lives",
    **{name: name for name in _ATARI_SETTINGS},
    **dict.fromkeys(["_actions", "max_frames", "stack_size"]),
}
_SCREENS_FIELDS = {
    "_kept": "screens",
    "_slot": "newest_index",
    "_palette": "palette",
    "_grey": "luminance",
    "_changed": "changed_rows",
    "_frame": "frame",
    **dict.fromkeys(["_taps", "_screen", "shape"]),
}
_MAZE_FIELDS = {
    "position": "position",
    "goal_reward": "goal_reward",
    "rows": "layout",
    "cells": "free_cells",
    "starts": "start_cells",
    "pixels": None,
}


def migrate_snapshot(trees: Mapping[str, Any]) -> dict[str, Any]:
    """Convert format 1's attribute snapshots, by root name, to a state for ``prepare_graph``."""
    return {"patches": dict(trees), "missed": [], "missed_roots": []}


def migrate_env_state(state: dict[str, Any]) -> dict[str, Any]:
    layers = state["layers"]
    return {
        "layers": [_LAYER_NAMES.get(layer["layer"], layer["layer"]) for layer in layers],
        "graph": migrate_snapshot({str(index): _migrate_layer(layer) for index, layer in enumerate(layers)}),
        "workers": [],
        "missed": state["missed"],
    }


def _rename_fields(attributes: dict[str, Any], names: Mapping[str, str | None]) -> dict[str, Any]:
    return {name: attributes[former] for former, name in names.items() if name and former in attributes} | {_EXTRA: {}}


def _migrate_layer(layer: dict[str, Any]) -> dict[str, Any]:
    """The package's classes are recognized by their attributes, since a user's subclass has another name."""
    attributes, simulator = dict(layer["attributes"]), layer["simulator"]
    if simulator is not None:
        attributes["ale" if isinstance(simulator, bytes) else "data"] = {PART: simulator}
    names: Mapping[str, str | None]
    if attributes.keys() >= {"_screens", "_between_lives"}:
        names = _ATARI_FIELDS
        attributes.setdefault("blank_background", False)  # early checkpoints predate the setting
        attributes["_screens"] = _rename_fields(attributes["_screens"][PART], _SCREENS_FIELDS)
    elif attributes.keys() >= _MAZE_FIELDS.keys():
        names = _MAZE_FIELDS
    else:
        return attributes
    undeclared = {name: value for name, value in attributes.items() if name not in names}
    return undeclared | {DECLARED: _rename_fields(attributes, names)}
