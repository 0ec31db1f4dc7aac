"""Deduplication of the tiles of a batch of images, with an open-addressing hash table."""

from functools import partial

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from sb3_paper_algos.kernels.numba_kernels import jit_kernel

MAX_TILE_WORDS = 128  # 64-bit words in one tile
_MULTIPLIERS = 2 * np.random.default_rng(0).integers(2**63, size=MAX_TILE_WORDS, dtype=np.uint64) + 1  # odd


@jit_kernel
def _deduplicate_tiles(
    ids: ndarray, distinct: ndarray, slots: ndarray, image: ndarray, lines: tuple[int, ...], words: tuple[int, ...]
) -> int:
    """Fill ``distinct`` (capacity, lines * words) from ``image`` (tile rows, lines, tile columns, words).

    Return the tile count, or -1 on overflow. The tuples' lengths are compiled in, which unrolls the loops.
    """
    slots[:] = -1
    count, width, mask = 0, len(words), len(slots) - 1
    for row in range(image.shape[0]):
        for column in range(image.shape[2]):
            hash_value = np.uint64(0)
            for line in range(len(lines)):
                for offset in range(width):
                    word = image[row, line, column, offset]
                    hash_value += (word ^ (word >> np.uint64(29))) * _MULTIPLIERS[line * width + offset]
            slot = np.int64(hash_value >> np.uint64(40)) & mask
            tile_id = np.int64(slots[slot])
            while tile_id >= 0:
                difference = np.uint64(0)
                for line in range(len(lines)):
                    for offset in range(width):
                        difference |= image[row, line, column, offset] ^ distinct[tile_id, line * width + offset]
                if difference == 0:
                    break
                slot = (slot + 1) & mask
                tile_id = np.int64(slots[slot])
            if tile_id < 0:
                if count == len(distinct):
                    return -1
                for line in range(len(lines)):
                    for offset in range(width):
                        distinct[count, line * width + offset] = image[row, line, column, offset]
                tile_id, slots[slot], count = np.int64(count), count, count + 1
            ids[row, column] = tile_id
    return count


class TileDeduplicator:
    """Finds the distinct tiles of ``image`` (tile rows, lines, tile columns, words), up to ``max_fraction`` of all."""

    def __init__(self, image: ndarray, batch: int, max_fraction: float) -> None:
        rows, lines, columns, words = image.shape
        ids = np.zeros((rows, columns), np.int64)
        self.ids = ids.reshape(batch, -1, columns)
        self.content = np.zeros((max(int(max_fraction * ids.size), 1), lines * words), np.uint64)
        slots = np.zeros(1 << (2 * len(self.content)).bit_length(), np.int32)
        self._deduplicate = partial(_deduplicate_tiles, ids, self.content, slots, image, (0,) * lines, (0,) * words)

    def find_distinct(self) -> int:
        return self._deduplicate()


class PatchDeduplicator(TileDeduplicator):
    """Finds a layer's distinct tiles by their receptive fields: patches of the previous layer's tile ``ids``."""

    def __init__(self, ids: ndarray, side: int, stride: int, max_fraction: float) -> None:
        self._windows = sliding_window_view(ids, (side, side), (1, 2))[:, ::stride, ::stride]
        self._keys = self._windows.copy()
        super().__init__(
            self._keys.reshape(-1, 1, self._keys.shape[2], side * side).view(np.uint64), len(ids), max_fraction
        )
        self.patches = self.content.view(np.int64).reshape(-1, side, side)

    def find_distinct(self) -> int:
        np.copyto(self._keys, self._windows)
        return super().find_distinct()
