"""Traversal of nested tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any


def map_leaves(leaf_type: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of ``tree`` in which each leaf of ``leaf_type`` is replaced by ``function(leaf)``."""
    if isinstance(tree, dict):
        return {key: map_leaves(leaf_type, function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(leaf_type, function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)  # `_make` constructs a named tuple
    return function(tree) if isinstance(tree, leaf_type) else tree


def list_leaves[Leaf](leaf_type: type[Leaf], tree: Any) -> list[Leaf]:
    """The leaves of ``leaf_type`` in ``tree``, in the order in which ``map_leaves`` visits them."""
    leaves: list[Leaf] = []
    map_leaves(leaf_type, leaves.append, tree)
    return leaves
