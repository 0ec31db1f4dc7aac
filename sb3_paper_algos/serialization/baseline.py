"""A model's settings and networks at the start of its first ``learn`` call. Later changes to them are state."""

import functools
from collections.abc import Callable
from typing import Any

from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.serialization.env_identity import EnvArguments
from sb3_paper_algos.serialization.env_layers import list_layer_names
from sb3_paper_algos.serialization.identity import describe_class, describe_setting, describe_value
from sb3_paper_algos.serialization.network_snapshot import NetworkSnapshot
from sb3_paper_algos.serialization.setting_values import copy_value
from sb3_paper_algos.serialization.stateful_schedules import StatefulSchedules
from sb3_paper_algos.settings import get_init_parameters, get_package_base_class
from sb3_paper_algos.stateful import get_stored_name

BASELINE_ATTRIBUTE = "_baseline"
# The constructor keywords that may differ between a checkpoint and the model that resumes it.
FREE_SETTINGS = frozenset(
    {"verbose", "tensorboard_log", "stats_window_size", "device", "ray_address", "vae_weights", "env", "policy"}
)

FIRST_ENV_PREFIX = "first env: "  # marks the identity entries of an env that `set_env` has replaced


class CallBoundary:
    """The parts of a run that only code can change, at the start or the end of a ``learn`` call.

    A script repeats the changes between its calls when it is run again, whereas those of a callback are lost.
    """

    def __init__(self, model: Any) -> None:
        self.env, self.env_layer_names = model.env, list_layer_names(model.env)
        self.networks = NetworkSnapshot(model)


class Baseline:
    """The baseline of one model, kept in its attribute. It becomes None in a copy or a pickle, as in SB3's ``save``.

    :ivar pinned_settings: Settings that a migrated checkpoint holds as state, and that the identity omits.
    :ivar initial_values: The descriptions that ``initial_values.get_initial_values`` returns.
    :ivar origins: The ``Origins`` of the model and of each callback, by name.
    :ivar reported: The changes that a warning has named.
    :ivar callbacks: The callbacks of the current ``learn`` call, by name.
    :ivar restore_changes: Applies the changes of the last restored checkpoint.
    :ivar call_start: The start of the latest ``learn`` call with a ``Checkpointer``; ``call_end`` is its end.
    :ivar script_structure: ``networks.structure`` with the changes that the script made between those calls.
    :ivar first_env_identity: The identity of the env in the first of those calls.
    """

    def __init__(self, model: Any) -> None:
        self.settings = copy_value(read_settings(model))
        self.networks = NetworkSnapshot(model)
        self._arguments = _read_arguments(model)
        self._algorithm = get_stored_name(type(model))
        aliases = {cls: alias for alias, cls in model.policy_aliases.items()}
        self._arguments["policy"] = aliases.get(model.policy_class, model.policy_class)
        self.env_arguments = EnvArguments(model.env)
        self.call_start: CallBoundary | None = None
        self.call_end: CallBoundary | None = None
        self.script_structure = dict(self.networks.structure)
        self.first_env_identity: dict[str, str] = {}
        self._is_env_replaced = False
        self.pinned_settings: set[str] = set()
        self.initial_values: dict[str, str] | None = None
        self.origins: dict[str, Any] = {}
        self.stateful_schedules: StatefulSchedules | None = None
        self.reported: set[str] = set()
        self.callbacks: dict[str, Any] = {}
        self.restore_changes: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def start_call(self, model: Any) -> None:
        """Record the start of a ``learn`` call, and the script's changes since the end of the previous call."""
        self.call_start, previous = CallBoundary(model), self.call_end
        self.first_env_identity = self.first_env_identity or self.env_arguments.identity
        if previous is not None:
            self._is_env_replaced |= previous.env is not model.env
            before, after = previous.networks.structure, self.call_start.networks.structure
            self.script_structure |= {
                key: after.get(key) for key in before | after if before.get(key) != after.get(key)
            }
        self.call_end = None

    def end_call(self, model: Any) -> None:
        self.call_end = CallBoundary(model)

    def get_replaced_env_identity(self) -> dict[str, str]:
        """Return ``first_env_identity`` with prefixed names if the script has replaced that env, else an empty dict."""
        identity = self.first_env_identity if self._is_env_replaced else {}
        return {FIRST_ENV_PREFIX + name: description for name, description in identity.items()}

    def get_identity(self) -> dict[str, str]:
        identity = {"algorithm": self._algorithm} | self.env_arguments.identity | self._model_identity
        return {name: description for name, description in identity.items() if name not in self.pinned_settings}

    @functools.cached_property
    def _model_identity(self) -> dict[str, str]:
        """Computed on first use, since it calls the schedules."""
        values = self._arguments | self.settings
        identity = {name: describe_setting(name, values[name]) for name in values}
        frozen_names = {name for name, is_trainable in self.networks.requires_grad.items() if not is_trainable}
        identity["set of frozen parameters"] = describe_value(frozen_names)
        for name, cls in self.networks.layer_types.items():
            if get_package_base_class(cls) is object:
                identity[f"layer {name}"] = describe_class(cls)
            # torch's layers store their constructor arguments as attributes
            if get_package_base_class(cls) is object and allow_list.get_public_name(cls):
                attributes = self.networks.attributes[name].items()
                identity |= {f"{name}.{key}": describe_value(value) for key, value in attributes if key[0] != "_"}
        return identity


def get_baseline(model: Any) -> Baseline:
    """Return the baseline of ``model``. The first call records it."""
    if vars(model).get(BASELINE_ATTRIBUTE) is None:
        setattr(model, BASELINE_ATTRIBUTE, Baseline(model))
    baseline = vars(model)[BASELINE_ATTRIBUTE]
    if baseline.env_arguments.env is not model.env:  # after `set_env`
        baseline.env_arguments = EnvArguments(model.env)
    return baseline


def read_settings(model: Any) -> dict[str, Any]:
    """Return the settings in assignment order: ``learning_rate`` resets the other rates, and a rate its schedule."""
    package_class = get_package_base_class(type(model))
    keywords = get_init_parameters(type(model) if package_class is object else package_class)
    names = ["learning_rate", *keywords, *(name for name in vars(model) if name.endswith("lr_schedule"))]
    excluded = FREE_SETTINGS | {"action_noise"}  # the noise has state of its own, and is restored as an object
    return {name: vars(model)[name] for name in names if name in vars(model) and name not in excluded}


def _read_arguments(model: Any) -> dict[str, Any]:
    """Return the constructor arguments, including those that a user's subclass adds and may keep under another name."""
    given, values = vars(model).get("_subclass_arguments", {}), {}
    for name, parameter in (
        get_init_parameters(get_package_base_class(type(model))) | get_init_parameters(type(model))
    ).items():
        if name not in FREE_SETTINGS and not name.startswith("_"):
            values[name] = vars(model).get(name, given.get(name, parameter.default))
    return copy_value(values)
