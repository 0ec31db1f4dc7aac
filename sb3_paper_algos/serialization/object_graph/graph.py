"""The table of the live objects that are reachable from some roots."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from sb3_paper_algos.serialization.object_graph import arrays, caches, instances, libraries, native, values
from sb3_paper_algos.serialization.object_graph.nodes import SCALAR_TYPES, Description, Uncapturable
from sb3_paper_algos.stateful import Stateful, get_declared_attributes

NO_EXTERNALS: Mapping[str, Any] = MappingProxyType({})
# A longer container's flat lists and dicts, such as a replay buffer's infos, are left to pickle and its memo.
_MAX_ITEMS_AS_NODES = 1000


class Root(NamedTuple):
    """:param exclude: Attributes that are neither captured nor restored.
    :param use_state_methods: Use the instance's ``get_state`` or its declared fields, if it has any.
    """

    instance: Any
    exclude: Collection[str] = ()
    use_state_methods: bool = False


@dataclass(slots=True, eq=False)
class Node:
    instance: Any
    index: int
    parent: Node | None
    label: str
    description: Description = field(init=False)
    children: dict[str, Node] = field(default_factory=dict)
    expected: Node | None = None  # the node that a fresh run will have in its place, according to the origins


def _is_flat(value: Any) -> bool:
    if type(value) is dict:
        return SCALAR_TYPES.issuperset(map(type, value)) and SCALAR_TYPES.issuperset(map(type, value.values()))
    return type(value) is list and SCALAR_TYPES.issuperset(map(type, value))


def _iterate_labeled(description: Description) -> Iterator[tuple[str, Any]]:
    """Enumerate the values that may hold other nodes. A label is part of the file format."""
    for name, value in description.attributes.items():
        if type(value) not in SCALAR_TYPES:
            yield f".{name}", value
    for index, value in enumerate(description.arguments):
        if type(value) not in SCALAR_TYPES:
            yield f"({index})", value
    items = description.items
    if SCALAR_TYPES.issuperset(map(type, items)):
        return
    for index, value in enumerate(items):
        if type(value) in SCALAR_TYPES or (len(items) > _MAX_ITEMS_AS_NODES and _is_flat(value)):
            continue
        if description.kind == "mapping" and index and index % 2 == 0 and type(items[index - 1]) in (str, int):
            yield f"[{items[index - 1]!r}]", value
        elif description.kind == "mujoco" and index:
            yield f".{value[0]}", value[1]
        else:
            yield (f"{{{index}}}" if description.kind == "mapping" else f"[{index}]"), value


class Graph:
    """Breadth-first, so a parent precedes its children. Scalars and plain tuples are not nodes.

    :param kept: The ids of objects that are not traversed.
    :param others: Further objects to include, which no root needs to reach.
    """

    def __init__(
        self,
        roots: Mapping[str, Root],
        externals: Mapping[str, Any] = NO_EXTERNALS,
        origins: Graph | None = None,
        kept: Collection[int] = (),
        others: Iterable[Any] = (),
    ) -> None:
        self.nodes: list[Node] = []
        self.by_id: dict[int, Node] = {}
        self.by_name: dict[str, Node] = {}
        self._roots, self._origins = roots, origins
        self._plain_classes: set[type] = {list, dict}  # skips the kind lookup for their instances
        self._device_copies: dict[int, Any] = {}
        for name, instance in [*((name, root.instance) for name, root in roots.items()), *externals.items()]:
            node = self.by_name[name] = self.by_id.get(id(instance)) or self._add_node(instance, None, name)
            node.expected = None if origins is None else origins.by_name.get(name)
        for instance in others:
            if id(instance) not in self.by_id:
                self._add_node(instance, self.nodes[0], "")
        for node in self.nodes:  # grows during the loop
            node.description = Description("kept") if id(node.instance) in kept else self._describe(node)
            pending = list(_iterate_labeled(node.description))
            for label, value in pending:
                if type(value) is tuple:
                    if not SCALAR_TYPES.issuperset(map(type, value)):
                        pending += [(f"{label}[{index}]", item) for index, item in enumerate(value)]
                elif type(value) not in SCALAR_TYPES:
                    node.children[label] = self.by_id.get(id(value)) or self._add_node(value, node, label)

    def _add_node(self, instance: Any, parent: Node | None, label: str) -> Node:
        node = self.by_id[id(instance)] = Node(instance, len(self.nodes), parent, label)
        self.nodes.append(node)
        if self._origins is not None and parent is not None:
            node.expected = self._origins.by_id.get(id(instance)) or (
                parent.expected and parent.expected.children.get(label)
            )
        return node

    def _describe(self, node: Node) -> Description:
        instance, cls = node.instance, type(node.instance)
        if node.parent is None:
            if (root := self._roots.get(node.label)) is None:
                return Description("external")
            by_methods = root.use_state_methods and instances.describe_by_methods(instance, root.exclude)
            return by_methods or Description("root", attributes=instances.read_attributes(instance, root.exclude))
        if cls is Uncapturable:
            return Description("uncapturable", (instance.reason,))
        try:
            return instances.describe_instance(instance) if cls in self._plain_classes else self._search_kinds(node)
        except Exception as error:  # an unsupported object must not abort the checkpoint
            return Description("uncapturable", (repr(error),))

    def _search_kinds(self, node: Node) -> Description:
        instance, cls = node.instance, type(node.instance)
        is_new = self._origins is not None and id(instance) not in self._origins.by_id
        description = (
            arrays.describe_array(instance, self._device_copies)
            or values.describe_value(instance)
            or caches.describe_cache(instance)
            or (native.describe_spec(instance) if is_new else None)
            or native.describe_native(instance)
            or libraries.describe_library_value(instance)
        )
        # `set_state` needs a live object. One that a fresh run lacks is rebuilt from its attributes.
        if description is None and (self._origins is None or type(node.expected and node.expected.instance) is cls):
            description = instances.describe_by_methods(instance)
        if description is not None:
            return description
        if not instances.is_supported_class(cls):
            return native.describe_foreign(instance)
        if not (callable(instance) or instances.has_state_methods(cls) or isinstance(instance, Stateful)):
            self._plain_classes.add(cls)
        return instances.describe_instance(instance)

    def get_excluded_attributes(self, node: Node) -> Collection[str]:
        """Return the attributes that a stored state may not set."""
        excluded = self._roots[node.label].exclude if node.parent is None else ()
        return (
            {*excluded, *get_declared_attributes(type(node.instance))}
            if node.description.kind == "declared"
            else excluded
        )

    def format_path(self, node: Node) -> str:
        labels = []
        while node.parent is not None:
            labels.append(node.label)
            node = node.parent
        return type(node.instance).__name__ + "".join(reversed(labels))
