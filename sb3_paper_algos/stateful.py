"""Declared state: a class lists what it saves, under stored names that are independent of its attribute names."""

from collections import OrderedDict, deque
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np

from sb3_paper_algos.errors import InputError, prefix_errors

EXTRA_ATTRIBUTES_KEY = "extra_attributes"  # the field that holds the undeclared attributes, which user code added
NOT_STORED = object()  # a migration's value for a field that the earlier format lacked; the attribute is not modified
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class Stateful:
    """Mixin for a class with declared state. Both declarations are merged along the MRO.

    A field whose value is itself ``Stateful`` is restored in place; any other is assigned with ``setattr``, so a
    property can compute a field. Undeclared attributes that hold plain data are saved under their own names.
    """

    # Stored name -> attribute. A stored name is part of the file format: changing it requires a migration.
    saved_fields: ClassVar[Mapping[str, str]] = {}
    # Attributes that the constructor or a later call rebuilds.
    transient_attributes: ClassVar[tuple[str, ...]] = ()

    def capture_state(self) -> dict[str, Any]:
        """Return the fields by stored name. Arrays are not copied, so serialize them before the object changes."""
        state = {name: getattr(self, attribute) for name, attribute in get_saved_fields(type(self)).items()}
        state = {name: value.capture_state() if isinstance(value, Stateful) else value for name, value in state.items()}
        return state | {
            EXTRA_ATTRIBUTES_KEY: {
                name: value for name, value in get_extra_attributes(self).items() if is_plain_data(value)
            }
        }

    def validate_state(self, state: Any) -> None:
        """Raise ``InputError`` unless ``state`` is valid for ``restore_state``. Modifies nothing."""
        fields = get_saved_fields(type(self))
        check_field_names(state, [*fields, EXTRA_ATTRIBUTES_KEY])
        for name, attribute in fields.items():
            if isinstance(member := getattr(self, attribute, None), Stateful) and state[name] is not NOT_STORED:
                with prefix_errors(name):
                    member.validate_state(state[name])

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore a ``state`` that passed ``validate_state``. The object may take ownership of its arrays."""
        for name, attribute in get_saved_fields(type(self)).items():
            if state[name] is NOT_STORED:
                continue
            if isinstance(member := getattr(self, attribute, None), Stateful):
                member.restore_state(state[name])
            else:
                setattr(self, attribute, state[name])
        declared = get_declared_attributes(type(self))
        vars(self).update({name: value for name, value in state[EXTRA_ATTRIBUTES_KEY].items() if name not in declared})


def get_saved_fields(cls: type, declaration: str = "saved_fields") -> dict[str, str]:
    """Return stored name -> attribute for ``cls`` and its bases. A subclass may remap a stored name."""
    return {name: field for base in cls.__mro__[::-1] for name, field in vars(base).get(declaration, {}).items()}


def get_stored_name(cls: type) -> str:
    """Return the name of ``cls`` in files: its own ``stored_name`` attribute, or else its ``__name__``."""
    return vars(cls).get("stored_name", cls.__name__)


def get_transient_attributes(cls: type, declaration: str = "transient_attributes") -> set[str]:
    return {name for base in cls.__mro__ for name in vars(base).get(declaration, ())}


def get_declared_attributes(cls: type) -> set[str]:
    return {*get_saved_fields(cls).values(), *get_transient_attributes(cls)}


def get_extra_attributes(instance: object) -> dict[str, Any]:
    """Return the attributes that no class of ``instance`` declares, as saved or as transient."""
    declared = get_declared_attributes(type(instance))
    return {name: value for name, value in vars(instance).items() if name not in declared}


def check_field_names(state: Any, expected: Collection[str]) -> None:
    """Raise ``InputError`` unless ``state`` is a dict with exactly the ``expected`` keys."""
    if not isinstance(state, dict):
        raise InputError(f"the stored state is a {type(state).__name__}; expected the fields {sorted(expected)}")
    if missing := [name for name in expected if name not in state]:
        raise InputError(f"the stored state lacks the field {', '.join(map(repr, missing))}")
    if unknown := [name for name in state if name not in expected]:
        raise InputError(f"the stored state has the unknown field {', '.join(map(repr, unknown))}")


def is_plain_data(value: Any) -> bool:
    """Whether ``value`` consists only of numbers, strings, arrays and built-in containers."""
    if type(value) in _SCALAR_TYPES or isinstance(value, np.number | np.bool_):
        return True
    if type(value) in (list, tuple, set, frozenset, deque):
        return _SCALAR_TYPES.issuperset(map(type, value)) or all(map(is_plain_data, value))
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain_data, value)) and all(map(is_plain_data, value.values()))
    return type(value) is np.ndarray and (not value.dtype.hasobject or all(map(is_plain_data, value.flat)))
