"""The registry of algorithms and presets, by name."""

import copy
import os
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from sb3_paper_algos.errors import InputError, format_unknown_name
from sb3_paper_algos.presets.yaml_loader import read_yaml

ENTRY_POINT_GROUP = "sb3_paper_algos.presets"
DEFAULT_PRESET = "default"
ALGORITHMS = {
    "dqn2013": "sb3_paper_algos:DQN2013",
    "dqn2015": "sb3_paper_algos:DQN2015",
    "double_dqn": "sb3_paper_algos:DoubleDQN",
    "mfec": "sb3_paper_algos:MFEC",
    "ddpg2016": "sb3_paper_algos:DDPG2016",
    "async_q": "sb3_paper_algos:AsyncQ",
    "async_sarsa": "sb3_paper_algos:AsyncSarsa",
    "async_nstep_q": "sb3_paper_algos:AsyncNStepQ",
    "a3c": "sb3_paper_algos:A3C",
    "gorila": "sb3_paper_algos:Gorila",
    "dsr": "sb3_paper_algos:DSR",
}
BASELINES = {
    "dqn": "stable_baselines3:DQN",
    "ddpg": "stable_baselines3:DDPG",
    "td3": "stable_baselines3:TD3",
    "a2c": "stable_baselines3:A2C",
    "qrdqn": "sb3_contrib:QRDQN",
    "tqc": "sb3_contrib:TQC",
    "crossq": "sb3_contrib:CrossQ",
}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The directory is inside the package in a wheel, and next to it in a source checkout.
CONFIG_DIRECTORY = next(
    directory
    for directory in (_PACKAGE_DIRECTORY / "zoo_configs", _PACKAGE_DIRECTORY.parent / "zoo_configs")
    if directory.is_dir()
)

_registered: dict[tuple[str, str], Path | dict[str, Any]] = {}


def check_algorithm(algo: str) -> None:
    if algo not in ALGORITHMS | BASELINES:
        raise InputError(format_unknown_name("algorithm", algo, ALGORITHMS | BASELINES))


def get_algorithm_class(algo: str) -> Any:
    check_algorithm(algo)
    return pkgutil.resolve_name((ALGORITHMS | BASELINES)[algo])


def get_algorithm_name(model: object) -> str | None:
    """Return the registered name of the first class in the model's MRO that has one."""
    for cls in type(model).__mro__:
        for algo, target in (ALGORITHMS | BASELINES).items():
            # Classes are compared by identity. The name test only avoids importing every algorithm.
            if target.endswith(f":{cls.__name__}") and get_algorithm_class(algo) is cls:
                return algo
    return None


def register_preset(algo: str, name: str, config: str | os.PathLike | Mapping[str, Any]) -> None:
    """Register a preset for this process, so that ``make``, ``make_env``, ``evaluate`` and ``tune`` accept its name.

    A registered preset is trusted: it may name classes outside the allow-list. Registering a name again replaces it.

    :param algo: The algorithm's name, such as ``"dqn2015"``.
    :param name: The value to pass as ``preset``.
    :param config: The path of an RL Zoo YAML file, or its content: a mapping from an env id, ``"atari"`` or
        ``"default"`` to settings. A mapping is copied; a file is read again at each use. The settings are validated
        when the preset is used.
    :raises InputError: If ``algo`` is unknown, ``name`` is that of a shipped preset, or the file cannot be parsed.
    """
    check_algorithm(algo)
    if name in _list_shipped_presets(algo):
        raise InputError(f"{algo} already ships a preset named {name!r}")
    if isinstance(config, Mapping):
        _registered[algo, name] = copy.deepcopy(dict(config))
    else:
        read_yaml(config)  # report an invalid file now instead of at its first use
        _registered[algo, name] = Path(config).resolve()


def is_registered(algo: str, preset: str | None) -> bool:
    return (algo, preset) in _registered


@cache
def _load_plugins() -> None:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()()


def _list_shipped_presets(algo: str) -> dict[str, Path]:
    named_presets = {path.stem.partition("-")[2]: path for path in sorted(CONFIG_DIRECTORY.glob(f"{algo}-*.yml"))}
    return {DEFAULT_PRESET: CONFIG_DIRECTORY / f"{algo}.yml"} | named_presets


def list_presets(algo: str) -> dict[str, Path | dict[str, Any]]:
    check_algorithm(algo)
    _load_plugins()
    return _list_shipped_presets(algo) | {
        name: source for (preset_algo, name), source in _registered.items() if preset_algo == algo
    }


@cache
def _read_shipped_preset(path: Path) -> dict[str, Any]:
    return read_yaml(path)


def read_preset(algo: str, preset: str | None = None) -> tuple[str, dict[str, Any]]:
    """Return the preset's display name for messages, and a copy of its content."""
    presets = list_presets(algo)
    source = presets.get(preset or DEFAULT_PRESET)
    if source is None:
        raise InputError(format_unknown_name(f"{algo} preset", preset, presets))
    if isinstance(source, dict):
        return f"preset {preset!r}", copy.deepcopy(source)
    is_shipped = source.parent == CONFIG_DIRECTORY
    return source.name, copy.deepcopy(_read_shipped_preset(source)) if is_shipped else read_yaml(source)
