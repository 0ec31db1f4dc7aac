"""Nearest-neighbor search over a growing list of keys.

This is the only module that uses FAISS, including its undocumented API: the HNSW arrays, raw pointers and ``search_c``.
"""

from typing import Any

import faiss
import numpy as np

from sb3_paper_algos.algorithms.mfec.graph_search import search_graph

HNSW_M = 16  # links per node on the upper levels; level 0 has twice as many
EF_CONSTRUCTION = 128  # with FAISS's default of 40, the graph becomes disconnected on Q*bert
EF_SEARCH = 48  # at 40, the recall falls below 0.95 on Space Invaders
_GRAPH_FIELDS = ("levels", "neighbors")


class KeyIndex:
    """Keys with stable row indices. The search is exact below ``exact_below`` rows, and otherwise uses an HNSW graph.

    Neither index type can delete a row cheaply, so removed rows are masked until the owner builds a new index.
    """

    def __init__(self, key_size: int, k: int, exact_below: int | None) -> None:
        self.k = k
        self.exact_below = exact_below
        self._set_index(faiss.IndexFlatL2(key_size), None)

    def _set_index(self, index: Any, alive: np.ndarray | None) -> None:
        self._index, self._alive = index, alive
        self.is_exact = isinstance(index, faiss.IndexFlat)
        self._storage = index if self.is_exact else faiss.downcast_index(index.storage)
        self.keys = np.zeros((0, index.d), np.float32)  # a view of FAISS's storage, valid until `add_keys`
        if index.ntotal:
            self.keys = faiss.rev_swig_ptr(self._storage.get_xb(), index.ntotal * index.d).reshape(-1, index.d)
        self._options = faiss.SearchParameters()
        ef_search = max(EF_SEARCH, 2 * self.k)
        if alive is not None:
            self._bitmap = np.packbits(alive, bitorder="little")
            self._selector = faiss.IDSelectorBitmap(len(self._bitmap), faiss.swig_ptr(self._bitmap))
            self._options.sel = self._selector
            ef_search *= 2  # removed rows still occupy the candidate list
        if not self.is_exact:
            graph, mask = index.hnsw, np.zeros(0, bool) if alive is None else alive
            links, offsets, level_offsets = (
                faiss.rev_swig_ptr(vector.data(), vector.size())
                for vector in (graph.neighbors, graph.offsets, graph.cum_nneighbor_per_level)
            )
            layout = links, offsets.view(np.int64), level_offsets[: graph.max_level + 2], graph.entry_point
            self._graph = self.keys, mask, *layout, ef_search

    def add_keys(self, keys: np.ndarray, alive: np.ndarray | None) -> None:
        """Append ``keys``. ``alive`` is a mask over all rows, including the new ones, or None if none is removed."""
        index = self._index
        if self.is_exact and self.exact_below is not None and index.ntotal + len(keys) >= self.exact_below:
            keys = np.concatenate([self.keys, keys])
            index = faiss.IndexHNSWFlat(index.d, HNSW_M)
        if isinstance(index, faiss.IndexHNSW):
            index.hnsw.efConstruction = EF_CONSTRUCTION
            # This generator is not saved, so it is reseeded deterministically from the row count.
            index.hnsw.rng = faiss.RandomGenerator(index.ntotal)
        thread_count = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # parallel construction is nondeterministic
        try:
            index.add(keys)
        finally:
            faiss.omp_set_num_threads(thread_count)
        self._set_index(index, alive)

    def search_neighbors(self, query: NeighborQuery) -> None:
        """Write the k nearest live rows and their distances to ``query``. At least k live rows must exist."""
        if self.is_exact or not search_graph(query.key, query.rows, query.distances, *self._graph):
            self._storage.search_c(1, query.key_pointer, self.k, *query.result_pointers, self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyIndex, (self._index.d, self.k, self.exact_below), (self.get_state(), self._alive)

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        self.set_state(*state)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return copies of the keys and of the graph's arrays, which are empty while the search is exact."""
        if self.is_exact:
            return {"keys": self.keys.copy()} | dict.fromkeys((*_GRAPH_FIELDS, "entry"), np.zeros(0, np.int64))
        graph = self._index.hnsw
        arrays = {name: faiss.vector_to_array(getattr(graph, name)) for name in _GRAPH_FIELDS}
        return {"keys": self.keys.copy(), "entry": np.array([graph.entry_point, graph.max_level])} | arrays

    def set_state(self, state: dict[str, np.ndarray], alive: np.ndarray | None) -> None:
        """Restore the saved graph exactly, since a rebuilt one could return different neighbors.

        :raises RuntimeError: If the arrays are inconsistent. The index is then unchanged.
        """
        keys, key_size = state["keys"], self._index.d
        if keys.shape[1:] != (key_size,):
            raise RuntimeError(f"the stored keys have the shape {keys.shape}; expected {key_size=}")
        if not len(state["levels"]):
            index = faiss.IndexFlatL2(key_size)
            index.add(keys)
            return self._set_index(index, alive)
        index = faiss.IndexHNSWFlat(key_size, HNSW_M)
        graph = index.hnsw
        offsets = _validate_graph(state, faiss.vector_to_array(graph.cum_nneighbor_per_level))
        index.storage.add(keys)
        faiss.copy_array_to_vector(state["levels"], graph.levels)
        faiss.copy_array_to_vector(state["neighbors"], graph.neighbors)
        faiss.copy_array_to_vector(offsets.astype(np.uint64), graph.offsets)
        graph.entry_point, graph.max_level = state["entry"].tolist()
        index.ntotal = len(keys)
        self._set_index(index, alive)


def _validate_graph(state: dict[str, np.ndarray], level_offsets: np.ndarray) -> np.ndarray:
    """Check that no traversal of a stored graph can go out of bounds: neither FAISS nor ``search_graph`` checks.

    :param state: "levels" holds the number of levels of each row, and "entry" the entry row and the highest level.
    :param level_offsets: Where each level starts within a row's links.
    :return: Where each row's links start in ``state["neighbors"]``, shape (row_count + 1,).
    """

    def check_array(name: str, dtype: type, length: int, low: int, high: int) -> np.ndarray:
        array = state[name]
        if array.dtype != dtype or array.shape != (length,):
            problem = f"is {array.dtype} {array.shape}; expected {np.dtype(dtype)} {(length,)}"
        elif array.min() < low or array.max() > high:
            problem = f"has values in [{array.min()}, {array.max()}]; expected [{low}, {high}]"
        else:
            return array
        raise RuntimeError(f"corrupt HNSW state: {name!r} {problem}")

    row_count = len(state["keys"])
    levels = check_array("levels", np.int32, row_count, 1, len(level_offsets) - 1)
    offsets = np.append(0, level_offsets[levels].cumsum())
    links = check_array("neighbors", np.int32, offsets.item(-1), -1, row_count - 1)
    entry_row, max_level = check_array("entry", np.int64, 2, 0, np.iinfo(np.int32).max).tolist()
    if entry_row >= row_count or not levels[entry_row] == levels.max() == max_level + 1:
        raise RuntimeError(f"corrupt HNSW state: {entry_row=} with {max_level=} is not a row on the highest level")
    for level in range(1, max_level + 1):
        targets = links[offsets[:-1][levels > level, None] + np.arange(level_offsets[level], level_offsets[level + 1])]
        if (levels[targets[targets >= 0]] <= level).any():
            raise RuntimeError(f"corrupt HNSW state: a link on {level=} points to a row that lacks this level")
    return offsets


class NeighborQuery:
    """A query key and its result buffers. The cached pointers let a search bypass FAISS's Python wrapper."""

    def __init__(self, key_size: int, k: int) -> None:
        self.key = np.zeros(key_size, np.float32)
        self.distances = np.zeros(k, np.float32)  # squared L2, ascending
        self.rows = np.zeros(k, np.int64)
        self.key_pointer = faiss.swig_ptr(self.key)
        self.result_pointers = (faiss.swig_ptr(self.distances), faiss.swig_ptr(self.rows))

    def __reduce__(self) -> tuple[Any, ...]:
        return NeighborQuery, (len(self.key), len(self.rows))
