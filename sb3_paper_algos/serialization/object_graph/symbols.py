"""The classes and functions that a stored graph may name.

Without trust, a file chooses only among what the live objects already hold, what the user's own code names, and
inert library types. It can cause the import of no module but the entry point of an env that the program registered.
"""

import collections
import dataclasses
import enum
import gc
import importlib
import inspect
import math
import operator
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from xxhash import xxh3_64_intdigest

from sb3_paper_algos.errors import InputError, TrustError
from sb3_paper_algos.serialization.object_graph.nodes import SCALAR_TYPES, is_loaded_subclass
from sb3_paper_algos.serialization.object_graph.user_code import MAX_SCANNED_ITEMS, Name, UserCode, get_name

_INERT_CALLABLES = [
    *(bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset, abs, min, max, sum, len, round),
    *(collections.deque, collections.Counter, collections.OrderedDict, collections.defaultdict),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.le, operator.gt, operator.ge),
    *(np.zeros, np.ones, np.sum, np.mean, np.min, np.max, np.median, np.std, np.clip),
    *(member for member in vars(math).values() if inspect.isbuiltin(member)),
    *(member for member in vars(np).values() if isinstance(member, np.ufunc)),
    *np.sctypeDict.values(),
]
# Library classes whose instances hold only data: a base class, and the package of its permitted subclasses.
_INERT_BASES = {
    "collections.abc.Collection": "collections",
    **{f"threading.{name}": "threading" for name in ("Condition", "Event", "Semaphore")},
    "argparse.Namespace": "argparse",
    "enum.Enum": "",
    "gymnasium.Env": "gymnasium",
    "gymnasium.Space": "gymnasium",
    "gymnasium.wrappers.utils.RunningMeanStd": "gymnasium",
    "numpy.ndarray": "numpy",
    "pygame.sprite.AbstractGroup": "pygame",
    "pygame.sprite.Sprite": "pygame",
    "queue.Queue": "queue",
    "random.Random": "random",
    "scipy.sparse.sparray": "scipy",
    "scipy.sparse.spmatrix": "scipy",
    "stable_baselines3.common.noise.ActionNoise": "stable_baselines3",
    "stable_baselines3.common.running_mean_std.RunningMeanStd": "stable_baselines3",
    "torch.Tensor": "torch.nn",
    "torch.distributions.Distribution": "torch.distributions",
    "torch.nn.Module": "torch.nn.modules",  # others, such as torch.fx's, execute source code from their attributes
    "torch.optim.Optimizer": "torch.optim",
    "types.SimpleNamespace": "types",
}
_INERT_PACKAGES = ("builtins", "networkx.classes")
# Python calls these implicitly, so an instance with one acts as a function wherever a stored state assigns it.
_IMPLICIT_METHODS = ("__call__", "__getattr__", "__getattribute__", "__hash__", "__array_finalize__")


def find_loaded(name: Name) -> Any:
    """The member of an imported module with that name, or None. Runs no module-level ``__getattr__``."""
    member = sys.modules.get(name[0])
    for attribute in filter(None, name[1].split(".")):
        member = inspect.getattr_static(member, attribute, None)
    return member


def _import_entry_point(name: Name) -> Any:
    """``find_loaded``, after importing the module if ``gym.registry`` names it. The program chose those modules."""
    if any(str(spec.entry_point).startswith(f"{name[0]}:") for spec in gym.registry.values()):
        _import_module(name)
    return find_loaded(name)


def _import_module(name: Name) -> None:
    try:
        importlib.import_module(name[0])
    except ImportError as error:
        raise InputError(f"the stored state refers to {'.'.join(name)}, which cannot be imported: {error}") from error


def get_code_name(code: CodeType) -> tuple[str, tuple[str, ...], int]:
    """Identifies a lambda or nested function without its line number, which any edit of the file changes."""
    constants = [constant for constant in code.co_consts if type(constant) in SCALAR_TYPES]
    return (
        code.co_qualname,
        code.co_freevars,
        xxh3_64_intdigest(repr((code.co_code, code.co_names, constants)).encode()),
    )


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def _iterate_classes() -> Iterator[type]:
    pending, seen = [object], set()
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls


