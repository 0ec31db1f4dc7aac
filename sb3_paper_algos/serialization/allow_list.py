"""The classes that a config or a saved file may name without ``trust=True``.

A class is listed only if constructing it with any arguments runs no other code and writes to no path that the
arguments specify.
"""

import functools
import pkgutil
import sys
from importlib import import_module
from typing import Any

import sb3_paper_algos
from sb3_paper_algos.errors import InputError, TrustError, format_unknown_name, prefix_errors
from sb3_paper_algos.serialization.moved_names import get_current_name

PACKAGE = sb3_paper_algos.__name__
_PACKAGE_CLASSES = [name for name in sb3_paper_algos.__all__ if name[0].isupper() and name != "Checkpointer"]
_SB3 = "stable_baselines3.common"
# For each module, its listed names, or a base class whose public subclasses are all listed.
_ALLOWED_NAMES: dict[str, str | list[str]] = {
    PACKAGE: _PACKAGE_CLASSES,
    "torch.nn": "Module",
    "torch.optim": "Optimizer",
    "gymnasium.wrappers": [
        "AtariPreprocessing",
        "ClipAction",
        "ClipReward",
        "DtypeObservation",
        "FilterObservation",
        "FlattenObservation",
        "FrameStackObservation",
        "GrayscaleObservation",
        "MaxAndSkipObservation",
        "NormalizeObservation",
        "NormalizeReward",
        "RescaleAction",
        "RescaleObservation",
        "ReshapeObservation",
        "ResizeObservation",
        "StickyAction",
        "TimeAwareObservation",
        "TimeLimit",
    ],
    "stable_baselines3": ["HerReplayBuffer"],
    "stable_baselines3.her": ["GoalSelectionStrategy"],
    f"{_SB3}.atari_wrappers": [
        "AtariWrapper",
        "ClipRewardEnv",
        "EpisodicLifeEnv",
        "FireResetEnv",
        "MaxAndSkipEnv",
        "NoopResetEnv",
        "StickyActionEnv",
        "WarpFrame",
    ],
    f"{_SB3}.buffers": "ReplayBuffer",
    f"{_SB3}.noise": "ActionNoise",
    f"{_SB3}.sb2_compat.rmsprop_tf_like": ["RMSpropTFLike"],
    f"{_SB3}.torch_layers": "BaseFeaturesExtractor",
    f"{_SB3}.utils": ["ConstantSchedule", "FloatSchedule", "LinearSchedule"],
    f"{_SB3}.vec_env": ["VecCheckNan", "VecExtractDictObs", "VecFrameStack", "VecNormalize", "VecTransposeImage"],
    "sb3_contrib.common.torch_layers": ["BatchRenorm1d"],
    "sb3_contrib.common.wrappers": ["TimeFeatureWrapper"],
}
# The short spellings that RL Zoo's expressions use.
_PREFIXES = {"nn": "torch.nn", "th": "torch", "optim": "torch.optim", "gym": "gymnasium"}
_BARE_NAMES = {
    "HerReplayBuffer": "stable_baselines3",
    "NStepReplayBuffer": f"{_SB3}.buffers",
    "RMSpropTFLike": f"{_SB3}.sb2_compat.rmsprop_tf_like",
}


@functools.cache
def _list_allowed_names(module_name: str) -> list[str]:
    listed = _ALLOWED_NAMES.get(module_name, [])
    if isinstance(listed, list):
        return listed
    module = import_module(module_name)
    classes = {name: member for name, member in vars(module).items() if isinstance(member, type)}
    return [name for name, member in classes.items() if issubclass(member, classes[listed])]


def get_public_name(cls: type) -> str | None:
    """Return the public name under which ``cls`` is listed, or None."""
    for module in _ALLOWED_NAMES:
        if module in sys.modules:  # a class cannot exist before its module is imported
            for name in _list_allowed_names(module):
                if _get_imported_member(module, name) is cls:
                    return f"{module}.{name}"
    return None


def _get_imported_member(module: str, name: str) -> Any:
    """Return ``module.name``, or None if that would require an import."""
    if module == PACKAGE:
        module = f"{PACKAGE}.{sb3_paper_algos._MODULE_BY_EXPORT[name]}"
    return vars(sys.modules[module]).get(name) if module in sys.modules else None


def resolve_name(dotted_name: str, trust: bool = False) -> Any:
    """Return the object named ``dotted_name``. Raises ``TrustError`` if it is not listed and ``trust`` is False."""
    module, _, name = get_current_name(dotted_name).rpartition(".")
    head, dot, tail = module.partition(".")
    module = _PREFIXES.get(head, head) + dot + tail or _BARE_NAMES.get(name, PACKAGE)
    # A listed class may also be qualified with the module that defines it.
    for listed in _ALLOWED_NAMES:
        if f"{module}.".startswith(f"{listed}.") and name in _list_allowed_names(listed):
            member = getattr(import_module(listed), name)
            if module == listed or _get_imported_member(module, name) is member:
                return member
    if module in _ALLOWED_NAMES and not hasattr(import_module(module), name):
        raise InputError(format_unknown_name(f"name in {module}:", name, _list_allowed_names(module)))
    if not trust:
        raise TrustError(f"{dotted_name!r} is not on the allow-list, and importing it would run its code")
    try:
        return pkgutil.resolve_name(f"{module}.{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import {dotted_name!r}: {error}") from error


def resolve_classes(settings: dict[str, Any], trust: bool = False) -> dict[str, Any]:
    """Return a copy of nested ``settings`` with the names under ``*_class`` and ``*_fn`` keys resolved."""
    resolved = {}
    for key, value in settings.items():
        with prefix_errors(key):
            if isinstance(value, dict):
                value = resolve_classes(value, trust)
            elif isinstance(value, str) and str(key).endswith(("_class", "_fn")):
                value = resolve_name(value, trust)
        resolved[key] = value
    return resolved
