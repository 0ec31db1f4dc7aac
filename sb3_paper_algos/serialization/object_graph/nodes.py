"""The types that the node kinds, the capture and the restoration share."""

import enum
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
ABSENT: Any = object()  # no such live object
Action = Callable[[], object]


class Binding(enum.Enum):
    """How a stored node becomes a live object."""

    VALUE = enum.auto()  # built from its arguments
    MUTABLE = enum.auto()  # restored in place if it existed at the start of training, else created
    ATTACHED = enum.auto()  # restored in place; it cannot be created
    RESOURCE = enum.auto()  # the live one is used if there is one, else the attribute keeps its live value


@dataclass(slots=True)
class Description:
    """One object, without the contents of the objects that it refers to."""

    kind: str
    arguments: tuple = ()  # fixed at creation
    items: tuple = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    memory: np.ndarray | None = None  # a view of the object's bytes
    prefers_live: bool = False  # restore the live object at the same path, even if this one has no origin


class Kind(NamedTuple):
    """:param create: ``(restorer, index, *arguments)`` returns a new object.
    :param prepare: ``(restorer, target, items)`` validates ``items`` and returns the action that writes them.
    :param is_late: The action reads other nodes' contents, so it runs after them.
    """

    binding: Binding
    create: Callable[..., Any] | None = None
    prepare: Callable[[Any, Any, tuple], Action] | None = None
    is_late: bool = False

    @classmethod
    def from_builder(cls, build: Callable[..., Any]) -> Kind:
        """For a value that ``build`` makes from the node's arguments alone."""
        return cls(Binding.VALUE, lambda _restorer, _index, *arguments: build(*arguments))


class Record(NamedTuple):
    """A stored node. The field order is part of the file format."""

    kind: str
    parent: int | None  # the index of the node under which it was first found
    label: str  # its attribute or key there; for a root or an external, its name
    origin: tuple[int, int | None] | None  # see ``Origins.get_origin``
    prefers_live: bool
    arguments: tuple
    items: tuple
    attributes: tuple[tuple[str, Any], ...]
    deleted: tuple[str, ...] | None  # attributes to delete; None for all that ``attributes`` lacks
    location: tuple[int, int] | None  # memory segment and byte offset


class Uncapturable(NamedTuple):
    """A placeholder for a state that could not be read."""

    reason: str


class Reference(int):
    """A node's index, as loaded from a persistent id."""

    __slots__ = ()


KINDS: dict[str, Kind] = {
    "root": Kind(Binding.ATTACHED),
    "external": Kind(Binding.ATTACHED),
    "resource": Kind(Binding.RESOURCE),
    "kept": Kind(Binding.RESOURCE),  # holds an uncapturable object, or is held by one that does
    "uncapturable": Kind(Binding.RESOURCE),
}


def is_loaded_subclass(cls: type, *dotted_names: str) -> bool:
    """Whether ``cls`` derives from one of the named classes. Imports nothing: an unloaded class has no instances."""
    for dotted_name in dotted_names:
        module, _, name = dotted_name.rpartition(".")
        base = getattr(sys.modules.get(module), name, None)
        if isinstance(base, type) and issubclass(cls, base):
            return True
    return False
