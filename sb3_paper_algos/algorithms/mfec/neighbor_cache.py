"""A cache of each recent state's nearest neighbors, which is updated incrementally instead of searching again."""

from typing import Any, ClassVar

import numpy as np

from sb3_paper_algos.algorithms.mfec.graph_search import compute_squared_distance, insert_sorted, jit_inline
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.stateful import Stateful

SLOT_COUNT = 1 << 14  # a state's slot is its digest modulo this
MAX_NEW_ROWS = 1024  # with more rows added since the last visit, a new search is faster


@jit_inline
def _merge_new_rows(
    key: np.ndarray,
    keys: np.ndarray,
    first_new_row: int,
    access_times: np.ndarray,
    rows: np.ndarray,
    distances: np.ndarray,
) -> bool:
    """Merge the rows from ``first_new_row`` on into the sorted neighbors. Return False if one has been evicted."""
    for row in rows:
        if access_times[row] < 0:
            return False
    for row in range(first_new_row, len(keys)):
        distance = compute_squared_distance(key, keys, row)
        if distance < distances[-1] and access_times[row] >= 0:
            insert_sorted(rows, distances, len(rows) - 1, row, distance)
    return True


class NeighborCache(Stateful):
    """A direct-mapped cache from a state's digest to its k nearest rows.

    Most steps revisit a recent state, and a table gains few rows between two visits. The comparison of those rows with
    the cached neighbors is exact, so the result is at least as accurate as the original search.
    """

    saved_fields: ClassVar = {
        "digests": "digests",
        "table_lengths": "table_lengths",
        "rows": "rows",
        "distances": "distances",
    }

    def __init__(self, k: int) -> None:
        self.digests = np.zeros(SLOT_COUNT, np.int64)
        self.table_lengths = np.zeros(SLOT_COUNT, np.int32)  # at the last visit; 0 marks an empty slot
        self.rows = np.zeros((SLOT_COUNT, k), np.int32)
        self.distances = np.zeros((SLOT_COUNT, k), np.float32)

    def validate_state(self, state: Any) -> None:
        """Also check the stored arrays, which ``_merge_new_rows`` indexes without bounds checks."""
        super().validate_state(state)
        for name in NeighborCache.saved_fields:
            stored, expected = np.asarray(state[name]), getattr(self, name)
            if (stored.dtype, stored.shape) != (expected.dtype, expected.shape):
                problem = f"is {stored.dtype} {stored.shape}; expected {expected.dtype} {expected.shape}"
                raise InputError(f"corrupt neighbor cache: {name!r} {problem}")
        is_used = state["table_lengths"] != 0
        rows = state["rows"][is_used]
        if ((rows < 0) | (rows >= state["table_lengths"][is_used, None])).any():
            raise InputError("corrupt neighbor cache: 'rows' is out of bounds; expected 0 <= row < table_length")

    def get_neighbors(
        self, digest: int, key: np.ndarray, keys: np.ndarray, access_times: np.ndarray
    ) -> np.ndarray | None:
        """Return the rows nearest to ``key``, or None on a cache miss."""
        slot = digest % SLOT_COUNT
        if self.digests.item(slot) != digest:
            return None
        table_length, rows = self.table_lengths.item(slot), self.rows[slot]
        if not table_length or not 0 <= len(keys) - table_length <= MAX_NEW_ROWS:
            return None
        if not _merge_new_rows(key, keys, table_length, access_times, rows, self.distances[slot]):
            return None
        self.table_lengths[slot] = len(keys)
        return rows

    def clear_cache(self) -> None:
        self.table_lengths = np.zeros(SLOT_COUNT, np.int32)

    def put_neighbors(self, digest: int, rows: np.ndarray, distances: np.ndarray, table_length: int) -> None:
        slot = digest % SLOT_COUNT
        self.digests[slot], self.table_lengths[slot] = digest, table_length
        self.rows[slot], self.distances[slot] = rows, distances
