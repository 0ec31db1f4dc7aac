"""Models, replay buffers and checkpoints of format 1."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from sb3_paper_algos.serialization.identity import describe_value
from sb3_paper_algos.serialization.json_codec import KIND_KEY
from sb3_paper_algos.serialization.migrations import format_1_names as names
from sb3_paper_algos.serialization.migrations.format_1_configs import FORMER_DDPG_DEFAULTS, pin_former_defaults
from sb3_paper_algos.serialization.migrations.format_1_envs import DECLARED, PART, migrate_env_state, migrate_snapshot
from sb3_paper_algos.stateful import EXTRA_ATTRIBUTES_KEY, NOT_STORED

_NOT_PINNED = {"action_noise", "train_freq", "verbose", "tensorboard_log", "stats_window_size", "vae_weights"}
_ADAM_KEYS = {"params", "lr", "betas", "eps", "weight_decay", "step"}


def _pop_fields(stored: dict[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    """Remove the attributes in ``renames`` from ``stored``, and return them under their new names."""
    return {name: stored.pop(attribute, NOT_STORED) for attribute, name in renames.items()}


def _rename_fields(stored: dict[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    return {name: stored[attribute] for attribute, name in renames.items()} | {EXTRA_ATTRIBUTES_KEY: {}}


def _convert_normalizer_state(state: dict[str, Any] | None) -> dict[str, Any]:
    """Convert ``normalizer_state``, which covers only the outermost ``VecNormalize``, to incomplete transforms."""
    if not state or not state["norm_obs"]:
        return {"is_complete": False, "layers": []}

    def read_moment(node: dict[str, Any], name: str) -> Any:
        return node[name] if state["norm_obs_keys"] is None else {key: moments[name] for key, moments in node.items()}

    layer = {
        "kind": "vec_normalize",
        "input_shape": None,
        "output_shape": None,
        "arguments": {name: state[name] for name in ("clip_obs", "epsilon", "norm_obs_keys")},
        "statistics": {name: read_moment(state["obs_rms"], name) for name in ("mean", "var")},
    }
    return {"is_complete": False, "layers": [layer]}


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and PART in value


def _unwrap_parts(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return _unwrap_parts(tree[PART]) if PART in tree else {key: _unwrap_parts(item) for key, item in tree.items()}


def _migrate_parameters(parameters: dict[str, Any]) -> None:
    for state_dict in parameters.values():
        for group in state_dict.get("param_groups", []):
            if group.keys() == _ADAM_KEYS:  # written before the keyword existed
                group["decoupled_weight_decay"] = False


def _is_package_replay(state: dict[str, Any]) -> bool:
    return {"shape", "position", "columns", "stores"} <= state.keys()


def _migrate_replay(state: dict[str, Any]) -> dict[str, Any]:
    state = dict(state)
    fields = dict(zip(("capacity", "n_envs", "observation_space", "action_space"), state.pop("shape"), strict=True))
    for name in ("observation_space", "action_space"):
        if isinstance(fields[name], spaces.Discrete | spaces.Dict):  # decoded without a Discrete's dtype
            fields[name] = NOT_STORED
    fields |= zip(("position", "is_full", "has_discontinuity"), state.pop("position"), strict=True)
    fields["columns"] = _pop_fields(state.pop("columns"), names.REPLAY_COLUMNS)
    fields["observation_stores"] = {
        key: _rename_fields(store, {"sides": "observations"} if "sides" in store else names.FRAME_STORE_FIELDS)
        for key, store in state.pop("stores").items()
    }
    return fields | {"generator": NOT_STORED, EXTRA_ATTRIBUTES_KEY: state}


# Archives. Their data is still encoded, so that `load` can replace a pickled value without unpickling it.


def migrate_archive(data: dict[str, Any], content: str, parameters: dict[str, Any]) -> dict[str, Any]:
    _migrate_parameters(parameters)
    data = _migrate_encoded(data)
    if content == "VAE":
        return {"fields": data}
    if content not in names.FAMILIES:
        return {"replay": _migrate_replay_object(data["replay"])}
    family = names.FAMILIES[content]
    if family is names.DDPG:
        data = FORMER_DDPG_DEFAULTS | data
    if "normalizer_state" in data:
        data["normalizer_state"] = _convert_normalizer_state(_unwrap_parts(data["normalizer_state"]))
    pin_former_defaults(data.get("origin", {}).get("block", {}))
    settings = {name: data.pop(name, NOT_STORED) for name in family.list_settings()}
    fields = _pop_fields(data, names.COMMON_FIELDS | names.MODEL_FILE_FIELDS | family.fields)
    return {
        "settings": settings,
        "fields": fields,
        EXTRA_ATTRIBUTES_KEY: data,
        "torch_variables": {},
        "layer_changes": {"layers": {}, "requires_grad": {}, "unrestorable": []},
        "excluded": [],
    }


def _migrate_encoded(tree: Any) -> Any:
    match tree:
        case list():
            return [_migrate_encoded(item) for item in tree]
        case {":kind:": "record", "value": [{"value": "sb3_paper_algos.OUNoise"} as cls, attributes]}:
            return {KIND_KEY: "record", "value": [cls, _rename_fields(attributes, names.OU_NOISE_FIELDS)]}
        case {":kind:": "space", "value": ["Discrete", {"n": {"value": [dtype, _]}} as fields]}:
            return {KIND_KEY: "space", "value": ["Discrete", fields | {"dtype": dtype}]}  # only `n` kept the dtype
        case dict():
            return {key: _migrate_encoded(item) for key, item in tree.items()}
    return tree


# Checkpoints, which are decoded.


def migrate_checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    if _is_package_replay(state):
        return _migrate_replay(state)
    _migrate_parameters(state["parameters"])
    attributes, family = state.pop("attributes"), None
    if "generators" in attributes:  # SB3's own algorithms have none
        present = attributes.keys() | state["identity"].keys()
        family = next(
            candidate for candidate in names.FAMILIES.values() if present.issuperset(candidate.markers.split())
        )
    identity, pinned = _migrate_identity(state["identity"], family)
    # The settings that a subclass's constructor does not take were stored as attributes.
    settings = {*(family.list_settings() if family else ())} - _NOT_PINNED
    stored = {name: attributes[name] for name in settings & attributes.keys() if not name.endswith("_kwargs")}
    pinned |= {
        name: value for name, value in stored.items() if not _is_part(value)
    }  # a schedule was stored as fields only
    return state | {
        "identity": identity,
        "changes": {"settings": pinned, "setting_objects": {}, "layer_attributes": {}, "requires_grad": {}}
        | {"optimizer_classes": {}, "unrestorable": [] if "action_noise" in attributes else ["action_noise"]},
        "model": _migrate_model(attributes, family),
        "replay": state["replay"] and _migrate_replay_object(state["replay"]),
        "env": migrate_env_state(state["env"]),
        "callbacks": _migrate_callbacks(state["callbacks"]),
        "checkpointer": None,
    }


def _migrate_identity(stored: dict[str, Any], family: names.Family | None) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the identity, and the settings at a former default, which override the values of the resuming script."""
    former = FORMER_DDPG_DEFAULTS if family is names.DDPG else {}
    pinned = {name: value for name, value in former.items() if stored.get(name, value) == value}
    # Format 1 also stored None for a keyword that has no attribute of its name.
    known = ["env", "seed", *(family.list_settings() if family else [])]
    compared = [name for name, value in stored.items() if name not in pinned and (value is not None or name in known)]
    return {name: describe_value(stored[name]) for name in compared} | {"algorithm": stored["algorithm"]}, pinned


