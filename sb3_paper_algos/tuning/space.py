"""Search spaces: for each setting, a range or a list of choices."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from sb3_paper_algos.capabilities import get_class_capabilities
from sb3_paper_algos.errors import InputError, format_unknown_name, prefix_errors
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.provenance import resolve_values
from sb3_paper_algos.presets.run_config import RunConfig
from sb3_paper_algos.presets.yaml_loader import read_yaml
from sb3_paper_algos.settings import PositiveFloat, validate_value

_RANGE_KEYS = ("low", "high", "log", "step", "choices")
_FIXED_SETTINGS = ("n_timesteps", "seed")  # trials must be comparable
_LINEAR_PREFIX = "lin_"


def _iterate_dimensions(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted name with its entry. A mapping without any of ``_RANGE_KEYS`` holds nested settings."""
    for key, entry in entries.items():
        if isinstance(entry, Mapping) and entry and not any(range_key in entry for range_key in _RANGE_KEYS):
            yield from _iterate_dimensions(entry, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", entry


def _format_choice(choice: Any) -> Any:
    """Encode a container as JSON, because Optuna stores only scalar choices."""
    return json.dumps(choice) if isinstance(choice, list | tuple | dict) else choice


class SearchSpace:
    """Optuna distributions by setting name. Names, bounds and choices are validated against ``run_config``.

    :param source: Path of a YAML file, or its content. None selects the space shipped for the algorithm.
    :param pinned: Dotted names of the settings that keep their value from ``run_config``.
    """

    def __init__(
        self, run_config: RunConfig, source: str | os.PathLike | Mapping[str, Any] | None, pinned: list[str]
    ) -> None:
        self.run_config = run_config
        self.distributions: dict[str, BaseDistribution] = {}
        self._choices: dict[str, dict[Any, Any]] = {}
        self._initial_values = resolve_values(run_config)
        is_shipped = source is None
        if source is None:
            source = registry.CONFIG_DIRECTORY / "spaces" / f"{run_config.algo}.yml"
        conflicts = get_class_capabilities(registry.get_algorithm_class(run_config.algo)).conflicting_settings
        pinned = [*pinned, *(other for name in pinned for other in conflicts.get(name, ()))]
        entries = source if isinstance(source, Mapping) else read_yaml(source)
        with prefix_errors("the search space" if isinstance(source, Mapping) else source):
            for name, entry in _iterate_dimensions(entries):
                if not any(f"{name}.".startswith(f"{pin}.") for pin in pinned):
                    with prefix_errors(name):
                        self.distributions[name] = self._create_distribution(name, entry)
            # Part of the study's identity, so it includes the settings that `pinned` makes ineffective.
            self.description = {name: repr(values) for name, values in self.distributions.items()}
            for name in dict.fromkeys(
                run_config.find_unused_settings(self.distributions) if is_shipped and pinned else []
            ):
                del self.distributions[name]
            if not self.distributions:
                raise InputError(f"no setting remains to tune after removing the fixed params={pinned}")

    def _validate_value(self, name: str, value: Any) -> Any:
        return resolve_values(self.run_config.with_overrides({name: value})).get(name, value)

    def _create_distribution(self, name: str, entry: Any) -> BaseDistribution:
        if name in _FIXED_SETTINGS:
            raise InputError("this setting cannot be tuned, because it must be equal in all trials")
        entry = {"choices": entry} if isinstance(entry, list | tuple) else entry
        if not isinstance(entry, Mapping):
            raise InputError(f"expected a list of choices or {{low, high}}, got {entry!r}; to fix a value, use -params")
        for key in entry.keys() - _RANGE_KEYS:
            raise InputError(format_unknown_name("key", key, _RANGE_KEYS))
        if "choices" in entry:
            choices = validate_value("choices", entry["choices"], list[Any])
            if not choices or len(entry) > 1:
                raise InputError(f"expected a non-empty list of choices without range keys, got {dict(entry)}")
            self._choices[name] = {_format_choice(choice): choice for choice in choices}
            for choice in choices:
                self._validate_value(name, choice)
            return CategoricalDistribution(list(self._choices[name]))

        low, high = (validate_value(bound, entry.get(bound), float) for bound in ("low", "high"))
        log, step = (
            validate_value("log", entry.get("log", False), bool),
            validate_value("step", entry.get("step"), PositiveFloat | None),
        )
        if low >= high:
            raise InputError(f"the range from {low:g} to {high:g} is empty")
        if log and (low <= 0 or step):
            raise InputError(f"log=True requires low > 0 and no step, got low={low:g} and step={step}")
        if all(type(self._validate_value(name, entry[bound])) is int for bound in ("low", "high")):
            return IntDistribution(int(low), int(high), log, validate_value("step", step or 1, int))
        self._validate_value(name, high)
        return FloatDistribution(low, high, log, step)

    def get_overrides(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a trial's ``params`` to settings. A value becomes a linear schedule if the preset has one."""
        settings = {name: self._choices.get(name, {}).get(value, value) for name, value in params.items()}
        scheduled_names = [name for name in settings if str(self._initial_values.get(name)).startswith(_LINEAR_PREFIX)]
        return settings | {
            name: f"{_LINEAR_PREFIX}{settings[name]!r}" for name in scheduled_names if isinstance(settings[name], float)
        }

    def get_initial_params(self) -> dict[str, Any]:
        """Return the values of ``run_config`` that are within the space, as trial parameters."""
        params = {}
        for name, distribution in self.distributions.items():
            value = _format_choice(self._initial_values.get(name, ...))
            if isinstance(value, str) and value.startswith(_LINEAR_PREFIX) and name not in self._choices:
                value = float(value.removeprefix(_LINEAR_PREFIX))
            if value in self._choices.get(name, ()) or (
                isinstance(distribution, FloatDistribution | IntDistribution)
                and type(value) in (int, float)
                and distribution._contains(value)
            ):
                params[name] = value
        return params
