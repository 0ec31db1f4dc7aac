"""Registering this package's algorithms, presets and search spaces with RL Zoo."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from sb3_paper_algos import setting_conflicts
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.kwargs_resolution import resolve_algorithm_kwargs
from sb3_paper_algos.presets.merging import find_superseded
from sb3_paper_algos.presets.run_config import load_run_config
from sb3_paper_algos.settings import get_init_parameters


def register_with_rl_zoo() -> None:
    """Register this package's algorithms with RL Zoo. Repeated calls have no further effect.

    ``rl_zoo3.train.train()`` and ``rl_zoo3.enjoy.enjoy()`` then accept their names, such as ``--algo dqn2015``. Without
    ``-conf``, training uses the default preset; ``-conf`` accepts a preset name as well as a file. ``-optimize`` uses
    the search space shipped for the algorithm.

    This imports RL Zoo, which replaces Gymnasium's ``TimeLimit`` for the whole process.

    :raises InputError: If RL Zoo, from the ``zoo`` extra, is not installed.
    """
    try:
        zoo, train = import_module("rl_zoo3"), import_module("rl_zoo3.train")
    except ImportError as error:
        raise InputError(
            f"RL Zoo is not installed ({error}); in a clone of this package, run: pip install '.[zoo]'"
        ) from None
    if not zoo.ALGOS.keys() >= registry.ALGORITHMS.keys():
        zoo.ALGOS.update({algo: registry.get_algorithm_class(algo) for algo in registry.ALGORITHMS})
        vars(train)["ExperimentManager"] = _create_manager_class(train.ExperimentManager)


def _create_manager_class(base: Any) -> type:
    class ExperimentManager(base):
        def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
            super().__init__(*args, config=config, **kwargs)
            if self.algo in registry.ALGORITHMS:
                preset_path = registry.list_presets(self.algo).get(config or registry.DEFAULT_PRESET)
                self.config: str = self.config if preset_path is None else str(preset_path)
                if self.optimize_hyperparameters or self.trial_id is not None:
                    _register_space(self.algo, self.env_name.gym_id, self.config, self.custom_hyperparams or {})

        def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
            settings, saved_settings = super().read_hyperparameters()
            if self.algo in registry.ALGORITHMS:
                for key in sorted(find_overridden_keys(self.algo, settings, self.custom_hyperparams or {})):
                    print(
                        f"Removing {key}, which -params overrides"
                    )  # RL Zoo has just printed it among the active settings
                    del settings[key], saved_settings[key]
            return settings, saved_settings

        def _preprocess_hyperparams(self, settings: dict[str, Any]) -> tuple[Any, ...]:
            """RL Zoo parses ``lin_`` only in ``learning_rate``, but presets also use it in other settings."""
            settings, *others = super()._preprocess_hyperparams(settings)
            if self.algo in registry.ALGORITHMS:
                settings = resolve_algorithm_kwargs(settings, trust=True)
            return settings, *others

    return ExperimentManager


def find_overridden_keys(algo: str, settings: dict[str, Any], overrides: dict[str, Any]) -> set[str]:
    """Return the keys to remove from ``settings``, already merged with ``overrides``, so that those take effect."""
    cls = registry.get_algorithm_class(algo)
    superseded = find_superseded(cls, overrides) & settings.keys()
    values = {key: value for key, value in settings.items() if key not in superseded}
    setting_conflicts.check_settings_used(algo, get_init_parameters(cls), overrides, values)
    removable = setting_conflicts.find_removable_keys(get_init_parameters(cls), values)
    # A conflict within the config itself is kept, so that the constructor rejects it.
    already_removable = setting_conflicts.find_removable_keys(
        get_init_parameters(cls), {key: values[key] for key in values.keys() - overrides.keys()}
    )
    return superseded | {key for key in removable if key not in already_removable}


def _register_space(algo: str, env_id: str, config: str, pinned: dict[str, Any]) -> None:
    """RL Zoo replaces whole top-level keys, so the sampled values are merged into the preset's here."""
    from optuna.distributions import CategoricalDistribution, IntDistribution
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    from sb3_paper_algos.tuning.space import SearchSpace

    space = SearchSpace(load_run_config(algo, env_id, conf=config, trust=True), None, list(pinned))

    def convert_params(params: dict[str, Any]) -> dict[str, Any]:
        settings = space.run_config.with_overrides(space.get_overrides(params)).config
        return {key: settings[key] for key in {name.partition(".")[0] for name in params}}

    def suggest_value(trial: Any, name: str, values: Any) -> Any:
        if isinstance(values, CategoricalDistribution):
            return trial.suggest_categorical(name, values.choices)
        suggest_number: Callable = trial.suggest_int if isinstance(values, IntDistribution) else trial.suggest_float
        return suggest_number(name, values.low, values.high, log=values.log, step=values.step)

    def sample_params(trial: Any, *_: Any) -> dict[str, Any]:
        params = {name: suggest_value(trial, name, values) for name, values in space.distributions.items()}
        return resolve_algorithm_kwargs(convert_params(params), trust=True)

    HYPERPARAMS_SAMPLER[algo], HYPERPARAMS_CONVERTER[algo] = sample_params, convert_params


def run_zoo(script: str, arguments: list[str]) -> None:
    """Run RL Zoo's ``train`` or ``enjoy``, which read ``sys.argv``."""
    register_with_rl_zoo()
    sys.argv = [f"sb3-paper zoo {script}", *arguments]
    getattr(import_module(f"rl_zoo3.{script}"), script)()