def _create_object_state(fields: dict[str, Any] | None, snapshot: Any) -> dict[str, Any]:
    return {"fields": fields, "attributes": migrate_snapshot({"root": snapshot}), "externals": []}


def _migrate_replay_object(state: dict[str, Any]) -> dict[str, Any]:
    if not _is_package_replay(state):
        return _create_object_state(None, state)
    fields = _migrate_replay(state)
    return _create_object_state(fields | {EXTRA_ATTRIBUTES_KEY: {}}, fields[EXTRA_ATTRIBUTES_KEY])


def _migrate_model(attributes: dict[str, Any], family: names.Family | None) -> dict[str, Any]:
    if family is None:
        return _create_object_state(None, attributes)
    fields = _pop_fields(attributes, names.COMMON_FIELDS | family.fields | family.checkpoint_fields)
    fields = {name: _migrate_member(name, value) for name, value in fields.items()}
    match attributes.get("action_noise"):  # format 1 omits a value that it cannot read, such as a user's noise
        case {":part:": dict(noise)} if noise.keys() == names.OU_NOISE_FIELDS.keys():
            attributes["action_noise"] = {PART: {DECLARED: _rename_fields(noise, names.OU_NOISE_FIELDS)}}
    return _create_object_state(fields | {EXTRA_ATTRIBUTES_KEY: {}}, attributes)


def _migrate_member(name: str, value: Any) -> Any:
    if not _is_part(value):
        return value
    match name, value[PART]:
        case "held_out_states", {"obs": observations}:
            return {"observations": observations, EXTRA_ATTRIBUTES_KEY: {}}
        case "outlier_filter", state:
            return _rename_fields(state, names.OUTLIER_FILTER_FIELDS)
        case "neighbor_caches", caches:
            return [_rename_fields(cache[PART], names.NEIGHBOR_CACHE_FIELDS) for cache in caches.values()]
        case "vae_pretraining", state:
            return _rename_fields(state, names.PRETRAINING_FIELDS)
        case "rollout", {"steps": arrays, "rewards": rewards}:
            return {
                "arrays": dict(zip(names.ROLLOUT_ARRAYS, arrays, strict=True)),
                "rewards": rewards,
                EXTRA_ATTRIBUTES_KEY: {},
            }
        case "generators", generators:
            return generators
    return NOT_STORED  # format 1 could not restore it either, as with an episode info that holds a user's object


def _migrate_callbacks(stored: dict[str, list[Any]]) -> dict[str, Any]:
    migrated = {}
    for kind in stored.keys() - {"ProgressBar", "RewardChange", "Subgoals"}:  # these have no state
        for index, callback in enumerate(stored[kind]):
            if kind == "PeriodicEvaluation":
                state = _create_object_state({"history": callback["attributes"], EXTRA_ATTRIBUTES_KEY: {}}, {})
            else:
                state = _create_object_state(None, callback["attributes"])
            migrated[f"{kind} {index}"] = {
                "state": state,
                "env": callback["env"] and migrate_env_state(callback["env"]),
            }
    return migrated
