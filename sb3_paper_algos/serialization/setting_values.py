"""Copying and comparing the values of settings."""

import copy
from typing import Any

import numpy as np
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule

from sb3_paper_algos.serialization.identity import describe_value
from sb3_paper_algos.stateful import is_plain_data

SCHEDULE_TYPES = (ConstantSchedule, FloatSchedule, LinearSchedule)
_ABSENT = object()


def copy_value(value: Any) -> Any:
    """Copy plain data, containers and schedules, so that in-place changes are detected. Other objects are shared."""
    if type(value) is dict:
        return {key: copy_value(item) for key, item in value.items()}
    if type(value) is list:
        return [copy_value(item) for item in value]
    if type(value) in SCHEDULE_TYPES:
        value = copy.copy(value)
        vars(value).update(copy_value(vars(value)))
    return copy.deepcopy(value) if is_plain_data(value) else value


def find_changed_values(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the items of ``after`` that ``before`` lacks or has with another value."""
    return {name: value for name, value in after.items() if not is_same_value(before.get(name, _ABSENT), value)}


def is_same_value(first: Any, second: Any) -> bool:
    """Whether ``first``, a result of ``copy_value``, still equals ``second``."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(is_same_value(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_same_value, first, second, strict=True))
    if isinstance(first, SCHEDULE_TYPES):
        return is_same_value(vars(first), vars(second))
    if isinstance(first, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    return is_plain_data(first) and describe_value(first) == describe_value(second)
