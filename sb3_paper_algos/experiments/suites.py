"""Loading a suite, which expands to one job for each algorithm, env and seed."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from sb3_paper_algos.errors import InputError, format_unknown_name, prefix_errors
from sb3_paper_algos.evaluation.published import normalize_task_name
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.environments import build_env
from sb3_paper_algos.presets.factory import infer_policy
from sb3_paper_algos.presets.run_config import RunConfig, load_run_config
from sb3_paper_algos.presets.yaml_loader import read_yaml
from sb3_paper_algos.settings import PositiveInt, validate_value

_SUITE_KEYS = {"summary": str, "seeds": PositiveInt, "envs": list[str], "entries": list[dict[str, Any]]}
_ENTRY_KEYS = {"algo": str, "envs": list[str], "preset": str, "conf": str, "params": dict[str, Any], "label": str}
MAX_JOBS = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One run. Jobs of the same ``entry`` differ only in env and seed.

    :param overrides_inferred_policy: Whether the user chose ``MlpPolicy`` where another policy would be inferred.
        The config alone does not distinguish that choice from a shipped preset's placeholder.
    """

    run_config: RunConfig
    seed: int
    label: str | None
    entry: int
    overrides_inferred_policy: bool = False

    @property
    def key(self) -> str:
        """A hash of the experiment's identity, independent of the suite and the command."""
        config = {key: value for key, value in self.run_config.config.items() if key != "device"}
        identity = [
            self.run_config.algo,
            self.run_config.env_id,
            self.seed,
            self.label,
            config,
            self.run_config.protocol,
        ]
        identity += ["MlpPolicy"] * self.overrides_inferred_policy
        return xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())

    @property
    def agent(self) -> str:
        return format_agent_name(self.run_config.algo, self.label or self.run_config.preset)

    def __str__(self) -> str:
        return f"{self.agent} on {self.run_config.env_id}, seed {self.seed}"


def format_agent_name(algo: str, variant: str | None) -> str:
    return f"{algo} ({variant})" if variant else algo


def _validate_fields(mapping: dict[str, Any], field_types: dict[str, Any], required: str) -> dict[str, Any]:
    for key in mapping.keys() - field_types.keys():
        raise InputError(format_unknown_name("key", key, field_types))
    if not mapping.get(required):
        raise InputError(f"the key {required!r} is missing or empty")
    return {key: validate_value(key, value, field_types[key]) for key, value in mapping.items() if value is not None}


def _overrides_inferred_policy(run_config: RunConfig) -> bool:
    if run_config.block != "default" or run_config.infers_policy or run_config.config["policy"] != "MlpPolicy":
        return False
    with closing(build_env(run_config, training=True, n_envs=1, seed=None)) as env:
        return infer_policy(env.observation_space) != "MlpPolicy"


def resolve_suite_path(name: str) -> Path:
    shipped_paths = {path.stem: path for path in (registry.CONFIG_DIRECTORY / "suites").glob("*.yml")}
    if name not in shipped_paths and not Path(name).is_file():
        raise InputError(format_unknown_name("suite", name, shipped_paths))
    return shipped_paths.get(name, Path(name))


def load_suite(name: str, seeds: int | None, envs: list[str], overrides: dict[str, Any], trust: bool) -> list[Job]:
    """Return the jobs of a shipped suite or a file, ordered by seed and then by entry.

    :param seeds: Number of seeds. None takes the suite's value.
    :param envs: If not empty, keep only these envs. A game name such as ``Pong`` matches ``ALE/Pong-v5``.
    """
    path = resolve_suite_path(name)
    document, experiments, suite_env_ids = read_yaml(path), [], []
    with prefix_errors(path.name):
        suite = _validate_fields(document, _SUITE_KEYS, required="entries")
        for entry_index, fields in enumerate(suite["entries"]):
            with prefix_errors(f"entry {entry_index + 1}"):
                entry = _validate_fields({"envs": suite.get("envs")} | fields, _ENTRY_KEYS, required="algo")
                if not entry.get("envs"):
                    raise InputError("the key 'envs' is missing or empty, in the entry and in the suite")
                suite_env_ids += entry["envs"]
                conf = path.parent / entry["conf"] if "conf" in entry else None
                for env_id in entry["envs"]:
                    if not envs or normalize_task_name(env_id) in map(normalize_task_name, envs):
                        run_config = load_run_config(entry["algo"], env_id, entry.get("preset"), conf, trust)
                        run_config = run_config.apply_overrides(entry.get("params", {})).apply_overrides(overrides)
                        if run_config.config.get("seed") is not None:
                            raise InputError("seed has no effect in a suite, whose runs have the seeds 0, 1, ...")
                        if "n_timesteps" not in run_config.config:
                            raise InputError(f"{run_config.location} has no n_timesteps")
                        label = entry.get("label")
                        experiments.append(
                            Job(run_config, 0, label, entry_index, _overrides_inferred_policy(run_config))
                        )
    for env_id in envs:
        if normalize_task_name(env_id) not in map(normalize_task_name, suite_env_ids):
            raise InputError(format_unknown_name(f"env of the suite {path.stem}:", env_id, suite_env_ids))
    seeds = seeds or suite.get("seeds", 5)
    if seeds * len(experiments) > MAX_JOBS:
        raise InputError(
            f"the suite has {seeds * len(experiments):,} runs with seeds={seeds}; the maximum is {MAX_JOBS:,}"
        )
    jobs = [dataclasses.replace(job, seed=seed) for seed in range(seeds) for job in experiments]
    return list({job.key: job for job in jobs}.values())
