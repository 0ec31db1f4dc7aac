"""Validation of settings against the annotations of the constructor that takes them."""

import functools
import inspect
import math
import numbers
import os
import re
import reprlib
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Union

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, Strict, TypeAdapter, ValidationError

from sb3_paper_algos.errors import SettingError, format_unknown_name
from sb3_paper_algos.number_parsing import parse_number
from sb3_paper_algos.setting_conflicts import check_settings_used
from sb3_paper_algos.setting_limits import check_setting_size, check_setting_sizes


@dataclass(frozen=True)
class Range:
    """The bounds of a number in an ``Annotated`` type. Both are inclusive, unless ``excludes_low`` is set."""

    low: float
    high: float = math.inf
    excludes_low: bool = False

    def validate_number(self, number: float) -> float:
        if not self.low <= number <= self.high or (self.excludes_low and number == self.low):
            raise ValueError(f"expected a number {self}")
        return number

    def __str__(self) -> str:
        lower = f"above {self.low:g}" if self.excludes_low else f"of at least {self.low:g}"
        return lower if self.high == math.inf else f"{lower} and at most {self.high:.10g}"


PositiveInt = Annotated[int, Range(1)]
NonNegativeInt = Annotated[int, Range(0)]
UnitFloat = Annotated[float, Range(0, 1)]
PositiveUnitFloat = Annotated[float, Range(0, 1, excludes_low=True)]
PositiveFloat = Annotated[float, Range(0, excludes_low=True)]
NonNegativeFloat = Annotated[float, Range(0)]
Seed = Annotated[int, Range(0, 2**32 - 1)]
LearningRate = NonNegativeFloat | Callable[[float], float]

_PACKAGE_DIRECTORY = Path(__file__).parent
_get_signature = functools.cache(inspect.signature)
_NUMBER_WITH_ONE_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")


def _parse_real(value: Any) -> Any:
    number = parse_number(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ValueError("expected a number")
    return number


def _make_strict(hint: Any, also_accepted: Any, convert: Callable[[Any], Any]) -> Any:
    """Return ``hint`` without pydantic's coercions, except that ``convert`` applies to ``also_accepted`` types."""
    return Annotated[hint, Strict(), BeforeValidator(lambda x: convert(x) if isinstance(x, also_accepted) else x)]


_PYDANTIC_TYPES = {
    int: Annotated[int, Field(gt=-(2**63), lt=2**63), BeforeValidator(_parse_real)],
    float: Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_parse_real)],
    bool: _make_strict(bool, np.bool_, bool),
    str: _make_strict(str, os.PathLike, os.fspath),
}


def _to_pydantic_type(hint: Any) -> Any:
    """Attach this package's coercion rules to each type in ``hint``, so that constructors keep plain annotations."""
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return Annotated[_to_pydantic_type(members[0]), AfterValidator(members[1].validate_number)]
    if origin in (Union, list, tuple, dict):
        generic = origin[tuple(map(_to_pydantic_type, members))]
        if origin is Union:
            return Annotated[generic, Field(union_mode="left_to_right")]
        return _make_strict(generic, Mapping if origin is dict else list | tuple, origin)
    if origin in (Literal, type) or hint in (Any, ...):
        return hint
    return _PYDANTIC_TYPES.get(hint) or InstanceOf[origin or hint]  # type: ignore[misc]


@functools.cache
def _get_type_adapter(hint: Any, hint_repr: str) -> TypeAdapter:
    """``hint_repr`` completes the cache key: unions that differ in order are equal, but convert differently."""
    return TypeAdapter(_to_pydantic_type(hint))


def _describe_annotation(hint: Any) -> str:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is Union:
        return " or ".join(map(_describe_annotation, members))
    if origin is Annotated:
        return f"{_describe_annotation(members[0])} {members[1]}"
    if origin is Literal:
        return " or ".join(map(repr, members))
    if origin is type:
        return f"a subclass of {members[0].__name__}"
    if origin in (list, tuple):
        return f"a list [{', '.join('...' if member is ... else _describe_annotation(member) for member in members)}]"
    descriptions = {int: "a whole number", float: "a number", bool: "true or false", str: "a string", NoneType: "None"}
    descriptions |= {dict: "a mapping", Callable: "a function"}  # type: ignore[dict-item]
    return descriptions.get(origin or hint) or f"a {hint.__name__}"


