"""A model's attributes as the sections of its archive: settings, declared fields and a user's extra attributes."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch as th

from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.serialization.archive import Archive, PathOrStream, read_archive, write_archive
from sb3_paper_algos.serialization.layer_changes import capture_layer_changes
from sb3_paper_algos.serialization.network_snapshot import strip_compiled_name
from sb3_paper_algos.serialization.observation_transforms import Transforms
from sb3_paper_algos.settings import (
    PositiveInt,
    get_init_parameters,
    get_package_base_class,
    validate_settings,
    validate_value,
)
from sb3_paper_algos.stateful import (
    EXTRA_ATTRIBUTES_KEY,
    NOT_STORED,
    check_field_names,
    get_saved_fields,
    get_transient_attributes,
)

# Keywords without an attribute of their name, and those that depend on the machine. A file must not name a cluster.
_UNSAVED_KEYWORDS = frozenset(
    {"policy", "env", "device", "_init_setup_model", "ray_address"}
    | {"support_multi_env", "monitor_wrapper", "sde_support", "supported_action_spaces"}  # of SB3's base class
)
_SECTIONS = ("settings", "fields", EXTRA_ATTRIBUTES_KEY, "torch_variables", "layer_changes", "excluded")


class StoredModel(NamedTuple):
    attributes: dict[str, Any]
    parameters: dict[str, Any]
    torch_variables: dict[str, th.Tensor]
    layer_changes: dict[str, Any]
    system_info: str


def get_keywords(cls: type) -> set[str]:
    """Return the names of the settings in a file of ``cls``. A user's subclass stores its own as extra attributes."""
    return get_init_parameters(get_package_base_class(cls)).keys() - _UNSAVED_KEYWORDS


def get_checkpoint_only(cls: type) -> set[str]:
    return get_transient_attributes(cls, "checkpoint_only")


def get_fields(cls: type) -> dict[str, str]:
    """Return the mapping from stored name to attribute name for a model file of ``cls``."""
    fields = get_saved_fields(cls) | get_saved_fields(cls, "model_file_fields")
    return {name: attribute for name, attribute in fields.items() if attribute not in get_checkpoint_only(cls)}


def write_model(model: Any, target: PathOrStream, attributes: Mapping[str, Any]) -> None:
    remaining, keywords, fields = dict(attributes), sorted(get_keywords(type(model))), get_fields(type(model))
    variables = {name: attrgetter(name)(model) for name in model._get_torch_save_params()[1]}
    data = {
        "excluded": [name for name in keywords if name not in remaining]
        + [name for name, attribute in fields.items() if attribute not in remaining],
        "settings": {name: remaining.pop(name) for name in keywords if name in remaining},
        "fields": {name: remaining.pop(attribute) for name, attribute in fields.items() if attribute in remaining},
        EXTRA_ATTRIBUTES_KEY: remaining,
        "torch_variables": {name: tensor for name, tensor in variables.items() if tensor is not None},
        "layer_changes": capture_layer_changes(model),
    }
    parameters = {name: _strip_compiled_keys(state_dict) for name, state_dict in model.get_parameters().items()}
    write_archive(target, Archive(model.stored_name, data, parameters))


def _strip_compiled_keys(state_dict: dict[str, Any]) -> dict[str, Any]:
    """``load`` builds uncompiled networks. A dict without such keys is kept, with torch's ``_metadata``."""
    renamed = {strip_compiled_name(key): value for key, value in state_dict.items()}
    return state_dict if renamed.keys() == state_dict.keys() else renamed


def read_parameters(source: PathOrStream) -> tuple[dict[str, Any], Transforms | None]:
    """Return the state dicts of a model file, and the observation transforms that they were trained with, if stored."""
    archive = read_archive(source, only=["observation_transforms"])
    transforms = archive.data.get("fields", {}).get("observation_transforms", NOT_STORED)
    return archive.parameters, None if transforms is NOT_STORED else transforms


def read_model(cls: Any, source: PathOrStream, trust: bool, overrides: Mapping[str, Any]) -> StoredModel:
    """Read and validate a model file. Stored values whose names are in ``overrides`` are not unpickled."""
    fields = get_fields(cls)
    skipped_pickles: list[tuple[str, ...]] = [
        (section, name)
        for name in overrides
        if name != "policy_kwargs"
        for section in ("settings", EXTRA_ATTRIBUTES_KEY)
    ]
    skipped_pickles += [("settings", "policy_kwargs", key) for key in overrides.get("policy_kwargs") or ()]
    skipped_pickles += [("fields", name) for name, attribute in fields.items() if overrides.keys() & {name, attribute}]
    archive = read_archive(source, trust, skipped_pickles)
    if archive.content != cls.stored_name:
        raise InputError(f"{source} holds a {archive.content}, not a {cls.stored_name}")
    with prefix_errors(source):
        check_field_names(data := archive.data, _SECTIONS)
        for section, expected in (("settings", sorted(get_keywords(cls))), ("fields", fields)):
            with prefix_errors(section):
                check_field_names(data[section], [name for name in expected if name not in data["excluded"]])
        settings = {name: value for name, value in data["settings"].items() if value is not NOT_STORED}
        settings |= validate_settings(
            get_package_base_class(cls), {name: value for name, value in settings.items() if name not in overrides}
        )
        attributes = {fields[name]: value for name, value in data["fields"].items() if value is not NOT_STORED}
        validate_value("n_envs", attributes.get("n_envs", 1), PositiveInt)
    # `save(include=...)` can store transient attributes. An untrusted file must not set them: some are paths.
    ignored = {"ray_address", "device", *(() if trust else get_transient_attributes(cls))}
    extra = {name: value for name, value in data[EXTRA_ATTRIBUTES_KEY].items() if name not in ignored}
    return StoredModel(
        extra | attributes | settings,
        archive.parameters,
        data["torch_variables"],
        data["layer_changes"],
        archive.system_info,
    )
