"""Conditions on Python objects, compiled into a function that is cheap enough to call at every step."""

from collections.abc import Callable, Mapping
from typing import Any

from sb3_paper_algos.tracing.dict_watcher import change_count, watch_dict

_CHECK_TEMPLATE = """
def check_guards():
    global verified_count
    try:
        if (count := change_count.value) != verified_count:
            if not ({watched}):
                return False
            verified_count = count
        return {unwatched}
    except (AttributeError, LookupError, RuntimeError, ValueError):  # a value is gone, or has become an array
        return False
"""


class Guards:
    """The conditions under which a trace is valid.

    Evaluating hundreds of them would cost more than a small network's forward pass. Most read a dict that rarely
    changes, so those are evaluated only after a watched dict has changed.
    """

    def __init__(self) -> None:
        self._conditions: dict[str, bool] = {}  # whether each reads only a watched dict
        self._values: dict[str, Any] = {}
        self._watched: dict[int, Mapping] = {}

    def watch_mapping[Watched: Mapping](self, mapping: Watched) -> Watched:
        """Declare that ``mapping`` rarely changes."""
        self._watched[id(mapping)] = mapping
        return mapping

    def add_condition(self, kind: str, template: str, *values: Any) -> None:
        """Add a condition.

        :param kind: What it protects. The tests disable one kind at a time.
        :param template: A Python expression in which ``{0}``, ``{1}``, ... refer to ``values``. If the first is a
            watched mapping, the expression's result must depend on nothing else that can change.
        """
        names = [f"v{id(value)}" for value in values]
        self._values.update(zip(names, values, strict=True))
        self._conditions[template.format(*names)] = id(values[0]) in self._watched

    def compile_check(self) -> Callable[[], bool]:
        """A function that returns whether all conditions hold. It keeps their values alive."""
        for mapping in self._watched.values():
            watch_dict(mapping)
        watched, unwatched = (
            " and ".join(condition for condition, is_watched in self._conditions.items() if is_watched == selected)
            or True
            for selected in (True, False)
        )
        namespace: dict[str, Any] = self._values | {"change_count": change_count, "verified_count": None}
        exec(compile(_CHECK_TEMPLATE.format(watched=watched, unwatched=unwatched), "<guards>", "exec"), namespace)
        return namespace.pop("check_guards")
