"""``RunConfig``: one validated block of a config, with the user's overrides applied."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gymnasium.envs.registration import EnvSpec

from sb3_paper_algos import setting_conflicts
from sb3_paper_algos.capabilities import get_class_capabilities
from sb3_paper_algos.envs import registration
from sb3_paper_algos.errors import InputError, SettingError, format_unknown_name, prefix_errors
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.expressions import parse_expression
from sb3_paper_algos.presets.kwargs_resolution import resolve_algorithm_kwargs, resolve_class_entries, validate_kwargs
from sb3_paper_algos.presets.merging import (
    combine_overrides,
    copy_containers,
    find_superseded,
    merge_value,
    nest_dotted_key,
)
from sb3_paper_algos.presets.paper_block import parse_paper_block
from sb3_paper_algos.presets.yaml_loader import read_yaml
from sb3_paper_algos.serialization import migrations
from sb3_paper_algos.setting_limits import check_setting_sizes
from sb3_paper_algos.settings import (
    NonNegativeFloat,
    PositiveInt,
    UnitFloat,
    get_init_parameters,
    get_package_base_class,
    validate_value,
)

NOTES_BLOCK = "paper"  # a top-level key that is not an env id, so RL Zoo never selects it
ENV_KEYS = {
    "n_envs": PositiveInt,
    "normalize": bool | dict[str, Any],
    "frame_stack": PositiveInt | None,
    "env_wrapper": Any,
    "vec_env_wrapper": Any,
    "env_kwargs": dict[str, Any] | None,
    "monitor_kwargs": dict[Literal["info_keywords", "reset_keywords", "allow_early_resets"], Any] | None,
}
RUNNER_KEYS = ENV_KEYS | {
    "n_timesteps": PositiveInt,
    "policy": str | type[object],
    "callback": Any,
    "noise_type": Literal["normal", "ornstein-uhlenbeck"] | None,
    "noise_std": NonNegativeFloat | None,
}
_PROTOCOL_KEYS = {
    "epsilon": UnitFloat,
    "episodes": PositiveInt,
    "interval_steps": PositiveInt,
    "interval_episodes": PositiveInt,
    "sampled": bool,
}
_DEFAULT_PROTOCOL = {"epsilon": 0.0, "episodes": 20, "interval_steps": 25_000, "interval_episodes": 5}


@dataclass
class RunConfig:
    """The settings from which one run's model and envs are built.

    :param source: The name of the file or preset, for messages.
    :param block: The key of the selected block: an env id, ``atari`` or ``default``.
    :param config: The block's content, with RL Zoo's keys. Classes in it may still be names.
    :param protocol: The evaluation protocol's settings.
    :param trust: Whether names outside the allow-list may be imported.
    :param is_shipped: Whether the block is one of this package's presets.
    :param is_stored: Whether the block is that of a stored run, in which unused settings are kept.
    :param overridden: The top-level keys that overrides have set.
    """

    algo: str
    env_id: str
    source: str
    block: str
    config: dict[str, Any]
    protocol: dict[str, Any]
    preset: str | None = None
    trust: bool = False
    notes: list[str] = field(default_factory=list)
    is_shipped: bool = False
    is_stored: bool = False
    overridden: frozenset[str] = frozenset()

    @property
    def infers_policy(self) -> bool:
        """Whether ``policy`` is inferred: it is absent, or is the placeholder of a shipped ``default`` block."""
        is_placeholder = self.is_shipped and self.block == "default" and "policy" not in self.overridden
        return "policy" not in self.config or (is_placeholder and self.config["policy"] == "MlpPolicy")

    @property
    def settings(self) -> dict[str, Any]:
        """The config entries that are passed to the algorithm's constructor."""
        return {key: value for key, value in self.config.items() if key not in RUNNER_KEYS}

    @property
    def location(self) -> str:
        return f"{self.source}, block {self.block!r}"

    def load_block(self, block: Any, stored: bool = False) -> None:
        """Normalize and validate ``block``, and assign it to ``config``."""
        settings = validate_value("the block", block, dict[str, Any])
        self.config = {key: _normalize_value(key, copy_containers(value)) for key, value in settings.items()}
        self.is_stored = stored
        self.validate_config()
        self._pin_changed_defaults()

    def with_overrides(self, overrides: Mapping[str, Any]) -> RunConfig:
        """Return a copy with ``overrides``, which may include dotted keys and settings of this package's wrapper."""
        run_config = self._merge_overrides(nest_overrides(overrides))
        if not self.is_stored:
            for key in setting_conflicts.find_removable_keys(run_config._parameters, run_config._resolve_values()):
                run_config.config.pop(key, None)
        return run_config

    def apply_overrides(self, *sources: Mapping[str, Any], varying: Collection[str] = ()) -> RunConfig:
        """Like ``with_overrides``, but reject an override that has no effect. Use it for user input.

        :param varying: Settings that a search will change afterward.
        """
        overrides = nest_overrides(*sources)
        self._merge_overrides(overrides).check_settings_used(overrides, varying)
        return self.with_overrides(overrides)

    def _merge_overrides(self, overrides: dict[str, Any]) -> RunConfig:
        run_config = copy.copy(self)
        superseded = find_superseded(registry.get_algorithm_class(self.algo), overrides)
        run_config.config = copy_containers({key: value for key, value in self.config.items() if key not in superseded})
        run_config.notes, run_config.overridden = list(self.notes), self.overridden.union(overrides)
        # Wrapper settings are applied last, since `env_wrapper` may be among the overrides.
        wrapper_keys = [key for key in overrides if key not in RUNNER_KEYS and key not in self._parameters]
        for key, value in overrides.items():
            if key not in wrapper_keys:
                run_config.config[key] = merge_value(run_config.config.get(key), value)
        for key in wrapper_keys:
            run_config._check_setting_name(key)
            if wrapper := run_config._get_paper_wrapper():
                wrapper[1][key] = overrides[key]
        run_config.validate_config()
        run_config._pin_changed_defaults()
        return run_config

    @property
    def _parameters(self) -> setting_conflicts.Parameters:
        return get_init_parameters(registry.get_algorithm_class(self.algo))

    def _resolve_values(self) -> dict[str, Any]:
        return self.config | resolve_algorithm_kwargs(self.settings, self.trust)

    def find_unused_settings(self, names: Collection[str]) -> list[str]:
        """Return the dotted ``names`` that are overridden or disabled by a setting outside ``names``."""
        unused = setting_conflicts.find_unused_settings(self._parameters, self._resolve_values())
        return [name for name, rule in unused if name in names and rule.keyword not in names]

    def check_settings_used(self, given: Mapping[str, Any], varying: Collection[str] = ()) -> None:
        """Reject a setting in ``given``, a subset of the config, that has no effect."""
        values = self._resolve_values()
        given = {
            key: values[key] if key in self.settings and not isinstance(value, dict) else value
            for key, value in given.items()
        }
        setting_conflicts.check_settings_used(self.algo, self._parameters, given, values, varying)

    def _pin_changed_defaults(self) -> None:
        entries = self.config.get("env_wrapper") or []
        for entry, (wrapper, _) in zip(entries, resolve_class_entries(entries, self.trust), strict=True):
            migrations.pin_changed_defaults(wrapper, *entry.values())

    def _get_paper_wrapper(self) -> tuple[list[str], dict[str, Any]] | None:
        """Return the parameter names and the mutable kwargs of this package's wrapper, if the config has one."""
        entries = self.config.get("env_wrapper") or []
        for entry, (wrapper, _) in zip(entries, resolve_class_entries(entries, self.trust), strict=True):
            if isinstance(wrapper, type) and get_package_base_class(wrapper) is not object:
                (kwargs,) = entry.values()
                return [key for key in get_init_parameters(wrapper) if key != "env"], kwargs
        return None

    def _check_setting_name(self, key: str, include_wrapper: bool = True) -> None:
        settings = [name for name in self._parameters if name[0] != "_" and name != "env"]
        known = [
            *RUNNER_KEYS,
            *settings,
            *(wrapper[0] if include_wrapper and (wrapper := self._get_paper_wrapper()) else []),
        ]
        if key == "ray_address":  # a Ray cluster can execute arbitrary code on the client
            raise SettingError("a config cannot name a Ray cluster; pass --ray, or ray_address to `make`")
        if key not in known:
            raise SettingError(format_unknown_name(f"{self.algo} setting", key, known))

    def validate_config(self) -> None:
        """Run the checks that need no env, and convert numbers to their annotated types."""
        for key in self.config:
            self._check_setting_name(key, include_wrapper=False)
        if (self.config.get("noise_type") is None) != (self.config.get("noise_std") is None):
            raise SettingError("noise_type and noise_std must be given together")
        cls = registry.get_algorithm_class(self.algo)
        for key, value in validate_kwargs(cls, resolve_algorithm_kwargs(self.settings, self.trust)).items():
            if isinstance(value, int | float):
                self.config[key] = value
        check_setting_sizes(self.config)
        policy = self.config.get("policy", "MlpPolicy")
        if isinstance(policy, str) and "." not in policy and policy not in cls.policy_aliases:
            raise SettingError(format_unknown_name("policy", policy, cls.policy_aliases))
        with prefix_errors("policy_kwargs"):
            kwargs = resolve_algorithm_kwargs(self.config.get("policy_kwargs") or {}, self.trust)
            validate_kwargs(cls.policy_aliases.get(policy), kwargs)
        for key in ("env_wrapper", "vec_env_wrapper", "callback"):
            with prefix_errors(key):
                for wrapper, kwargs in resolve_class_entries(self.config.get(key), self.trust):
                    validate_kwargs(wrapper, kwargs)