def validate_value(name: str, value: Any, hint: Any) -> Any:
    """Return ``value`` converted to the type ``hint``.

    :raises SettingError: If the setting ``name`` has another type, is out of range or exceeds its size limit.
    """
    # SB3 accepts these two values, which are outside the annotated types.
    if name == "verbose" and isinstance(value, bool):
        return int(value)
    if name == "max_grad_norm" and isinstance(value, float | str) and value in (math.inf, "inf"):
        return math.inf
    try:
        value = _get_type_adapter(hint, repr(hint)).validate_python(value)
    except ValidationError:
        message = f"{name} must be {_describe_annotation(hint)}, not {reprlib.repr(value)}"
    else:
        check_setting_size(name, value)
        return value
    if isinstance(value, str) and _NUMBER_WITH_ONE_COMMA.fullmatch(value):
        may_be_thousands = re.fullmatch(r"[1-9]\d{0,2},\d{3}", value)
        message += f"; write {value.replace(',', '') + ' or ' if may_be_thousands else ''}{value.replace(',', '.')}"
    raise SettingError(message)


def get_init_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """Return the named parameters of ``cls.__init__``, and those of the bases that receive its ``**kwargs``."""
    parameters: dict[str, inspect.Parameter] = {}
    for ancestor in cls.__mro__[:-1]:
        if "__init__" not in vars(ancestor):
            continue
        declared = list(_get_signature(vars(ancestor)["__init__"]).parameters.values())[1:]
        for parameter in declared:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                parameters.setdefault(parameter.name, parameter)
        if not declared or declared[-1].kind is not declared[-1].VAR_KEYWORD:
            break
    return parameters


def _is_defined_in_package(cls: type) -> bool:
    """Whether ``cls`` itself is defined in a source file of this package. ``__module__`` only locates the file."""
    namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return namespace.get(cls.__name__) is cls and Path(namespace.get("__file__") or "").is_relative_to(
        _PACKAGE_DIRECTORY
    )


def get_package_base_class(cls: type) -> type:
    """Return the first class in the MRO of ``cls`` that this package defines, or ``object`` if there is none."""
    return next((parent for parent in cls.__mro__ if _is_defined_in_package(parent)), object)


def _accepts_any_keyword(cls: type) -> bool:
    """Whether the constructor is external and has ``**kwargs``, from which it may read undeclared keywords."""
    owner = next(parent for parent in cls.__mro__ if "__init__" in vars(parent))
    return not _is_defined_in_package(owner) and inspect.getfullargspec(vars(owner)["__init__"]).varkw is not None


def _is_algorithm(cls: type) -> bool:
    from stable_baselines3.common.base_class import BaseAlgorithm  # not at module level, since it loads torch

    return issubclass(cls, BaseAlgorithm)


def check_setting_names(cls: type, names: typing.Iterable[str]) -> None:
    """Raise ``SettingError`` if the constructor of ``cls`` does not accept one of ``names``."""
    known = get_init_parameters(cls)
    # An algorithm's `load` sets its keywords as attributes, so no constructor would reject a misspelled one.
    if _accepts_any_keyword(cls) and not _is_algorithm(cls):
        return
    for name in names:
        if name not in known:
            raise SettingError(
                format_unknown_name(f"{cls.__name__} setting", name, (key for key in known if key[0] != "_"))
            )


def validate_settings(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` converted to the annotated types. Keywords of external classes are not converted."""
    check_setting_names(cls, values)
    known = get_init_parameters(get_package_base_class(cls))
    external = {name: value for name, value in values.items() if name not in known}
    settings = {name: validate_value(name, values[name], known[name].annotation) for name in values if name in known}
    settings |= external
    check_setting_sizes(settings)
    return settings


def checked[**Arguments, Result](init: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate an ``__init__`` so that it receives only known, well-typed keywords that have an effect."""
    positional = list(inspect.signature(init).parameters.values())[1:]
    names = [parameter.name for parameter in positional if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

    @functools.wraps(init)
    def validate_and_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        owner = next(cls for cls in type(self).__mro__ if vars(cls).get("__init__") is validate_and_init)
        positional_settings = validate_settings(owner, dict(zip(names, args, strict=False)))
        keyword_settings = validate_settings(owner, kwargs)
        given, cls = positional_settings | keyword_settings, type(self)
        check_setting_sizes(given)
        # A subclass forwards its own defaults, which must not count as settings given by the caller.
        defaults = get_init_parameters(cls)
        parameters = {name: defaults.get(name, parameter) for name, parameter in get_init_parameters(owner).items()}
        values = {name: parameter.default for name, parameter in get_init_parameters(owner).items()} | given
        check_settings_used(cls.__name__, parameters, given, values)
        return init(self, *positional_settings.values(), *args[len(names) :], **keyword_settings)

    return validate_and_init  # type: ignore[return-value]


def validate_arguments[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that its arguments are validated against its annotations, as ``checked`` does."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def validate_and_call(*args: Any, **kwargs: Any) -> Result:
        for name in kwargs.keys() - signature.parameters.keys():
            raise SettingError(format_unknown_name(f"argument of {function.__name__}:", name, signature.parameters))
        given = signature.bind(*args, **kwargs).arguments
        return function(
            **{name: validate_value(name, given[name], signature.parameters[name].annotation) for name in given}
        )  # type: ignore[call-arg]

    return validate_and_call
