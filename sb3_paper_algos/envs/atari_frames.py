"""Conversion of the emulator's last two screens to a downsampled grayscale frame, in exact integer arithmetic."""

from typing import Any, ClassVar

import numba
import numpy as np
from ale_py import ALEInterface

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.stateful import Stateful, get_saved_fields

_UNKNOWN_COLOR = -1


def compute_area_weights(source_size: int, target_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute the taps of a one-dimensional area average from ``source_size`` to ``target_size`` pixels.

    :return: The source indices and their overlaps with each target pixel, both of shape (target_size, tap_count). Each
        row of overlaps sums to ``source_size``.
    """
    edges = np.arange(target_size + 1) * source_size
    first_pixels = edges[:-1] // target_size
    tap_count = int(((edges[1:] - 1) // target_size - first_pixels).max()) + 1
    pixels = first_pixels[:, None] + np.arange(tap_count)
    overlaps = np.minimum(edges[1:, None], (pixels + 1) * target_size) - np.maximum(
        edges[:-1, None], pixels * target_size
    )
    return np.minimum(pixels, source_size - 1).astype(np.uint32), overlaps.clip(0).astype(np.int32)


@numba.njit(cache=True)
def _store_screen(
    screen: np.ndarray, recent_screens: np.ndarray, slot: int, palette: np.ndarray, changed_rows: np.ndarray
) -> bool:
    """Copy the changed pixels into ``recent_screens[slot]`` and mark their rows in ``changed_rows``.

    :return: False if a pixel's color is not yet in ``palette``.
    """
    new_words, old_words = screen.view(np.uint64), recent_screens[slot].view(np.uint64)  # eight pixels at a time
    for y in range(len(screen)):
        for word in range(new_words.shape[1]):
            if new_words[y, word] != old_words[y, word]:
                for x in range(8 * word, 8 * word + 8):
                    if palette[screen[y, x]] == _UNKNOWN_COLOR:
                        return False
                old_words[y, word] = new_words[y, word]
                changed_rows[y] = True
    return True


@numba.njit(cache=True)
def _convert_to_luminance(
    recent_screens: np.ndarray, palette: np.ndarray, changed_rows: np.ndarray, luminance: np.ndarray
) -> None:
    """Compute the luminance of the channel-wise maximum of ``recent_screens``, in thousandths of a gray level."""
    for y in range(len(luminance)):
        if changed_rows[y]:
            first, second, row = recent_screens[0, y], recent_screens[-1, y], luminance[y]
            for x in range(len(row)):
                a, b = palette[first[x]], palette[second[x]]
                red, green, blue = max(a >> 16, b >> 16), max(a & 0xFF00, b & 0xFF00) >> 8, max(a & 0xFF, b & 0xFF)
                row[x] = 299 * red + 587 * green + 114 * blue


@numba.njit(cache=True)
def _downsample_rows(
    luminance: np.ndarray,
    changed_rows: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    frame: np.ndarray,
) -> None:
    """Recompute the area average of each row of ``frame`` that depends on ``changed_rows``, then clear that mask."""
    row_sums = np.empty(luminance.shape[1], np.int32)
    scale = 1.0 / (1000.0 * luminance.size)
    for row in range(len(rows)):
        is_stale = False
        for y in rows[row]:
            is_stale |= changed_rows[y]
        if not is_stale:
            continue
        row_sums[:] = 0
        for tap in range(rows.shape[1]):
            source, weight = luminance[rows[row, tap]], row_weights[row, tap]
            for x in range(len(row_sums)):
                row_sums[x] += source[x] * weight
        for column in range(len(columns)):
            total = 0
            for tap in range(columns.shape[1]):
                total += np.int64(row_sums[columns[column, tap]]) * column_weights[column, tap]
            frame[row, column] = np.uint8((total + 0.5) * scale)  # 0.5 prevents truncating exact levels
    changed_rows[:] = False


def check_array_fields(instance: Stateful, state: dict[str, Any]) -> None:
    """Raise ``InputError`` if a stored array has the wrong shape or dtype. The kernels do not check bounds."""
    for name, attribute in get_saved_fields(type(instance)).items():
        current, stored = getattr(instance, attribute), state[name]
        if isinstance(current, np.ndarray) and not (
            isinstance(stored, np.ndarray) and (stored.shape, stored.dtype) == (current.shape, current.dtype)
        ):
            raise InputError(
                f"the stored {name} has the shape {np.shape(stored)}; expected {current.dtype} {current.shape}"
            )


class FramePreprocessor(Stateful):
    """Holds the last one or two screens and computes the preprocessed frame from them.

    The order of operations is that of DeepMind's DQN code: maximum per RGB channel, luminance, area average,
    truncation. Screens are read as palette indices, which is much faster than reading RGB, and each index's color is
    looked up on its first occurrence. Only changed rows are recomputed.

    :param shape: (height, width) of the emulator's screen.
    :param size: (height, width) after downsampling.
    :param crop: The rows of the downsampled screen to keep.
    :param screen_count: 2 for max pooling, otherwise 1.
    """

    saved_fields: ClassVar = {
        "screens": "_recent_screens",
        "newest_index": "_newest_index",
        "palette": "_palette",
        "luminance": "_luminance",
        "changed_rows": "_changed_rows",
        "frame": "_frame",
    }
    transient_attributes = ("_taps", "_screen", "shape")

    def __init__(self, shape: tuple[int, int], size: tuple[int, int], crop: slice, screen_count: int) -> None:
        rows, row_weights = compute_area_weights(shape[0], size[0])
        self._taps = (rows[crop], row_weights[crop], *compute_area_weights(shape[1], size[1]))
        self._frame = np.zeros((len(rows[crop]), size[1]), np.uint8)
        self._screen = np.zeros(shape, np.uint8)
        self._recent_screens = np.zeros((screen_count, *shape), np.uint8)
        self._luminance = np.zeros(shape, np.int32)
        self._changed_rows = np.zeros(shape[0], bool)
        self._palette = np.full(256, _UNKNOWN_COLOR, np.int32)  # 0xRRGGBB
        self._palette[0] = 0  # black in every ALE palette, so the zero-initialized arrays are consistent
        self._newest_index = 0
        self.shape = self._frame.shape

    def validate_state(self, state: Any) -> None:
        super().validate_state(state)
        check_array_fields(self, state)

    def read_screen(self, ale: ALEInterface) -> None:
        """Replace the oldest stored screen with the emulator's current screen."""
        ale.getScreen(self._screen)
        self._newest_index = (self._newest_index + 1) % len(self._recent_screens)
        while not _store_screen(
            self._screen, self._recent_screens, self._newest_index, self._palette, self._changed_rows
        ):
            self._palette[self._screen] = ale.getScreenRGB() @ np.array([1 << 16, 1 << 8, 1])

    def compute_frame(self) -> np.ndarray:
        """Return the preprocessed frame, in an array that the next call overwrites."""
        _convert_to_luminance(self._recent_screens, self._palette, self._changed_rows, self._luminance)
        _downsample_rows(self._luminance, self._changed_rows, *self._taps, self._frame)
        return self._frame
