"""A checkpoint's identity: descriptions of settings that are equal across processes if the settings are equal."""

import dataclasses
import enum
import functools
import inspect
import math
import numbers
import os
import re
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import TrainFreq
from xxhash import xxh3_64_hexdigest

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization import allow_list
from sb3_paper_algos.serialization.isolated_calls import copy_callable, preserve_global_generators
from sb3_paper_algos.serialization.json_codec import PYTHON_VERSION
from sb3_paper_algos.stateful import Stateful

SCHEDULE_POINTS = 1001
STATEFUL_SCHEDULE = "a schedule that does not depend on the progress alone"
# The settings whose callable values are functions of the remaining progress.
_SCHEDULE_NAME = re.compile(r".*(learning_rate|schedule)|clip_range(_vf)?")
_NOISE_STATE = ("noise_prev", "value", "generator")
_BYTECODE_DIGEST = re.compile(r" with Python (\S+) code \w+")
_MAX_LISTED_ELEMENTS = 16


def describe_setting(name: str, value: Any) -> str:
    return _describe_schedule(value) if is_schedule(name, value) else describe_value(value)


def is_schedule(name: str, value: Any) -> bool:
    return callable(value) and _SCHEDULE_NAME.fullmatch(name) is not None


def describe_class(cls: type) -> str:
    """A user's class is described without its module, which is ``__main__`` only if it is run as a script."""
    return allow_list.get_public_name(cls) or cls.__name__


def describe_value(value: Any) -> str:
    """Values that a file or a config does not distinguish, such as 1 and 1.0 or a list and a tuple, get equal text."""
    match value:
        case enum.Enum():
            return describe_value(value.value)
        case None | bool() | np.bool_() | np.dtype() | th.dtype():
            return str(value)
        case spaces.Space():
            return _describe_space(value)
        case str() | os.PathLike():
            return repr(str(value))
        case numbers.Real():
            return str(math.floor(value)) if float(value).is_integer() else repr(float(value))
        case TrainFreq(frequency, unit):
            return str(frequency) if unit.value == "step" else describe_value([frequency, unit])
        case list() | tuple() | range():
            return f"[{', '.join(map(describe_value, value))}]"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(describe_value, value)))}}}"
        case Mapping():
            return f"{{{', '.join(sorted(f'{describe_value(k)}: {describe_value(v)}' for k, v in value.items()))}}}"
        case np.ndarray() if value.size <= _MAX_LISTED_ELEMENTS or value.dtype.hasobject:
            return describe_value(value.tolist())
        case np.ndarray():
            return f"an array of shape {value.shape} with digest {xxh3_64_hexdigest(value.tobytes())}"
        case type():
            return describe_class(value)
    return _describe_object(value)


def _describe_object(value: Any) -> str:
    """Include an object's attributes only if they are known to be constructor arguments rather than state."""
    match value:
        case th.Tensor():
            return describe_value(value.detach().double().cpu().numpy())
        case VectorizedActionNoise():
            return describe_value(value.base_noise)
        case functools.partial():
            return f"partial{describe_value([value.func, value.args, value.keywords])}"
        case types.FunctionType():
            return _describe_function(value)
        case types.BuiltinFunctionType() | types.MethodType() | np.ufunc():
            return value.__name__
        case ActionNoise() if allow_list.get_public_name(type(value)):
            fields = value.capture_state() if isinstance(value, Stateful) else vars(value)
            arguments = {name.lstrip("_"): field for name, field in fields.items() if name not in _NOISE_STATE}
        case _ if dataclasses.is_dataclass(value):
            arguments = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        case _:
            return f"an instance of {describe_class(type(value))}"
    return f"{describe_class(type(value))}({describe_value(arguments)})"


def _describe_space(space: spaces.Space) -> str:
    if isinstance(space, spaces.Box):  # its `repr` follows NumPy's print options
        bounds = (bound.flat[:1] if (bound == bound.flat[:1]).all() else bound for bound in (space.low, space.high))
        return f"Box{describe_value([*bounds, space.shape, space.dtype])}"
    if isinstance(space, spaces.MultiDiscrete):
        return f"MultiDiscrete{describe_value([space.nvec, space.start, space.dtype])}"
    return f"Dict({describe_value(space.spaces)})" if isinstance(space, spaces.Dict) else repr(space)


def _describe_function(function: types.FunctionType) -> str:
    """Describe a function by its name and the numbers that it captures, and a lambda also by its bytecode."""
    code = function.__code__
    values = [*inspect.getclosurevars(function).nonlocals.values(), *(function.__defaults__ or ())]
    captured = [value for value in values if isinstance(value, numbers.Real)]
    text = function.__name__ + (f" of {describe_value(captured)}" if captured else "")
    if function.__name__.isidentifier():
        return text
    digest = xxh3_64_hexdigest(code.co_code + describe_value([code.co_consts, code.co_names]).encode())
    return f"{text} with Python {PYTHON_VERSION} code {digest}"


def sample_schedule(schedule: Callable[[float], float]) -> list[float | None]:
    """Return the values of ``schedule`` from progress_remaining=1 down to 0, with None where it is undefined.

    Only a copy is called. All values are None if it cannot be copied, or does not depend on the progress alone.
    """

    def evaluate_at(progress_remaining: float) -> float | None:
        try:
            return float(schedule_copy(progress_remaining))
        except ArithmeticError, LookupError, ValueError:
            return None

    with suppress(Exception), preserve_global_generators():  # the user's code may raise anything
        schedule_copy = copy_callable(schedule)
        values = [evaluate_at(point) for point in np.linspace(1, 0, SCHEDULE_POINTS).tolist()]
        if values[0] == evaluate_at(1.0):
            return values
    return [None] * SCHEDULE_POINTS


def _describe_schedule(schedule: Callable[[float], float]) -> str:
    values = sample_schedule(schedule)
    if values[0] is None:
        return STATEFUL_SCHEDULE
    if len(set(values)) == 1:
        return describe_value(values[0])
    rounded = [
        None if value is None else float(f"{value:.9g}") for value in values
    ]  # libm implementations round differently
    return f"a schedule from {rounded[0]} to {rounded[-1]} with digest {xxh3_64_hexdigest(repr(rounded).encode())}"


def check_identity(stored: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Raise ``InputError`` if a name in both ``stored`` and ``current`` has different descriptions."""
    for name, description in stored.items():
        if name in current and not _is_equivalent(description, current[name]):
            raise InputError(f"the checkpoint is of another run: its {name} is {description}, not {current[name]}")


def _is_equivalent(stored: str, current: str) -> bool:
    if _BYTECODE_DIGEST.findall(stored) == _BYTECODE_DIGEST.findall(current):
        return stored == current
    return _BYTECODE_DIGEST.sub("", stored) == _BYTECODE_DIGEST.sub("", current)  # bytecode depends on the version
