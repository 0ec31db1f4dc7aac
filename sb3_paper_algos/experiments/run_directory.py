"""A run on disk, in RL Zoo's layout: ``<log_folder>/<algo>/<env>_<n>/``."""

import importlib.metadata
import itertools
import json
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch as th
from llvmlite.binding import get_host_cpu_name

from sb3_paper_algos import __version__
from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.presets.run_config import RUNNER_KEYS
from sb3_paper_algos.presets.tuple_encoding import decode_json_tuple, dump_yaml, encode_json_tuples
from sb3_paper_algos.presets.yaml_loader import read_yaml
from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.serialization.atomic_files import write_text_atomically
from sb3_paper_algos.serialization.json_codec import FORMAT_VERSION
from sb3_paper_algos.serialization.migrations import migrate_run_record
from sb3_paper_algos.settings import NonNegativeInt, validate_value

RECORD_FILENAME, SCORE_FILENAME = "run.json", "score.json"
FAILURES_DIRECTORY = "failures"  # next to the algorithm directories; has one file for each failed run of a suite
_RECORD_TYPES = {
    "algo": str,
    "env": str,
    "config": dict[str, Any],
    "protocol": dict[str, Any],
    "steps": NonNegativeInt | None,
}
_PACKAGES = (
    "stable-baselines3",
    "sb3-contrib",
    "torch",
    "numpy",
    "numba",
    "gymnasium",
    "ale-py",
    "mujoco",
    "faiss-cpu",
)


def format_env_name(env_id: str) -> str:
    """Format ``env_id`` as RL Zoo does in file names."""
    return env_id.rpartition(":")[2].replace("/", "-")


def get_package_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"sb3-paper-algos": __version__, "python": platform.python_version()} | versions


def describe_hardware(device: th.device) -> str:
    """Return the CPU architecture and model, preceded by the GPU name if ``device`` is a GPU."""
    gpu = f"{th.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return gpu + f"{platform.machine()} {get_host_cpu_name()}"


def create_run_directory(parent: Path, env_id: str) -> Path:
    """Create ``<env>_<n>`` with the next free number. ``mkdir`` is atomic, so concurrent runs cannot collide."""
    parent.mkdir(parents=True, exist_ok=True)
    name = format_env_name(env_id)
    matches = [re.fullmatch(rf"{re.escape(name)}_(\d+)", path.name) for path in parent.iterdir()]
    for number in itertools.count(1 + max((int(match[1]) for match in matches if match), default=0)):
        with suppress(FileExistsError):
            (parent / f"{name}_{number}").mkdir()
            break
    return parent / f"{name}_{number}"


class Run:
    """A run directory. ``record`` is the content of ``run.json``, whose fields docs/files.md lists."""

    def __init__(self, path: Path, record: dict[str, Any]) -> None:
        self.path = path
        self.record = record
        name = format_env_name(record["env"])
        self.model_path, self.best_model_path = path / f"{name}.zip", path / "best_model.zip"
        self.config_directory = path / name
        self.checkpoint_directory = path / "checkpoints"

    @classmethod
    def open(cls, path: Path) -> Run:
        """Open a run directory of this package or of RL Zoo."""
        if (path / RECORD_FILENAME).is_file():
            with prefix_errors(path / RECORD_FILENAME):
                record = migrate_run_record(_read_json(path / RECORD_FILENAME))
                for key, annotation in _RECORD_TYPES.items():
                    validate_value(key, record.get(key), annotation)
            return cls(path, record)
        for arguments_path in path.glob("*/args.yml"):
            arguments, config = read_yaml(arguments_path), read_yaml(arguments_path.with_name("config.yml"))
            if arguments.get("env_kwargs"):
                config["env_kwargs"] = (config.get("env_kwargs") or {}) | arguments["env_kwargs"]
            optional_fields = {key: arguments.get(key) for key in ("seed", "gym_packages")}
            algo, env_id = str(arguments.get("algo", path.parent.name)), str(arguments.get("env"))
            return cls(
                path,
                {"algo": algo, "env": env_id, "config": config, "protocol": None, "made_by": "rl_zoo3"}
                | optional_fields,
            )
        nested_runs = sorted(
            record.parent for pattern in ("*/", "*/*/") for record in path.glob(pattern + RECORD_FILENAME)
        )
        suggestion = f"; did you mean {nested_runs[-1]}?" if nested_runs else ""
        raise InputError(f"{path} is not a run directory (expected logs/<algo>/<env>_<n>){suggestion}")

    def write_record(self) -> None:
        """Write ``run.json``, ``command.txt``, and the two files from which RL Zoo's scripts rebuild the env."""
        record = self.record
        arguments = {key: record[key] for key in ("algo", "env", "seed", "gym_packages")}
        arguments |= {"env_kwargs": record["config"].get("env_kwargs"), "n_timesteps": record["config"]["n_timesteps"]}
        write_text_atomically(self.config_directory / "config.yml", dump_yaml(to_zoo_block(record["config"])))
        write_text_atomically(self.config_directory / "args.yml", dump_yaml(arguments))
        write_text_atomically(self.config_directory / "command.txt", record["command"] + "\n")
        stored = {"format": FORMAT_VERSION} | record | {"config": encode_json_tuples(record["config"])}
        write_text_atomically(self.path / RECORD_FILENAME, json.dumps(stored, indent=1, default=_get_display_name))

    def write_score(self, score: dict[str, Any]) -> None:
        write_text_atomically(self.path / SCORE_FILENAME, json.dumps(score, indent=1))

    def read_score(self) -> dict[str, Any] | None:
        """Return the final model's score, or None if the run is unfinished or was not evaluated."""
        if not self.record.get("finished") or not (self.path / SCORE_FILENAME).exists():
            return None
        with prefix_errors(self.path / SCORE_FILENAME):
            return _read_json(self.path / SCORE_FILENAME)


def to_plain_config(value: Any) -> Any:
    """Convert a config to YAML-serializable data, with each class replaced by its name."""
    if isinstance(value, dict):
        return {to_plain_config(key): to_plain_config(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(to_plain_config, value))
    if isinstance(value, type):
        return allow_list.get_public_name(value) or f"{value.__module__}.{value.__qualname__}"
    if value is not None and not isinstance(value, bool | int | float | str):
        raise InputError(f"{value!r} cannot be written into a config file; use plain values, such as 'lin_0.001'")
    return value


def to_zoo_block(config: dict[str, Any]) -> dict[str, Any]:
    """Convert to RL Zoo's syntax: no None runner keys, ``normalize`` as a string, classes without kwargs as names."""
    block = {key: value for key, value in config.items() if value is not None or key not in RUNNER_KEYS}
    if isinstance(block.get("normalize"), dict):
        block["normalize"] = repr(block["normalize"])
    for key in ("env_wrapper", "vec_env_wrapper", "callback"):
        if key in block:
            block[key] = [entry if any(entry.values()) else next(iter(entry)) for entry in block[key]]
    return block


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_hook=decode_json_tuple)
    except ValueError as error:
        raise InputError(f"damaged file: invalid JSON ({error})") from None
    if not isinstance(content, dict):
        raise InputError(f"damaged file: expected a JSON object, got {type(content).__name__}")
    return content


def _get_display_name(value: Any) -> str:
    return getattr(value, "__name__", repr(value))