def nest_overrides(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Merge ``sources`` into one mapping, with dotted keys expanded and values normalized."""
    pairs = [nest_dotted_key(key, value) for source in sources for key, value in source.items()]
    return combine_overrides((key, _normalize_value(key, copy_containers(value))) for key, value in pairs)


def _normalize_value(key: str, value: Any) -> Any:
    """Convert RL Zoo's alternative notations of a value to one canonical form."""
    with prefix_errors(key):
        if isinstance(value, str) and (key.endswith("_kwargs") or key == "normalize"):
            value = parse_expression(value)
        if key in ("env_wrapper", "vec_env_wrapper", "callback") and value is not None:
            value = [_normalize_entry(entry) for entry in (value if isinstance(value, list | tuple) else [value])]
    return validate_value(key, value, RUNNER_KEYS[key]) if key in RUNNER_KEYS else value


def _normalize_entry(entry: Any) -> dict[Any, dict[str, Any]]:
    if isinstance(entry, str) or callable(entry):
        return {entry: {}}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise SettingError(
            f"each entry must be a class name with its keyword arguments indented under it, not {entry!r}"
        )
    ((name, kwargs),) = entry.items()
    return {name: validate_value(str(name), {} if kwargs is None else kwargs, dict[str, Any])}


def select_block(document: Mapping[str, Any], spec: EnvSpec) -> str | None:
    """Select a block as RL Zoo does: the env's own, else ``atari`` for an ALE game, else ``default``."""
    return next(
        (name for name in (spec.id, "atari" if registration.is_atari(spec) else "default") if name in document), None
    )


def _resolve_protocol(documents: list[dict[str, Any]], spec: EnvSpec) -> dict[str, Any]:
    protocol = dict(_DEFAULT_PROTOCOL)
    for document in documents:
        blocks = validate_value("evaluation", parse_paper_block(document).evaluation, dict[str, dict[str, Any]])
        for key, value in blocks.get(select_block(blocks, spec), {}).items():
            if key not in _PROTOCOL_KEYS:
                raise SettingError(format_unknown_name("evaluation setting", key, _PROTOCOL_KEYS))
            protocol[key] = validate_value(key, value, _PROTOCOL_KEYS[key])
    return protocol


def _check_top_level_keys(document: dict[str, Any], setting_names: list[str]) -> None:
    """Reject a setting outside every block, unless a block has the same value, as it does with a YAML anchor."""
    for key, value in document.items():
        blocks = [block for block in document.values() if isinstance(block, dict)]
        if key in setting_names and not any(key in block and block[key] == value for block in blocks):
            raise SettingError(f"{key} is outside every block, so it has no effect; indent it under an env's id")


def load_run_config(
    algo: str,
    env_id: str,
    preset: str | None = None,
    conf: str | os.PathLike | None = None,
    trust: bool = False,
) -> RunConfig:
    """Load the config for ``env_id`` from ``preset``, or from the file ``conf``."""
    registry.check_algorithm(algo)
    spec = registration.find_env_spec(env_id)
    if conf is not None and preset is not None:
        raise InputError(f"preset={preset!r} conflicts with conf={os.fspath(conf)!r}; give only one of them")
    source, document = registry.read_preset(algo, preset) if conf is None else (os.fspath(conf), read_yaml(conf))
    with prefix_errors(source):
        block = select_block(document, spec)
        if block is None:
            cls = registry.get_algorithm_class(algo)
            if get_class_capabilities(cls).action_spaces:
                cls._validate_env(spec.id)  # an unsupported action space is the more likely cause
            blocks = ", ".join(str(name) for name in document if name != NOTES_BLOCK)
            raise InputError(f"there is no block for {spec.id}; the blocks are: {blocks}")
        protocol = _resolve_protocol([registry.read_preset(algo)[1], document], spec)
    # A registered preset comes from the user's code, so it is trusted.
    run_config = RunConfig(
        algo, spec.id, source, block, {}, protocol, preset, trust or registry.is_registered(algo, preset)
    )
    run_config.is_shipped = conf is None and not registry.is_registered(algo, preset)
    with prefix_errors(run_config.location):
        run_config.load_block(document[block])
        if not run_config.is_shipped:
            run_config.check_settings_used(run_config.config)
    with prefix_errors(source):
        _check_top_level_keys(document, [*RUNNER_KEYS, *run_config._parameters])
    if block == "default":
        run_config.notes.append(f"{spec.id} has no block of its own in {source}, so it gets the block 'default'.")
    return run_config


def run_config_from_block(
    algo: str, env_id: str, block: Any, protocol: dict[str, Any] | None, preset: str | None, trust: bool
) -> RunConfig:
    """Build the config of a stored run or model. ``protocol=None`` selects the default preset's protocol."""
    spec = registration.find_env_spec(env_id)
    protocol = protocol or _resolve_protocol([registry.read_preset(algo)[1]], spec)
    run_config = RunConfig(algo, spec.id, "the stored config", spec.id, {}, protocol, preset, trust)
    run_config.load_block(block, stored=True)
    return run_config
