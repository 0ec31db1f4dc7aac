"""Capture: converts live objects to bytes and arrays."""

import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from sb3_paper_algos.serialization.object_graph.arrays import assign_segments
from sb3_paper_algos.serialization.object_graph.graph import NO_EXTERNALS, Graph, Node, Root
from sb3_paper_algos.serialization.object_graph.nodes import KINDS, Binding, Record
from sb3_paper_algos.serialization.object_graph.origins import Origins

MIN_BUFFER_BYTES = 1 << 12  # smaller segments stay inside the pickle
_CONTAINER_KINDS = ("collection", "mapping", "object_array")


class _TablePickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, graph: Graph, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(stream, protocol=5, buffer_callback=buffers.append)
        self._nodes = graph.by_id

    def persistent_id(self, value: Any) -> int | None:
        node = self._nodes.get(id(value))
        return None if node is None else node.index


def capture_graph(
    roots: Mapping[str, Root],
    externals: Mapping[str, Any] = NO_EXTERNALS,
    origins: Origins | None = None,
    is_atomic: bool = False,
) -> dict[str, Any]:
    """Return the state of ``roots``. Its ``buffers`` are views of their arrays, so store it before they change.

    ``missed`` in the result names the attributes that hold something uncapturable, and ``missed_roots`` their roots.
    Such an attribute keeps its live value at a restoration.

    :param externals: Objects that are stored by name alone.
    :param origins: The same roots at the start of training. Without it, restored objects are copies.
    :param is_atomic: A root with a missed attribute keeps all its live values.
    """
    graph = full_graph = Graph(roots, externals, origins)
    missed = [node for node in full_graph.nodes if _is_uncapturable(node, origins is not None)]
    parents = defaultdict(list)
    for node in full_graph.nodes if missed else ():
        for child in node.children.values():
            parents[child].append(node)
    referrers = _find_reachable(missed, lambda node: parents[node] if node.parent else ())
    names = [_format_missed(full_graph, node) for node in missed]
    if missed:
        starts = [node for node in referrers if node.parent or is_atomic or node.description.kind == "state_methods"]
        kept = _find_kept(full_graph, starts, parents)
        graph = Graph(roots, externals, origins, {id(node.instance) for node in kept})
    return _serialize_graph(graph, origins) | {
        "missed": list(dict.fromkeys(names)),
        "missed_roots": [name for name in roots if full_graph.by_name[name] in referrers],
    }


def _find_reachable(starts: Iterable[Node], get_neighbors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    pending = list(starts)
    found = set(pending)
    while pending:
        neighbors = set(get_neighbors(pending.pop())) - found
        found |= neighbors
        pending += neighbors
    return found


def _find_kept(graph: Graph, referrers: list[Node], parents: Mapping[Node, list[Node]]) -> set[Node]:
    """Return ``referrers``, and every node whose restoration would modify a part of them or needs such a part."""

    def is_value(node: Node) -> bool:
        return KINDS[node.description.kind].binding is Binding.VALUE

    descendants = _find_reachable(referrers, lambda node: [child for child in node.children.values() if child.parent])
    parts = {node for node in descendants if node.parent and not is_value(node)}
    _, locations = assign_segments(_get_memories(graph))
    segments = {locations[node.index][0] for node in parts if node.index in locations}
    parts |= {graph.nodes[index] for index, (segment, _) in locations.items() if segment in segments}
    return {*referrers, *_find_reachable(parts, lambda node: filter(is_value, parents[node]))}


def _get_memories(graph: Graph) -> dict[int, np.ndarray]:
    return {node.index: node.description.memory for node in graph.nodes if node.description.memory is not None}


def _is_uncapturable(node: Node, has_origins: bool) -> bool:
    description, expected = node.description, node.expected and node.expected.description
    if description.kind == "uncapturable":
        return True
    binding = KINDS[description.kind].binding
    if not has_origins or node.parent is None or binding in (Binding.VALUE, Binding.MUTABLE):
        return False
    if expected and (expected.kind, expected.arguments) == (description.kind, description.arguments):
        return False
    # A resource that was opened on first use, such as a window, is opened again by an owner that keeps its live value.
    owner = node.parent
    while owner.parent is not None and owner.description.kind in _CONTAINER_KINDS:
        owner = owner.parent
    return binding is Binding.ATTACHED or owner.expected is None or owner.expected.instance is not owner.instance


def _format_missed(graph: Graph, node: Node) -> str:
    """Return the root's class and attribute name, which the user can change."""
    reason = node.description.arguments if node.description.kind == "uncapturable" else ()
    while node.parent is not None and node.parent.parent is not None:
        node = node.parent
    root = node.parent or node
    path = (
        f"{graph.format_path(root)}.get_state()"
        if root.description.kind == "state_methods"
        else graph.format_path(node)
    )
    return path + "".join(f" ({text})" for text in reason)


def _get_deleted_attributes(node: Node) -> tuple[str, ...] | None:
    """List only known deletions if possible, so that an attribute added by a newer class version is kept."""
    if node.description.kind in ("state_methods", "kept"):
        return ()
    if node.expected is None or (node.parent is not None and node.expected.instance is not node.instance):
        return None
    return tuple(name for name in node.expected.description.attributes if name not in node.description.attributes)


def _serialize_graph(graph: Graph, origins: Origins | None) -> dict[str, Any]:
    segments, locations = assign_segments(_get_memories(graph))
    records = []
    for node in graph.nodes:
        description, parent = node.description, node.parent
        is_field = parent is not None and parent.description.kind == "mujoco" and node.label.startswith(".")
        has_finalizer = description.prefers_live and hasattr(type(node.instance), "__del__")
        record = Record(
            description.kind,
            None if parent is None else parent.index,
            node.label,
            None if origins is None else origins.get_origin(node),
            is_field or has_finalizer or (description.prefers_live and origins is None),
            description.arguments,
            description.items,
            tuple(description.attributes.items()),
            _get_deleted_attributes(node),
            locations.get(node.index),
        )
        records.append(tuple(record))
    contents = [pickle.PickleBuffer(part) if len(part) >= MIN_BUFFER_BYTES else part.tobytes() for part in segments]
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _TablePickler(stream, graph, buffers).dump((records, contents))
    return {"pickle": stream.getvalue(), "buffers": [np.frombuffer(buffer, np.uint8) for buffer in buffers]}
