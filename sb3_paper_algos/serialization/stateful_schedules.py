"""The state of schedules that do not depend on the progress alone, such as a warm-up that counts its calls."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from sb3_paper_algos.serialization.object_graph.variables import ScalarVariables
from sb3_paper_algos.serialization.object_state import ObjectState, get_missed


class StatefulSchedules:
    """Captures the objects and closures of ``schedules``, by setting name, and restores them in place.

    Construct it at the start of training. ``externals`` is as in ``ObjectState``.
    """

    def __init__(self, schedules: Mapping[str, Any], externals: Mapping[str, Any]) -> None:
        self._schedules = SimpleNamespace(**schedules)
        self._origins = ObjectState(self._schedules, externals=externals).find_origins()
        self._variables = ScalarVariables(self._origins)

    def capture_state(self, externals: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Return the state, and the names of the attributes, globals and class attributes that it omits."""
        state = ObjectState(self._schedules, externals=externals).capture(self._origins)
        missed = [f"the state of {name.removeprefix('SimpleNamespace.')}" for name in get_missed(state)]
        return state, missed + self._variables.list_changed()

    def prepare_state(self, state: Any, externals: Mapping[str, Any], trust: bool) -> Callable[[], None]:
        """Validate ``state``, modifying nothing. Returns the function that restores it."""
        return ObjectState(self._schedules, externals=externals).prepare(state, trust, self._origins)
