"""The table of one action: keys and their highest returns (Blundell et al. 2016, equations 1 and 2)."""

from collections.abc import Iterable
from typing import Any

import numba
import numpy as np

from sb3_paper_algos.algorithms.mfec.index import KeyIndex, NeighborQuery
from sb3_paper_algos.algorithms.mfec.neighbor_cache import NeighborCache

EVICTED = -1
MAX_EVICTED_FRACTION = 0.25  # of the live entries; rebuilding at a fixed fraction makes inserts amortized O(1)


@numba.njit(cache=True)
def _compute_mean_value(rows: np.ndarray, values: np.ndarray, access_times: np.ndarray, access_time: int) -> float:
    """Return the mean value of ``rows``. If ``access_time`` is positive, also record it for those rows."""
    total = 0.0
    for row in rows:
        total += values[row]
        if access_time > 0:
            access_times[row] = access_time
    return total / len(rows)


class EpisodicMemory:
    """A table whose rows are in insertion order. A state is identified by the digest of its observation.

    :param key_size: Number of elements in a key.
    :param k: Number of neighbors averaged for a state that is not stored.
    :param capacity: Maximum number of live entries.
    :param exact_below: Row count from which the search is approximate. None keeps it exact.
    :param refresh_on_read: Whether to evict the least recently used entry, instead of the least recently updated one.
    :param underfull_value: The estimate while there are fewer than k entries. None means their mean, or 0 if empty.
    """

    # The stored names of its arrays in the policy's state dict.
    STATE_FIELDS = ("digests", "values", "stamps", "counters", "keys", "levels", "neighbors", "entry")

    def __init__(
        self,
        key_size: int,
        k: int,
        capacity: int,
        exact_below: int | None,
        refresh_on_read: bool,
        underfull_value: float | None,
    ) -> None:
        self.k = k
        self.capacity = capacity
        self.refresh_on_read = refresh_on_read
        self.underfull_value = underfull_value
        self.index = KeyIndex(key_size, k, exact_below)
        self.neighbor_cache = NeighborCache(k)
        self.row_by_digest: dict[int, int] = {}
        self.digests = np.zeros(0, np.int64)
        self.values = np.zeros(0, np.float64)
        self.access_times = np.zeros(0, np.int64)  # the clock at each entry's last use, or EVICTED
        self.length = 0  # row count, including evicted rows
        self.clock = 0
        self.eviction_count = 0
        self._eviction_candidates: list[tuple[int, int]] = []  # (row, access_time), oldest last

    def __len__(self) -> int:
        return len(self.row_by_digest)

    def estimate_value(self, digest: int, query: NeighborQuery, training: bool) -> float:
        """Return the stored value, or else the mean of the k nearest entries. Only ``training`` modifies the table."""
        access_time = 0
        if training and self.refresh_on_read:
            access_time = self.clock = self.clock + 1
        row = self.row_by_digest.get(digest)
        if row is not None:
            if access_time:
                self.access_times[row] = access_time
            return self.values.item(row)
        if len(self.row_by_digest) < self.k:
            if self.underfull_value is not None or not self.row_by_digest:
                return self.underfull_value or 0.0
            return _compute_mean_value(
                np.array(list(self.row_by_digest.values())), self.values, self.access_times, access_time
            )
        rows = (
            self.neighbor_cache.get_neighbors(digest, query.key, self.index.keys, self.access_times)
            if training
            else None
        )
        if rows is None:
            self.index.search_neighbors(query)
            rows = query.rows
            if training:
                self.neighbor_cache.put_neighbors(digest, rows, query.distances, self.length)
        return _compute_mean_value(rows, self.values, self.access_times, access_time)

    def write_entries(self, entries: Iterable[tuple[int, np.ndarray, float]]) -> None:
        """Write each (digest, key, return) in order: insert a new state, or keep the higher of the two returns."""
        new_keys = []
        for digest, key, value in entries:
            row = self.row_by_digest.get(digest)
            if row is None:
                if len(self.row_by_digest) >= self.capacity:
                    self._evict_oldest()
                row = self._append_entry(digest, value)
                new_keys.append(key)
            elif value > self.values.item(row):
                self.values[row] = value
            self.access_times[row] = self.clock = self.clock + 1
        if self.length - len(self) > MAX_EVICTED_FRACTION * len(self):
            self._rebuild_index(np.concatenate([self.index.keys, new_keys]))
        elif new_keys:
            self.index.add_keys(np.array(new_keys), self._get_alive_mask())

    def _append_entry(self, digest: int, value: float) -> int:
        row = self.row_by_digest[digest] = self.length
        if row == len(self.values):
            padding = (0, max(row // 2, 256))
            self.digests, self.values, self.access_times = (
                np.pad(column, padding) for column in self._get_columns().values()
            )
        self.digests[row], self.values[row] = digest, value
        self.length += 1
        return row

    def _evict_oldest(self) -> None:
        """Remove the entry with the oldest access time. Ties go to the lowest row."""
        while True:
            if not self._eviction_candidates:
                # Access times only increase, so the candidates that were not accessed again remain the oldest.
                rows = np.flatnonzero(self.access_times[: self.length] != EVICTED)
                rows = rows[np.argsort(self.access_times[rows], kind="stable")][len(rows) // 8 :: -1]
                self._eviction_candidates = list(zip(rows.tolist(), self.access_times[rows].tolist(), strict=True))
            row, access_time = self._eviction_candidates.pop()
            if self.access_times.item(row) == access_time:
                break
        del self.row_by_digest[self.digests.item(row)]
        self.access_times[row] = EVICTED
        self.eviction_count += 1

    def _get_alive_mask(self) -> np.ndarray | None:
        return None if self.length == len(self) else self.access_times[: self.length] != EVICTED

    def _get_columns(self) -> dict[str, np.ndarray]:
        """Return the used rows of each column, by its stored name."""
        columns = {"digests": self.digests, "values": self.values, "stamps": self.access_times}
        return {name: column[: self.length] for name, column in columns.items()}

    def _set_columns(self, digests: np.ndarray, values: np.ndarray, access_times: np.ndarray) -> None:
        self.digests, self.values, self.access_times, self.length = digests, values, access_times, len(values)
        rows = np.flatnonzero(access_times != EVICTED)
        self.row_by_digest = dict(zip(digests[rows].tolist(), rows.tolist(), strict=True))
        self._eviction_candidates = []
        self.neighbor_cache.clear_cache()

    def _rebuild_index(self, keys: np.ndarray) -> None:
        """Compact the table by deleting the evicted rows, and build a new index."""
        alive = self.access_times[: self.length] != EVICTED
        self._set_columns(*(column[alive] for column in self._get_columns().values()))
        self.index = KeyIndex(keys.shape[1], self.k, self.index.exact_below)
        self.index.add_keys(keys[alive], None)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the arrays named in ``STATE_FIELDS``. The neighbor cache is saved in checkpoints only."""
        return self._get_columns() | {"counters": np.array([self.clock, self.eviction_count])} | self.index.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of ``get_state``. Raise ``RuntimeError`` if its arrays are inconsistent."""
        shapes = {name: state[name].shape for name in ("digests", "values", "stamps")}
        if set(shapes.values()) != {(row_count := len(state["keys"]),)}:
            raise RuntimeError(f"corrupt table state: the columns have the shapes {shapes}; expected {row_count=}")
        alive = state["stamps"] != EVICTED
        self.index.set_state(state, None if alive.all() else alive)
        self._set_columns(state["digests"].copy(), state["values"].copy(), state["stamps"].copy())
        self.clock, self.eviction_count = state["counters"].tolist()
        should_be_exact = self.index.exact_below is None or self.length < self.index.exact_below
        if len(self) > self.capacity or should_be_exact != self.index.is_exact:
            while len(self) > self.capacity:  # loaded with a smaller capacity than it was saved with
                self._evict_oldest()
            self._rebuild_index(self.index.keys)
