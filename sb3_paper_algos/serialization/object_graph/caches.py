"""The node kind for ``functools.lru_cache``. Its entries are state if the cached function is random."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from sb3_paper_algos.serialization.object_graph.nodes import KINDS, Description, Kind


def describe_cache(cache: Any) -> Description | None:
    if type(cache) is not functools._lru_cache_wrapper:
        return None
    # No API exposes the entries. The order is that of `lru_cache_tp_traverse` in CPython's _functoolsmodule.c.
    _, *links, table, _, keyword_marker, _, _, _ = gc.get_referents(cache)
    maxsize, is_typed = cache.cache_info().maxsize, cache.cache_parameters()["typed"]
    pairs = table.items() if maxsize is None else zip(links[::3], links[1::3], strict=True)  # least recent first
    entries = tuple((*_parse_key(key, keyword_marker, is_typed), result) for key, result in pairs)
    if len(entries) != cache.cache_info().currsize:
        return Description("uncapturable", ("the entries of an lru_cache",))
    return Description("lru_cache", (cache.__wrapped__, maxsize, is_typed, entries))


def _parse_key(key: Any, keyword_marker: object, is_typed: bool) -> tuple[tuple, tuple]:
    """Return the positional arguments, and the alternating names and values of the keyword arguments."""
    if type(key) is not tuple:  # a single int or str
        return (key,), ()
    marker_index = next((index for index, item in enumerate(key) if item is keyword_marker), None)
    if marker_index is None:
        return key[: len(key) // 2] if is_typed else key, ()
    keywords = key[marker_index + 1 :]
    if is_typed:  # the key ends with the type of each argument
        keywords = keywords[: (len(keywords) - marker_index) // 3 * 2]
    return key[:marker_index], keywords


def _create_cache(function: Callable, maxsize: int | None, is_typed: bool, entries: tuple) -> Any:
    """Inserts ``entries`` without calling ``function``."""
    stored_results: list[Any] = []

    @functools.lru_cache(maxsize, is_typed)
    def call_function(*arguments: Any, **keywords: Any) -> Any:
        return stored_results[0] if stored_results else function(*arguments, **keywords)

    for arguments, keywords, result in entries:
        stored_results[:] = [result]
        call_function(*arguments, **dict(zip(keywords[::2], keywords[1::2], strict=True)))
    stored_results.clear()
    call_function.__wrapped__ = function
    return call_function


KINDS.update(lru_cache=Kind.from_builder(_create_cache))
