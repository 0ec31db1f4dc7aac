"""The state of one component of a run: its declared fields, and its other attributes as an object graph."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.object_graph import Origins, Root, capture_graph, prepare_graph
from sb3_paper_algos.stateful import (
    EXTRA_ATTRIBUTES_KEY,
    Stateful,
    check_field_names,
    get_declared_attributes,
    is_plain_data,
)

ROOT = "root"


class ObjectState:
    """Captures and restores the state of ``instance``, such as a model or a callback.

    :param exclude: Attributes that are neither captured nor restored.
    :param externals: Other components of the run, which the attributes may refer to. They are stored by name.
    :param use_state_methods: Use ``get_state`` and ``set_state``, if the instance has them and declares no fields.
    """

    def __init__(
        self,
        instance: Any,
        exclude: Collection[str] = (),
        externals: Mapping[str, Any] | None = None,
        use_state_methods: bool = True,
    ) -> None:
        self._instance, self._externals = instance, externals or {}
        self._is_declared = isinstance(instance, Stateful)
        self._exclude = {*exclude, *get_declared_attributes(type(instance))}
        self._roots = {ROOT: Root(instance, self._exclude, use_state_methods and not self._is_declared)}

    def get_attributes(self) -> dict[str, Any]:
        """Return the attributes that are neither declared nor excluded."""
        return {name: value for name, value in vars(self._instance).items() if name not in self._exclude}

    def find_origins(self) -> Origins:
        return Origins(self._roots, self._externals)

    def capture(self, origins: Origins | None = None) -> dict[str, Any]:
        """Return the state. ``get_missed`` lists the attributes that it omits."""
        attributes = list(self.get_attributes().values())
        externals = {} if is_plain_data(attributes) and not hasattr(self._instance, "get_state") else self._externals
        return {
            "fields": self._instance.capture_state() | {EXTRA_ATTRIBUTES_KEY: {}} if self._is_declared else None,
            "attributes": capture_graph(self._roots, externals, origins),
            "externals": list(externals),
        }

    def validate_fields(self, state: Any) -> None:
        check_field_names(state, ["fields", "attributes", "externals"])
        if self._is_declared:
            self._instance.validate_state(state["fields"])
        elif state["fields"] is not None:
            raise InputError(f"the stored fields {sorted(state['fields'])} are not a {type(self._instance).__name__}'s")

    def prepare(self, state: Any, trust: bool, origins: Origins | None = None) -> Callable[[], None]:
        """Validate ``state``, modifying nothing. Returns the function that restores it."""
        self.validate_fields(state)
        # A callback or a log that this run lacks must not prevent the resume.
        externals = {name: self._externals.get(name, object()) for name in state["externals"]} | dict(self._externals)
        restore_attributes = prepare_graph(self._roots, state["attributes"], externals, trust, origins)

        def restore_object() -> None:
            if self._is_declared:
                # `exclude` applies only to the graph
                self._instance.restore_state(state["fields"] | {EXTRA_ATTRIBUTES_KEY: {}})
            restore_attributes()

        return restore_object


def get_missed(state: dict[str, Any] | None) -> list[str]:
    """Return the names of the attributes that ``ObjectState.capture`` omitted from ``state``."""
    return [] if state is None else state["attributes"]["missed"]
