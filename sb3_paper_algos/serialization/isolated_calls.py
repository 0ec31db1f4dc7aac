"""Calling a user's function without affecting the run: on a copy of its state, with the global generators restored."""

import abc
import copy
import functools
import inspect
import random
import types
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.stateful import is_plain_data

_MAX_OBJECTS = 20_000
_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """On exit, restore the states of the global generators of Python, NumPy and torch."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), th.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        th.set_rng_state(torch_state)


def copy_callable(function: Any) -> Any:
    """Deep-copy ``function`` with its closure, the globals that it uses and class attributes. Modules are shared.

    Raises an exception if ``function`` refers to a model, an env or an object that cannot be copied.
    """
    return _Copier().copy_object(function)


def _is_python_class(cls: type) -> bool:
    """Whether the instances of ``cls`` keep all of their state in ``__dict__``, and have no finalizer."""
    bases = cls.__mro__[:-1]
    is_native = any(base.__flags__ & _IMMUTABLE_TYPE_FLAG or vars(base).get("__slots__") for base in bases)
    return type(cls) in (type, abc.ABCMeta) and bool(bases) and not is_native and not hasattr(cls, "__del__")


def _list_names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_list_names(constant) for constant in code.co_consts if inspect.iscode(constant)))


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # keeps a reference to the original, so that its id is not reused
        self._globals: dict[int, dict[str, Any]] = {}

    def _register_copy(self, original: Any, duplicate: Any) -> Any:
        self._copies[id(original)] = original, duplicate
        return duplicate

    def copy_object(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, BaseAlgorithm | VecEnv | gym.Env) or len(self._copies) > _MAX_OBJECTS:
            raise copy.Error(f"a {type(value).__name__} is too large to copy")
        match value:
            case types.ModuleType():
                return value
            case type():
                return self._copy_class(value) if _is_python_class(value) and value is not abc.ABC else value
            case types.FunctionType():
                return self._copy_function(value)
            case types.MethodType():
                return types.MethodType(self.copy_object(value.__func__), self.copy_object(value.__self__))
            case types.BuiltinFunctionType() | types.MethodWrapperType():
                is_bound = not isinstance(value.__self__, types.ModuleType | type | None)
                return getattr(self.copy_object(value.__self__), value.__name__) if is_bound else value
            case functools.partial():
                function, arguments, keywords = self.copy_object((value.func, value.args, value.keywords))
                return functools.partial(function, *arguments, **keywords)
            case staticmethod() | classmethod():
                return type(value)(self.copy_object(value.__func__))
            case _ if hasattr(type(value), "cache_clear"):  # a `functools.lru_cache` wrapper
                return self.copy_object(value.__wrapped__)
        return self._register_copy(value, self._copy_data(value))

    def _copy_data(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self.copy_object(item) for key, item in value.items()}
        if type(value) in (list, tuple) and not is_plain_data(value):
            return type(value)(map(self.copy_object, value))
        if not _is_python_class(type(value)):
            return copy.deepcopy(value)
        instance = self._register_copy(value, object.__new__(self.copy_object(type(value))))
        vars(instance).update(self.copy_object(vars(value)))
        return instance

    def _copy_class(self, cls: type) -> type:
        duplicate = self._register_copy(cls, types.new_class(cls.__name__, self.copy_object(cls.__bases__)))
        for name, member in vars(cls).items():
            if not name.startswith("_abc_") and name not in ("__dict__", "__weakref__"):
                is_shared = name.startswith("__") and name != "__call__"
                setattr(duplicate, name, member if is_shared else self.copy_object(member))
        return duplicate

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        cells = function.__closure__ or ()
        new_cells = [cell for cell in cells if id(cell) not in self._copies]
        for cell in new_cells:
            self._register_copy(cell, types.CellType())
        namespace = self._globals.setdefault(id(function.__globals__), {})
        duplicate = types.FunctionType(function.__code__, namespace, closure=self.copy_object(cells))
        self._register_copy(function, duplicate)
        for cell in new_cells:
            with suppress(ValueError):  # an empty cell
                self.copy_object(cell).cell_contents = self.copy_object(cell.cell_contents)
        for name in _list_names(function.__code__) & function.__globals__.keys():
            namespace[name] = self.copy_object(function.__globals__[name])
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(duplicate, name, self.copy_object(getattr(function, name)))
        return duplicate
