"""Saving and loading the models of a run."""

import pickle
from pathlib import Path
from typing import Any

from sb3_paper_algos.base.algorithm import PaperAlgorithm
from sb3_paper_algos.envs import registration
from sb3_paper_algos.errors import InputError, TrustError, prefix_errors
from sb3_paper_algos.experiments.run_directory import Run
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.factory import attach_run_metadata
from sb3_paper_algos.presets.provenance import resolve_values
from sb3_paper_algos.presets.run_config import RunConfig, run_config_from_block
from sb3_paper_algos.serialization import observation_transforms
from sb3_paper_algos.serialization.atomic_files import atomic_write
from sb3_paper_algos.stateful import is_plain_data

NORMALIZER_FILENAME = "vecnormalize.pkl"


def load_stored_run_config(run: Run, trust: bool) -> RunConfig:
    """Load the config that ``run`` was trained with. Its ``gym_packages`` are imported only with ``trust``."""
    record = run.record
    packages = record.get("gym_packages") or []
    if trust:
        registration.import_packages(packages)
    try:
        registration.find_env_spec(record["env"])
    except InputError:
        if packages:
            raise InputError(f"{record['env']} is not registered; pass --gym-packages {' '.join(packages)}") from None
        raise
    with prefix_errors(run.path):
        run_config = run_config_from_block(
            record["algo"], record["env"], record["config"], record["protocol"], record.get("preset"), trust
        )
        # A setting that the config omits keeps the default value that was recorded when the run started.
        current, stored = resolve_values(run_config), record.get("settings", {})
        defaults = [
            key for key in stored if key in current and key not in run_config.config and is_plain_data(current[key])
        ]
        return run_config.with_overrides({key: stored[key] for key in defaults if stored[key] != current[key]})


def save_model(model: Any, run: Run, path: Path) -> None:
    if not isinstance(model, PaperAlgorithm):  # SB3 pickles the attribute that this sets
        observation_transforms.set_observation_transforms(
            model, observation_transforms.get_observation_transforms(model)
        )
    with atomic_write(path) as stream:
        model.save(stream)
    if path == run.model_path and model.get_vec_normalize_env() is not None:
        # Only RL Zoo's scripts need this file; the model file also holds the statistics.
        with atomic_write(run.config_directory / NORMALIZER_FILENAME) as stream:
            pickle.dump(model.get_vec_normalize_env(), stream)


def load_model(
    run: Run, best: bool = False, trust: bool = False, device: str = "auto", **overrides: Any
) -> tuple[Any, RunConfig]:
    """Load the final or the ``best`` model of ``run``, and its run config with ``overrides`` applied."""
    path = run.best_model_path if best else run.model_path
    if not path.is_file():
        hint = "no periodic evaluation has run" if best else "resume the run to finish it, or pass --best"
        raise InputError(f"{run.path} has no {path.name}: {hint}")
    cls = registry.get_algorithm_class(run.record["algo"])
    if not issubclass(cls, PaperAlgorithm) and not trust:
        raise TrustError(f"{path} is a pickled SB3 model, and loading it can execute arbitrary code")
    run_config = load_stored_run_config(run, trust).with_overrides(overrides)
    if issubclass(cls, PaperAlgorithm):
        model = cls.load(path, device=device, trust=trust)
    else:
        model = cls.load(path, device=device, custom_objects={"buffer_size": 1})
        if (
            observation_transforms.STORED_ATTRIBUTE not in vars(model)
            and (run.config_directory / NORMALIZER_FILENAME).exists()
        ):
            normalizer = pickle.loads((run.config_directory / NORMALIZER_FILENAME).read_bytes())
            observation_transforms.set_observation_transforms(
                model, observation_transforms.describe_normalizer(normalizer)
            )
    attach_run_metadata(model, run_config)
    return model, run_config
