"""Restoration: converts bytes and arrays to live objects in two phases, validation and then writing."""

import io
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.object_graph.arrays import get_address
from sb3_paper_algos.serialization.object_graph.graph import NO_EXTERNALS, Graph, Node, Root
from sb3_paper_algos.serialization.object_graph.instances import prepare_attributes
from sb3_paper_algos.serialization.object_graph.nodes import (
    ABSENT,
    KINDS,
    SCALAR_TYPES,
    Action,
    Binding,
    Record,
    Reference,
)
from sb3_paper_algos.serialization.object_graph.origins import Origins
from sb3_paper_algos.serialization.object_graph.patches import prepare_patches
from sb3_paper_algos.serialization.object_graph.symbols import Symbols
from sb3_paper_algos.stateful import check_field_names


class _TableUnpickler(pickle.Unpickler):
    """An unpickler that never puts a callable on its stack, so the call opcodes cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"the pickle names {module}.{name}")

    def persistent_load(self, index: Any) -> Reference:
        return Reference(index)


def prepare_graph(
    roots: Mapping[str, Root],
    state: Mapping[str, Any],
    externals: Mapping[str, Any] = NO_EXTERNALS,
    trust: bool = False,
    origins: Origins | None = None,
) -> Callable[[], None]:
    """Decode and validate a result of ``capture_graph``, modifying nothing. Returns the function that restores it.

    That function raises only if a user's ``set_state`` does. The ``buffers`` of ``state`` may become live arrays.

    :param origins: The same roots at the start of training; by default, as they are now.
    """
    is_partial = isinstance(state, dict) and "patches" in state
    check_field_names(state, [*(["patches"] if is_partial else ["pickle", "buffers"]), "missed", "missed_roots"])
    try:
        if is_partial:
            actions = prepare_patches(roots, state["patches"])
        else:
            actions = _load_table(roots, state, externals, trust, origins).prepare_actions()
    except InputError:
        raise
    except Exception as error:  # the file chooses the arguments of every constructor above
        raise InputError(f"the stored state is invalid: {type(error).__name__}: {error}") from error

    def restore_graph() -> None:
        for action in actions:
            action()

    return restore_graph


def _load_table(
    roots: Mapping[str, Root],
    state: Mapping[str, Any],
    externals: Mapping[str, Any],
    trust: bool,
    origins: Origins | None,
) -> Restorer:
    rows, segments = _TableUnpickler(io.BytesIO(state["pickle"]), buffers=state["buffers"]).load()
    records = [Record(*row) for row in rows]
    if origins is None and any(record.origin for record in records):
        origins = Origins(roots, externals)
    originals = [origins.find_instance(*record.origin) if origins and record.origin else ABSENT for record in records]
    live = Graph(roots, externals)
    symbols = Symbols([root.instance for root in roots.values()], [node.instance for node in live.nodes], trust)
    # A global that the roots do not hold yet. The file may choose only one that their code names.
    if others := [item for item in originals if id(item) not in live.by_id and symbols.is_named_data(item)]:
        live = Graph(roots, externals, others=others)
    return Restorer(records, segments, live, [live.by_id.get(id(instance)) for instance in originals], symbols)


class Restorer:
    """Gives each record a target: a live object, which only the returned actions modify, or a new one."""

    def __init__(
        self, records: list[Record], segments: list, live: Graph, originals: list[Node | None], symbols: Symbols
    ) -> None:
        self.records, self.symbols, self.live = records, symbols, live
        self.late_actions: list[Action] = []
        self.final_actions: list[Action] = []
        self.device_segments: dict[int, Any] = {}
        self._actions: list[Action] = []
        self._tuples: dict[int, tuple] = {}
        self._targets: dict[int, Any] = {}
        self._complete: set[int] = set()  # the records that need no writing
        self._reused: set[Node | None] = set()
        self._counterparts: list[Node | None] = []
        for record, original in zip(records, originals, strict=True):
            if record.parent is None:
                self._counterparts.append(live.by_name.get(record.label))
            else:
                parent = self._counterparts[record.parent]
                self._counterparts.append(original or (parent and parent.children.get(record.label)))
        self._claims = self._claim_live_objects(originals)
        self._segments = [self._load_segment(content) for content in segments]
        self._bind_segments()

    def _claim_live_objects(self, originals: list[Node | None]) -> dict[int, Node]:
        """The live object that each record is restored into. A match by origin precedes a match by path."""
        claims: dict[int, Node] = {}
        claimed: set[Node] = set()
        for index in sorted(range(len(self.records)), key=lambda index: originals[index] is None):
            record, node = self.records[index], self._counterparts[index]
            binding = KINDS[record.kind].binding
            if record.kind == "hashable" and originals[index]:
                binding = Binding.MUTABLE
            if node is None or binding is Binding.VALUE:
                continue
            if record.kind in ("kept", "external"):
                claims[index] = node
            elif (record.kind, record.arguments) == (node.description.kind, node.description.arguments):
                is_free = node not in claimed and (originals[index] or record.prefers_live)
                if binding is not Binding.MUTABLE or is_free:
                    claims[index] = node
                    claimed.add(node)
        return claims

    @staticmethod
    def _load_segment(content: Any) -> np.ndarray:
        is_private = isinstance(content, np.ndarray) and content.flags.owndata and content.flags.writeable
        segment = np.frombuffer(content, np.uint8)
        return segment if is_private else segment.copy()

    def _bind_segments(self) -> None:
        """A segment is restored into a live array that spans it. Any other array becomes a view of its segment."""
        arrays = {index: node for index, node in self._claims.items() if node.description.memory is not None}
        arrays = {index: node for index, node in arrays.items() if self.records[index].kind == node.description.kind}
        locations = {index: location for index in arrays if (location := self.records[index].location)}
        bound: set[int] = set()
        for index, (segment_index, _) in locations.items():
            memory: Any = arrays[index].description.memory
            stored = self._segments[segment_index]
            is_on_cpu = self.records[index].kind == "array" or arrays[index].instance.device.type == "cpu"
            if segment_index not in bound and is_on_cpu and memory.flags.forc and memory.nbytes == len(stored):
                content = memory.ravel("K").view(np.uint8)
                if content.flags.writeable:
                    self._actions.append(partial(np.copyto, content, stored))
                elif not np.array_equal(content, stored):
                    continue
                self._segments[segment_index] = content
                bound.add(segment_index)
        for index, (segment_index, offset) in locations.items():
            if get_address(arrays[index].description.memory) != get_address(self._segments[segment_index]) + offset:  # type: ignore[arg-type]
                del self._claims[index]

    def get_segment(self, index: int) -> tuple[np.ndarray, int]:
        location = self.records[index].location
        return (np.zeros(0, np.uint8), 0) if location is None else (self._segments[location[0]], location[1])

    def get_counterpart(self, index: int) -> Any:
        """Return the live object with the record's origin or path, or ``ABSENT``."""
        node = self._counterparts[index]
        return ABSENT if node is None else node.instance

    def get_class(self, index: int, name: tuple[str, str]) -> type:
        return self.symbols.get_class(name, self.get_counterpart(index))

    def format_path(self, index: int) -> str:
        labels = []
        while (parent := self.records[index].parent) is not None:
            labels.append(self.records[index].label)
            index = parent
        root = self._counterparts[index]
        return (type(root.instance).__name__ if root else self.records[index].label) + "".join(reversed(labels))

    def _resolve(self, value: Any) -> Any:
        """Return ``value`` with targets in place of references, and None in place of absent resources."""
        if type(value) is Reference:
            target = self._get_target(value)
            return None if target is ABSENT else target
        if type(value) is not tuple or SCALAR_TYPES.issuperset(map(type, value)):
            return value
        if id(value) not in self._tuples:
            self._tuples[id(value)] = tuple(map(self._resolve, value))
        return self._tuples[id(value)]

    def _is_absent(self, value: Any) -> bool:
        """Whether ``value`` is an absent resource, or a container of nothing else."""
        if type(value) is tuple:
            return bool(value) and all(map(self._is_absent, value))
        if type(value) is not Reference or value in self._claims:
            return False
        record = self.records[value]
        if record.kind in ("collection", "mapping"):
            items = record.items[2::2] if record.kind == "mapping" else record.items
            return (
                bool(items)
                and all(type(item) is Reference and item > value for item in items)
                and self._is_absent(items)
            )
        return KINDS[record.kind].binding is Binding.RESOURCE

    def _get_target(self, index: int) -> Any:
        if index in self._targets:
            return self._targets[index]
        record = self.records[index]
        kind = KINDS[record.kind]
        if index in self._claims:
            target = self._claims[index].instance
        elif kind.binding is Binding.RESOURCE:
            target = ABSENT
        elif kind.create is None:
            raise InputError(f"the stored {self.format_path(index)} ({record.kind}) has no matching live object")
        elif kind.binding is Binding.VALUE:
            return self._create_value(index)
        else:
            target = kind.create(self, index, *self._resolve(record.arguments))
        self._targets[index] = target
        return target

    def _create_value(self, index: int) -> Any:
        record, node = self.records[index], self._counterparts[index]
        arguments = self._resolve(record.arguments)
        if index in self._targets:  # through a cycle
            return self._targets[index]
        live = node.description if node and node.description.kind == record.kind else None
        is_equal = live is not None and _is_same(arguments, live.arguments)
        if live and is_equal and not live.attributes and not record.attributes and node not in self._reused:
            self._reused.add(node)
            target = self._targets[index] = self.get_counterpart(index)
        else:
            target = self._targets[index] = KINDS[record.kind].create(self, index, *arguments)  # type: ignore[misc]
            if record.kind in ("hashable", "immutable"):
                prepare_attributes(target, dict(self._resolve(record.attributes)), ())()
        self._complete.add(index)
        return target

    def _prepare_attributes(self, index: int) -> Action:
        record, node = self.records[index], self._claims.get(index)
        stored = dict(record.attributes)
        if node is None:
            return prepare_attributes(self._targets[index], dict(self._resolve(record.attributes)), ())
        live = node.description.attributes
        deleted = [name for name in live if name not in stored and (record.deleted is None or name in record.deleted)]
        protected = self.live.get_excluded_attributes(node)
        names = [name for name, value in stored.items() if name not in protected and not self._is_absent(value)]
        return prepare_attributes(node.instance, {name: self._resolve(stored[name]) for name in names}, deleted)

    def prepare_actions(self) -> list[Action]:
        for index in reversed(range(len(self.records))):  # children first, which keeps the recursion shallow
            self._get_target(index)
        pending = [
            index
            for index, record in enumerate(self.records)
            if index not in self._complete and self._targets[index] is not ABSENT
            if record.kind not in ("external", "kept", "resource", "uncapturable")
        ]
        late: list[Action] = []
        for index in sorted(pending, key=lambda index: (KINDS[self.records[index].kind].is_late, -index)):
            record, is_live = self.records[index], index in self._claims
            kind = KINDS[record.kind]
            actions = [self._prepare_attributes(index)] if is_live or record.attributes else []
            if kind.prepare is not None:
                try:
                    actions.append(kind.prepare(self, self._targets[index], self._resolve(record.items)))
                except InputError as error:
                    error.args = (f"{self.format_path(index)}: {error}",)
                    raise
            if kind.is_late:
                late += actions
            elif is_live:
                self._actions += actions
            else:
                for action in actions:
                    action()
        return [*self._actions, *self.late_actions, *late, *self.final_actions]


def _is_same(first: Any, second: Any) -> bool:
    if type(first) is tuple and type(second) is tuple:
        return len(first) == len(second) and all(map(_is_same, first, second, strict=True))
    if type(first) is float and type(second) is float:
        return first.hex() == second.hex()  # distinguishes -0.0 from 0.0
    return first is second or (type(first) is type(second) and type(first) in SCALAR_TYPES and first == second)
