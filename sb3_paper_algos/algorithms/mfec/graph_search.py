"""Single-query search (Malkov and Yashunin 2018, algorithms 2 and 5) of an HNSW graph built by FAISS.

FAISS's own search is designed for batches. For one key, its time is dominated by setup and cache misses. These kernels
do not check bounds; ``index.py`` validates every graph that is loaded from a file.
"""

import numba
import numpy as np
from numpy import ndarray

from sb3_paper_algos.kernels.numba_intrinsics import prefetch

CACHE_LINE_ELEMENTS = 16  # float32 elements per 64-byte cache line
jit_inline = numba.njit(cache=True, fastmath={"reassoc", "contract"}, forceinline=True)


@jit_inline
def compute_squared_distance(key: ndarray, keys: ndarray, row: int) -> np.float32:
    total = np.float32(0)
    for i in range(len(key)):
        total += (keys[row, i] - key[i]) * (keys[row, i] - key[i])
    return total


@jit_inline
def insert_sorted(rows: ndarray, distances: ndarray, last_index: int, row: int, distance: float) -> int:
    """Insert ``row`` by ascending distance, overwriting the element at ``last_index``. Return the new index."""
    index = last_index
    while index > 0 and distances[np.uint64(index - 1)] > distance:  # unsigned: no check for negative indices
        source, destination = np.uint64(index - 1), np.uint64(index)
        rows[destination], distances[destination] = rows[source], distances[source]
        index -= 1
    rows[index], distances[index] = row, distance
    return index


@jit_inline
def _search_upper_levels(
    key: ndarray, keys: ndarray, links: ndarray, offsets: ndarray, level_offsets: ndarray, entry_row: int
) -> int:
    """Run a greedy search for ``key`` on each level above 0, and return the nearest row found."""
    nearest_row, distance = entry_row, compute_squared_distance(key, keys, entry_row)
    for level in range(len(level_offsets) - 2, 0, -1):
        start_row = -1
        while nearest_row != start_row:
            start_row = nearest_row
            first_link = offsets[start_row]
            for row in links[first_link + level_offsets[level] : first_link + level_offsets[level + 1]]:
                row_distance = compute_squared_distance(key, keys, row) if row >= 0 else distance
                if row_distance < distance:
                    nearest_row, distance = row, row_distance
    return nearest_row


@jit_inline
def search_graph(
    key: ndarray,
    rows: ndarray,
    distances: ndarray,
    keys: ndarray,
    alive: ndarray,
    links: ndarray,
    offsets: ndarray,
    level_offsets: ndarray,
    entry_row: int,
    ef_search: int,
) -> bool:
    """Write the nearest live rows to ``rows`` and their squared distances to ``distances``.

    :param alive: Mask over ``keys``. An empty array means that all rows are live.
    :param links: A row's links on a level start at ``offsets[row] + level_offsets[level]`` and are padded with -1.
    :return: False if the search reached fewer than ``len(rows)`` live rows.
    """
    # `beam` is sorted by distance, and holds a row that has been expanded as ~row. `visited` is a bit set.
    beam, beam_distances = np.empty(ef_search, np.int32), np.empty(ef_search, np.float32)
    visited, new_rows = np.zeros(len(keys) // 8 + 1, np.uint8), np.empty(level_offsets[1] + 1, np.uint32)
    start_row = _search_upper_levels(key, keys, links, offsets, level_offsets, entry_row)
    beam[0], beam_distances[0] = start_row, compute_squared_distance(key, keys, start_row)
    visited[start_row >> 3] = 1 << (start_row & 7)
    beam_size, index = 1, 0
    while index < beam_size:
        if beam[index] < 0:
            index += 1
            continue
        first_link, new_count, beam[index] = offsets[beam[index]], 0, ~beam[index]
        for row in links[first_link : first_link + level_offsets[1]]:
            if row < 0:
                break
            byte, bit = np.uint64(row >> 3), 1 << (row & 7)
            new_rows[np.uint64(new_count)] = row
            new_count += (visited[byte] & bit) == 0  # a branch here would often be mispredicted
            visited[byte] |= bit
        for row in new_rows[:new_count]:
            for column in range(0, len(key), CACHE_LINE_ELEMENTS):
                prefetch(keys, row * len(key) + column)
        for row in new_rows[:new_count]:
            distance = compute_squared_distance(key, keys, row)
            if beam_size < ef_search or distance < beam_distances[ef_search - 1]:
                prefetch(links, offsets[row])
                beam_size = min(beam_size + 1, ef_search)
                index = min(index, insert_sorted(beam, beam_distances, beam_size - 1, row, distance))
    found_count = 0
    for index in range(beam_size):
        if found_count < len(rows) and (len(alive) == 0 or alive[~beam[index]]):
            rows[found_count], distances[found_count] = ~beam[index], beam_distances[index]
            found_count += 1
    return found_count == len(rows)
