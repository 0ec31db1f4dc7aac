"""The identity of objects across runs."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from sb3_paper_algos.serialization.object_graph.graph import NO_EXTERNALS, Graph, Node, Root
from sb3_paper_algos.serialization.object_graph.nodes import ABSENT, KINDS, SCALAR_TYPES, Binding, Description
from sb3_paper_algos.serialization.object_graph.user_code import UserCode

_GENERATOR_KINDS = ("random", "bit_generator", "random_state", "torch_generator")


class _ShallowPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return None if type(value) in SCALAR_TYPES or type(value) is tuple else 0


def _compute_digest(description: Description) -> int:
    """Hash the node's own content, without that of its children."""
    stream = io.BytesIO()
    pickler = _ShallowPickler(stream, protocol=5)
    pickler.fast = True  # without the memo, equal values give equal bytes
    pickler.dump((description.arguments, description.items, tuple(description.attributes.items())))
    digest = xxh3_64(stream.getvalue())
    if description.memory is not None and description.memory.nbytes:
        digest.update(np.ascontiguousarray(description.memory).reshape(-1).view(np.uint8))
    return digest.intdigest()


def _compute_key(label: str, parent_key: int = 0) -> int:
    return xxh3_64_intdigest(ascii(label).encode(), parent_key)


class Origins(Graph):
    """The objects that exist at the start of training. A resumed run has the same ones, at the same paths or globals.

    They are restored in place, so whatever else refers to them (the script, a callback, a closure) sees the restored
    state. A path alone does not identify an object: ``self.level`` may refer to another constant than it did.
    """

    def __init__(self, roots: Mapping[str, Root], externals: Mapping[str, Any] = NO_EXTERNALS) -> None:
        super().__init__(roots, externals)
        self._keys: list[int] = []
        for node in self.nodes:
            self._keys.append(_compute_key(node.label, self._keys[node.parent.index] if node.parent else 0))
        self._by_key = dict(zip(self._keys, self.nodes, strict=True))
        self._digests = [_compute_digest(node.description) for node in self.nodes]
        self._deep_digests = list(self._digests)
        for node in reversed(self.nodes):
            if node.description.kind in _GENERATOR_KINDS:  # unseeded ones differ between runs
                self._deep_digests[node.index] = 0
            if node.parent is not None:
                self._deep_digests[node.parent.index] ^= _compute_key(node.label, self._deep_digests[node.index])
        user_code = UserCode(root.instance for root in roots.values())
        constants = user_code.iterate_constants(node.instance for node in self.nodes)
        self._constants = {_compute_key(name): value for name, value in constants}
        self._constant_keys = {id(value): key for key, value in reversed(self._constants.items())}

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of the objects has no origins

    def get_origin(self, node: Node) -> tuple[int, int | None] | None:
        """The key of the object's global name; else that of its first path, with its initial digest if unmodified.

        An unmodified object may be a constant that an unseeded reset chose. The resumed run may have chosen another,
        which must not be overwritten; the digest tells them apart.
        """
        kind, original = node.description.kind, self.by_id.get(id(node.instance))
        is_writable = KINDS[kind].binding is Binding.MUTABLE or kind == "hashable"
        if node.parent is not None and is_writable and id(node.instance) in self._constant_keys:
            return self._constant_keys[id(node.instance)], None
        if original is None or node.parent is None:
            return None
        is_constant = is_writable and _compute_digest(node.description) == self._digests[original.index]
        return self._keys[original.index], self._deep_digests[original.index] if is_constant else None

    def find_instance(self, key: int, digest: int | None) -> Any:
        """Return the object with that origin, or ``ABSENT``."""
        if (node := self._by_key.get(key)) is None:
            return self._constants.get(key, ABSENT)
        return node.instance if digest in (None, self._deep_digests[node.index]) else ABSENT
