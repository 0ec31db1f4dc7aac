"""Bounded descriptions of data and of config objects by their contents, without the objects' state."""

import dis
import functools
import inspect
import itertools
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from xxhash import xxh3_64_hexdigest

from sb3_paper_algos.serialization.identity import describe_class, describe_value
from sb3_paper_algos.settings import get_init_parameters

LOGGING_NAME = re.compile(r"render_mode|verbose|video_folder|(.*_)?log(dir|file|_dir|_file|_path|_folder)")
# A script's whole `argparse.Namespace` is often passed to its env, with the options that a resume may change.
_FREE_NAME = re.compile(rf"{LOGGING_NAME.pattern}|device|resume|ray_address|(total|n)_timesteps")
_MAX_VALUES, _MAX_DEPTH, _MAX_TEXT_LENGTH = 50_000, 8, 200
_OPAQUE_TYPES = (gym.Env, gym.Space, VecEnv, BaseAlgorithm, th.nn.Module, np.memmap)


class Contents:
    """A description of ``value`` by its contents, with a bounded length.

    :ivar text: The description, which is equal across processes for equal contents.
    :ivar has_objects: Whether the value holds a config object or a table.
    """

    def __init__(self, value: Any) -> None:
        self.has_objects = False
        self._remaining_count = _MAX_VALUES
        text = self._describe_member(value, ())
        is_long = len(text) > _MAX_TEXT_LENGTH
        self.text = f"{text[:_MAX_TEXT_LENGTH]}... with digest {xxh3_64_hexdigest(text.encode())}" if is_long else text

    def _describe_member(self, value: Any, ancestors: tuple[int, ...]) -> str:
        self._remaining_count -= 1
        if id(value) in ancestors or len(ancestors) > _MAX_DEPTH:
            return "..."
        ancestors = (*ancestors, id(value))
        match value:
            case int() | bytes() | range() if type(value) in (int, bytes, range):
                return repr(value)
            case float() | str() | None:
                return describe_value(value)
            case _ if isinstance(value, _OPAQUE_TYPES):
                return describe_class(type(value))
            case list() | tuple() | deque():
                return f"[{', '.join(self._describe_items(value, ancestors))}]"
            case set() | frozenset():  # a prefix would depend on the process's hash seed
                return describe_value(value) if len(value) <= _MAX_VALUES else f"a set of {len(value)} elements"
            case dict():
                return f"{{{', '.join(sorted(self._describe_items(value.items(), ancestors)))}}}"
            case np.ndarray() if value.dtype.hasobject:
                return self._describe_member(value.ravel()[:_MAX_VALUES].tolist(), ancestors)
            case np.ndarray():
                return describe_value(value)
            case _ if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame | pandas.Series):
                self.has_objects = True
                columns = [(name, column.to_numpy()) for name, column in pandas.DataFrame(value).items()]
                return f"a table of {self._describe_member([columns, value.index.to_numpy()], ancestors)}"
            case _ if fields := _read_config_fields(value):
                self.has_objects = True
                return f"{describe_class(type(value))}({self._describe_member(fields, ancestors)})"
            case _ if hasattr(value, "__dict__") or hasattr(value, "__dataclass_fields__"):
                return describe_class(value if isinstance(value, type) else type(value))
        return describe_class(type(value)) if isinstance(value, Mapping | th.Tensor) else describe_value(value)

    def _describe_items(self, items: Iterable[Any], ancestors: tuple[int, ...]) -> list[str]:
        items_within_limit = itertools.takewhile(lambda _: self._remaining_count > 0, items)
        return [self._describe_member(item, ancestors) for item in items_within_limit]


def _read_config_fields(value: Any) -> dict[str, Any]:
    """Return all attributes of an object without public methods; else those named after constructor parameters."""
    cls: type = type(value)
    if callable(value) or inspect.ismodule(value) or not isinstance(getattr(value, "__dict__", None), dict):
        return {}
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items() if name[0] != "_"}
    if isinstance(value, SimpleNamespace) or not any(map(inspect.isroutine, members.values())):
        fields = {name: member for name, member in members.items() if not hasattr(member, "__get__")} | vars(value)
    else:
        fields = read_parameter_attributes(value)
    reassigned = find_reassigned(cls)
    return {
        name: field for name, field in fields.items() if name not in reassigned and not _FREE_NAME.fullmatch(str(name))
    }


def read_parameter_attributes(instance: Any) -> dict[str, Any]:
    attributes = {}
    for name, parameter in get_init_parameters(type(instance)).items():
        # Where the default is None, the constructor usually computes the attribute, and perhaps at random.
        key = name if name in vars(instance) else f"_{name}"
        if parameter.default is not None and name not in ("env", "venv") and key in vars(instance):
            attributes[name] = vars(instance)[key]
    return attributes


@functools.cache
def find_reassigned(cls: type) -> set[str]:
    """Return the attributes that a method other than the constructor assigns, which are therefore state."""
    methods = [member for base in cls.__mro__ for name, member in vars(base).items() if name != "__init__"]
    instructions = (
        instruction for method in methods if inspect.isfunction(method) for instruction in dis.get_instructions(method)
    )
    return {instruction.argval.removeprefix("_") for instruction in instructions if instruction.opname == "STORE_ATTR"}
