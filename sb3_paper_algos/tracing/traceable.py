"""The ``traceable`` declaration, and bytecode analysis of the names that a function reads."""

import contextlib
import dis
import functools
import inspect
import os
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import stable_baselines3
import torch as th
from stable_baselines3.common import policies, torch_layers


def _get_directory(file: str, level: int = 0) -> str:
    return f"{Path(file).parents[level]}{os.sep}"


# Code is identified by the file that it was compiled from. `functools.wraps` copies a function's names, but not that.
_LAYER_SOURCES = (_get_directory(th.nn.modules.__file__), torch_layers.__file__, policies.__file__)
_PACKAGE_SOURCE = _get_directory(__file__, 1)
_TRACER_SOURCES = tuple(f"{_PACKAGE_SOURCE}{name}{os.sep}" for name in ("tracing", "kernels", "optim"))
_LIBRARY_SOURCES = (_PACKAGE_SOURCE, _get_directory(th.__file__), _get_directory(stable_baselines3.__file__))
_LIVE_NAMES: dict[Callable, Collection[str]] = {}  # for each declared method


def traceable(*, live: Collection[str] = ()) -> Callable:
    """Declare that a method runs the same torch operations whenever the attributes that it names are the same.

    Those attributes are then guarded, so it must name them (``self.gamma``) and must not pass ``self`` on. A method
    without this declaration makes its caller run eagerly.

    :param live: Attributes that it reads only inside ``run_eagerly`` or ``bind_live_scalar``, which therefore need no
        guard.
    :return: A decorator that returns the method unchanged.
    """

    def register_method[Method: Callable](method: Method) -> Method:
        _LIVE_NAMES[method] = live
        return method

    return register_method


def is_traceable_method(function: Any) -> bool:
    """Whether ``function`` is declared ``traceable``, or belongs to one of torch's or SB3's layers."""
    return inspect.isfunction(function) and (
        function in _LIVE_NAMES or function.__code__.co_filename.startswith(_LAYER_SOURCES)
    )


def is_model_function(value: Any) -> bool:
    """Whether ``value`` is one of this package's functions, such as an equation, and not part of the tracer."""
    file = value.__code__.co_filename if inspect.isfunction(value) else ""
    return file.startswith(_PACKAGE_SOURCE) and not file.startswith(_TRACER_SOURCES)


def is_user_callable(value: Any) -> bool:
    """Whether calling the global ``value`` runs Python code from outside this package, torch and SB3."""
    if isinstance(value, type) or not callable(value):
        return False
    code = getattr(value, "__code__", None) or getattr(type(value).__call__, "__code__", None)
    if not isinstance(code, CodeType):
        return isinstance(value, partial)
    return not code.co_filename.startswith((*_LIBRARY_SOURCES, contextlib.__file__, functools.__file__))


class NameReads(NamedTuple):
    """The names that a function's bytecode reads.

    :param attributes: The names of all attributes that a function reads, on whichever object.
    :param self_attributes: Those that it may read on its first argument.
    :param global_paths: Each global that it reads, with the attributes that follow it: ``("th", "nn", "Linear")``.
    """

    attributes: frozenset[str]
    self_attributes: frozenset[str]
    global_paths: frozenset[tuple[str, ...]]

    @property
    def calls_super(self) -> bool:
        return ("super",) in self.global_paths


def get_name_reads(function: Any) -> NameReads:
    code = function.__code__
    attributes, self_attributes, global_paths = _scan_bytecode(code, code.co_varnames[:1])
    if function not in _LIVE_NAMES:  # it may pass `self` on, or reach the model through a closure
        return NameReads(attributes, attributes, global_paths)
    live = _LIVE_NAMES[function]
    return NameReads(attributes.difference(live), self_attributes.difference(live), global_paths)


@cache
def _scan_bytecode(code: CodeType, self_name: tuple[str, ...]) -> NameReads:
    attributes: set[str] = set()
    self_attributes: set[str] = set()
    paths: list[tuple[str, ...]] = []
    extends_path = follows_self = False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "LOAD_GLOBAL":
            paths.append((name,))
        elif operation in ("LOAD_ATTR", "LOAD_SUPER_ATTR"):
            attributes.add(name)
            if follows_self:
                self_attributes.add(name)
            if extends_path:
                paths[-1] += (name,)
        if operation != "EXTENDED_ARG":
            extends_path = operation == "LOAD_GLOBAL" or (extends_path and operation == "LOAD_ATTR")
            # One instruction may load two variables.
            follows_self = "LOAD" in operation and (name[-1:] if isinstance(name, tuple) else (name,)) == self_name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = _scan_bytecode(constant, self_name)
            attributes |= nested.attributes
            self_attributes |= nested.self_attributes
            paths += nested.global_paths
    return NameReads(frozenset(attributes), frozenset(self_attributes), frozenset(paths))