class Symbols:
    """:param roots: Their packages count as the user's code, also if they are installed.
    :param live_objects: Every object of the live graph.
    """

    def __init__(self, roots: Iterable[Any], live_objects: Iterable[Any], trust: bool) -> None:
        self._trust = trust
        self._user_code = UserCode(roots)
        self._callables: dict[Name, Any] = {get_name(member): member for member in _INERT_CALLABLES}
        self._classes: dict[Name, type] = {}
        self._codes: dict[CodeType, dict[str, Any]] = {}  # with their globals
        self._methods: list[FunctionType] = []
        self._identifiers: set[str] = set()
        self._strings: set[str] = set()
        self._visited: dict[int, Any] = {}
        self._named_data: set[int] = set()
        self._pending: list[Any] = []
        for instance in live_objects:
            self._add_live(instance)
        while self._pending:
            self._visit(self._pending.pop())
        prefixes = tuple(text for text in self._strings if len(text) > 2)  # for getattr(self, f"phase_{index}")
        for method in self._methods:
            if method.__name__ in self._identifiers or method.__name__.startswith(prefixes):
                self._callables[get_name(method)] = method
                self._codes[method.__code__] = method.__globals__

    def _add_live(self, instance: Any) -> None:
        if id(cls := type(instance)) not in self._visited:
            self._classes[get_name(cls)] = cls
            self._visit_class(cls)
        if cls is FunctionType:
            self._codes[instance.__code__] = instance.__globals__
        if issubclass(cls, ModuleType) or (callable(instance) and hasattr(instance, "__name__")):
            self._callables[get_name(instance)] = instance
            self._pending.append(instance)

    def _visit(self, value: Any) -> None:
        """Permit ``value``, which the user's code names, and what it names in turn."""
        cls = type(value)
        if cls in (dict, list, set, object, np.ndarray) or (cls not in SCALAR_TYPES and cls in self._user_code):
            self._named_data.add(id(value))
        if cls in (dict, list, tuple, set, frozenset):
            if id(value) not in self._visited and len(value) <= MAX_SCANNED_ITEMS:
                self._visited[id(value)] = value
                self._pending += value.values() if cls is dict else value
        elif issubclass(cls, type):
            if value in self._user_code or (issubclass(value, th.nn.Module) and self._is_inert(value)):
                self._callables[get_name(value)] = value
                self._visit_class(value)
        elif cls is FunctionType:
            if value in self._user_code:
                self._callables.setdefault(get_name(value), value)
                self._codes[value.__code__] = value.__globals__
                self._visit_function(value)
        elif cls not in SCALAR_TYPES and cls in self._user_code:
            self._pending.append(cls)

    def _visit_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if id(base) in self._visited:
                continue
            self._visited[id(base)] = base
            if base not in self._user_code:
                continue
            self._classes.setdefault(get_name(base), base)
            for member in vars(base).values():
                if isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                for part in (member.fget, member.fset) if isinstance(member, property) else (member,):
                    if type(part) is FunctionType:
                        self._methods.append(part)
                        self._visit_function(inspect.unwrap(part))
                    else:
                        self._pending.append(part)

    def _visit_function(self, function: Any) -> None:
        if id(function) in self._visited or type(function) is not FunctionType:
            return
        self._visited[id(function)] = function
        codes = list(iterate_code(function.__code__))
        self._codes |= dict.fromkeys(codes[1:], function.__globals__)
        identifiers = {identifier for code in codes for identifier in code.co_names}
        self._identifiers |= identifiers
        self._strings |= {constant for code in codes for constant in code.co_consts if type(constant) is str}
        namespaces, modules = [function.__globals__], set()
        for namespace in namespaces:
            for value in [namespace[identifier] for identifier in identifiers if identifier in namespace]:
                if type(value) is not ModuleType:
                    self._pending.append(value)
                elif value not in modules and value in self._user_code:
                    modules.add(value)
                    namespaces.append(vars(value))
        self._pending += function.__defaults__ or ()
        self._pending += [content for cell in function.__closure__ or () for content in gc.get_referents(cell)]

    @cached_property
    def _loaded_classes(self) -> dict[Name, type]:
        return {get_name(cls): cls for cls in _iterate_classes()}

    def _check_found(self, found: Any, description: str) -> None:
        if found is None:
            raise InputError(f"the stored state refers to {description}, which this program has not defined")

    def _import_member(self, name: Name) -> Any:
        if name[0] not in sys.modules:
            self.require_trust(
                f"the stored state refers to {'.'.join(name)}, whose module is not imported: "
                f"add `import {name[0]}` to the program"
            )
            _import_module(name)
        return find_loaded(name)

    def is_named_data(self, value: Any) -> bool:
        return id(value) in self._named_data

    def require_trust(self, reason: str) -> None:
        if not self._trust:
            raise TrustError(reason)

    def get_class(self, name: Name, counterpart: Any) -> type:
        """The class of a stored instance. ``counterpart`` is the live object at the instance's path."""
        cls: Any = type(counterpart)
        if get_name(cls) != name:
            moved = cls if get_name(cls)[1] == name[1] else None  # to another module
            cls = self._classes.get(name) or find_loaded(name) or self._loaded_classes.get(name)
            cls = cls or _import_entry_point(name) or moved or self._import_member(name)
        self._check_found(cls if isinstance(cls, type) else None, f"the class {'.'.join(name)}")
        if hasattr(cls, "__del__"):
            self.require_trust(f"creating a stored {'.'.join(name)} would run its __del__ on stored attributes")
        if self._classes.get(get_name(cls)) is not cls and not self._is_inert(cls):
            self.require_trust(f"the stored state holds a {'.'.join(name)}, a class that the live objects do not use")
        return cls

    def _is_inert(self, cls: type) -> bool:
        if cls not in self._user_code:
            bases = [base for base, package in _INERT_BASES.items() if get_name(cls)[0].startswith(package)]
            is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
            is_listed = cls is th.Tensor or get_name(cls)[0].startswith(_INERT_PACKAGES)
            return is_named_tuple or is_listed or is_loaded_subclass(cls, *bases)
        generated = ["__hash__"] if dataclasses.is_dataclass(cls) or issubclass(cls, enum.Enum) else []
        members = [vars(base) for base in cls.__mro__ if base in self._user_code]
        if any(namespace.get(name) for namespace in members for name in _IMPLICIT_METHODS if name not in generated):
            return False
        library_bases = [base for base in cls.__bases__ if get_name(base)[0] not in ("abc", "typing", "builtins")]
        return all(map(self._is_inert, library_bases))

    def get_callable(self, name: Name, counterpart: Any) -> Any:
        """A class, a module or an importable function that is itself a stored value."""
        if get_name(counterpart) == name:
            return counterpart
        if name in self._callables:
            return self._callables[name]
        self.require_trust(f"the stored state refers to {'.'.join(name)}, which the live objects' code does not name")
        found = find_loaded(name) or self._loaded_classes.get(name) or self._import_member(name)
        self._check_found(found, ".".join(name))
        return getattr(found, "__func__", found) if isinstance(found, staticmethod | classmethod) else found

    def get_code(self, code_name: tuple, counterpart: Any) -> tuple[CodeType, dict[str, Any]]:
        """The code and globals of a lambda or nested function. An edited one is found by its name and variables."""
        codes = self._codes
        if self._trust and not any(code.co_qualname == code_name[0] for code in codes):
            for function in [function for function in gc.get_objects() if type(function) is FunctionType]:
                if code_name[0].startswith(function.__code__.co_qualname):
                    codes = dict.fromkeys(iterate_code(function.__code__), function.__globals__) | codes
        self._codes = codes
        candidates = [code for code in codes if (code.co_qualname, code.co_freevars) == code_name[:2]]
        live = [code for code in candidates if code is getattr(counterpart, "__code__", None)]
        found = [code for code in live + candidates if get_code_name(code) == code_name]
        if not found and len(candidates) == 1:
            found = candidates
        if not found:
            self.require_trust(f"the stored state refers to {code_name[0]}, which the live objects' code does not name")
        self._check_found(found or None, f"the function {code_name[0]}")
        return found[0], codes[found[0]]
