"""Descriptors that make an assignment to a model's attribute take effect, or reject it."""

from collections.abc import Callable
from typing import Any

from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.settings import get_init_parameters, get_package_base_class, validate_value
from sb3_paper_algos.tracing.traceable import traceable


class _SettingDescriptor:
    """Intercepts assignments only. Without ``__get__``, a read is a plain lookup in the model's ``__dict__``."""

    def __init__(self, method: str | None = None, is_fixed: bool = False) -> None:
        self._method, self._is_fixed = method, is_fixed

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, model: Any, value: Any) -> None:
        attributes, name = vars(model), self._name
        previous, attributes[name] = attributes.get(name, value), value
        if "policy" not in attributes or previous == value:  # no policy yet: construction is in progress
            return
        try:
            if self._is_fixed:
                raise SettingError(
                    f"{name}={previous!r} is fixed once a {type(model).__name__} is built; pass {name}={value!r} to "
                    "the constructor or to `load`"
                )
            parameter = (
                get_init_parameters(get_package_base_class(type(model))).get(name) if isinstance(value, str) else None
            )
            if parameter is not None:  # a misspelled option would silently select another branch
                attributes[name] = validate_value(name, value, parameter.annotation)
            if self._method is not None:
                getattr(model, self._method)()
        except Exception:
            attributes[name] = previous
            raise


def applied_by(method: str) -> Any:
    """Declare a setting with derived state. Assigning a different value calls the model's ``method``."""
    return _SettingDescriptor(method)


def fixed_setting() -> Any:
    """Declare a setting that only the constructor can apply. Assigning a different value raises ``SettingError``."""
    return _SettingDescriptor(is_fixed=True)


def validated_option() -> Any:
    """Declare a setting annotated with a ``Literal``. Assigning any other string raises ``SettingError``."""
    return _SettingDescriptor()


def policy_attribute(name: str) -> Any:
    """Declare an alias of the policy's network ``name``, through which it can be read and replaced."""
    getter: Callable = traceable()(lambda model: getattr(model.policy, name))
    return property(getter, lambda model, network: setattr(model.policy, name, network))
