"""Scalar module globals and class attributes. They are not captured, so their changes are reported."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from sb3_paper_algos.serialization.object_graph.graph import Graph
from sb3_paper_algos.serialization.object_graph.instances import has_state_methods
from sb3_paper_algos.serialization.object_graph.nodes import SCALAR_TYPES
from sb3_paper_algos.serialization.object_graph.symbols import iterate_code
from sb3_paper_algos.serialization.object_graph.user_code import UserCode


class ScalarVariables:
    """The variables that the user's code in ``graph`` assigns. Changes to other variables are not reported."""

    def __init__(self, graph: Graph) -> None:
        user_code = UserCode(node.instance for node in graph.by_name.values())
        instances = [node.instance for node in graph.nodes]
        types = [cls for cls in dict.fromkeys(map(type, instances)) if not has_state_methods(cls)]
        classes = {base: None for cls in types for base in cls.__mro__ if base in user_code}
        # `__init__` may count instances, which does not affect the existing ones.
        members = [member for cls in classes for name, member in vars(cls).items() if name != "__init__"]
        self._variables: dict[str, tuple[Mapping[str, Any], str, Any]] = {}
        for member in members + instances:
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(function) is not FunctionType or function not in user_code:
                continue
            function = inspect.unwrap(function, stop=lambda each: not inspect.isfunction(vars(each)["__wrapped__"]))
            for name in _iterate_operands(function, "STORE_GLOBAL"):
                self._add_variable(f"the global {name}", function.__globals__, name)
            for name in _iterate_operands(function, "STORE_ATTR"):
                for cls in classes:
                    self._add_variable(f"the class attribute {cls.__name__}.{name}", vars(cls), name)

    def _add_variable(self, label: str, namespace: Mapping[str, Any], name: str) -> None:
        # None is often the placeholder of a lazily loaded constant.
        if namespace.get(name) is not None and type(namespace[name]) in SCALAR_TYPES:
            self._variables[label] = namespace, name, namespace[name]

    def list_changed(self) -> list[str]:
        return [
            label
            for label, (namespace, name, initial) in self._variables.items()
            if (value := namespace.get(name)) is not initial and (type(value) is not type(initial) or value != initial)
        ]


def _iterate_operands(function: FunctionType, opname: str) -> Iterator[str]:
    for code in iterate_code(function.__code__):
        yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == opname)
