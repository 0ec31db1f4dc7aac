"""Observation storage for the replay buffer. The index of a transition is ``row * n_envs + env_index``."""

from typing import Any, ClassVar

import numba
import numpy as np
import zstandard
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.replay.compression import (
    ASSUMED_COMPRESSION_RATIO,
    CompressedPage,
    compress_page,
    decompress_frame,
)
from sb3_paper_algos.stateful import Stateful

PAGE_BYTES = 1 << 22
BLANK_FRAME_ID = 0  # the id of the all-zero frame, which pads a stack at an episode's start
OBS, NEXT_OBS = 0, 1


class FlatStore(Stateful):
    """Stores the observation and the next observation of every transition, in SB3's layout."""

    saved_fields: ClassVar = {"observations": "sides"}
    transient_attributes = ("shape", "dtype")

    def __init__(self, space: spaces.Space, row_count: int, n_envs: int) -> None:
        self.shape: Any = get_obs_shape(space)
        self.dtype = space.dtype
        self.sides = [np.zeros((row_count, n_envs, *self.shape), self.dtype) for _ in (OBS, NEXT_OBS)]

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        self.sides[OBS][row] = obs.reshape(-1, *self.shape)
        self.sides[NEXT_OBS][row] = next_obs.reshape(-1, *self.shape)

    def allocate_batch(self, count: int) -> np.ndarray:
        return np.empty((count, *self.shape), self.dtype)

    def gather_observations(self, side: int, indices: np.ndarray, out: np.ndarray) -> None:
        self.sides[side].reshape(-1, *self.shape).take(indices, 0, out, "clip")  # the default mode would buffer `out`

    def capture_rows(self, row_count: int) -> dict[str, Any]:
        return self.capture_state() | {"observations": [side[:row_count] for side in self.sides]}

    def restore_state(self, state: dict[str, Any]) -> None:
        sides = [restore_rows(array, like=side) for side, array in zip(self.sides, state["observations"], strict=True)]
        super().restore_state(state | {"observations": sides})


def restore_rows(filled: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Copy ``filled`` into the first rows of ``like`` and return it. Return ``filled`` itself if it has all rows."""
    if filled.shape == like.shape and filled.dtype == like.dtype:
        return filled
    like[: len(filled)] = filled
    return like


@numba.njit(cache=True)
def _interleave_frames(out: np.ndarray, frames: tuple[np.ndarray, ...]) -> None:
    """Write ``frames`` to ``out`` in channels-last order. The tuple's length is static, so the loop vectorizes."""
    for pixel in range(len(frames[0])):
        for channel in range(len(frames)):
            out[len(frames) * pixel + channel] = frames[channel][pixel]


class FrameStore(Stateful):
    """Stores images as lists of frame ids. A frame is one channel, and duplicates are stored once.

    Frames are deduplicated by content against the previous observation of the same env. This needs no knowledge of the
    stacking wrapper and stays correct across resets. Frames are stored in pages, which are allocated on demand, are
    immutable once full, and are freed when the last transition that references them is overwritten.
    """

    saved_fields: ClassVar = {
        "frames_per_page": "page_frames",
        "pages": "pages",
        "page_last_use": "last_use",
        "frame_count": "frames_added",
        "row_count": "rows_added",
        "frame_ids": "ids",
    }
    transient_attributes = ("shape", "compress", "pixels", "_blank", "_recent")

    def __init__(self, space: Any, row_count: int, n_envs: int, compress: bool) -> None:
        self.shape, self.compress = space.shape, compress
        self.pixels = self.shape[1] * self.shape[2]
        self.page_frames = max(PAGE_BYTES // self.pixels, 1)
        self.ids = np.zeros((row_count, n_envs, 2, self.shape[0]), np.int64)
        self.pages: dict[int, np.ndarray | CompressedPage] = {}
        self.last_use: dict[int, int] = {}  # page index -> `rows_added` at its last use
        self.frames_added = self.rows_added = 0
        self._blank = bytes(self.pixels)
        self._append_frame(self._blank)
        self._recent: list[tuple[list[bytes], list[int]]] = [([], []) for _ in range(n_envs)]

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray) -> None:
        self.rows_added += 1
        for env_index in range(len(self._recent)):
            self.ids[row, env_index] = (
                self._intern_frames(env_index, obs[env_index]),
                self._intern_frames(env_index, next_obs[env_index]),
            )

    def _intern_frames(self, env_index: int, image: np.ndarray) -> list[int]:
        known_frames, known_ids = self._recent[env_index]
        frames, ids = [plane.tobytes() for plane in np.asarray(image, np.uint8)], []
        for frame in frames:
            try:
                frame_id = known_ids[known_frames.index(frame)]
            except ValueError:
                frame_id = BLANK_FRAME_ID if frame == self._blank else self._append_frame(frame)
                known_frames, known_ids = [*known_frames, frame], [*known_ids, frame_id]
            self.last_use[frame_id // self.page_frames] = self.rows_added
            ids.append(frame_id)
        self._recent[env_index] = frames, ids
        return ids

    def _append_frame(self, frame: bytes) -> int:
        page, frame_index = divmod(self.frames_added, self.page_frames)
        if frame_index == 0:
            expiry_row = self.rows_added - max(len(self.ids), 2)  # the last row's frames may still be reused
            for old_page in [
                old_page
                for old_page, last_used in self.last_use.items()
                if last_used <= expiry_row and old_page != BLANK_FRAME_ID
            ]:
                del self.pages[old_page], self.last_use[old_page]
            if self.compress and isinstance(full_page := self.pages.get(page - 1), np.ndarray):
                self.pages[page - 1] = compress_page(full_page)
            self.pages[page] = np.zeros((self.page_frames, self.pixels), np.uint8)
        self.pages[page][frame_index] = np.frombuffer(frame, np.uint8)
        self.frames_added += 1
        return self.frames_added - 1

    def _get_frames(self, ids: np.ndarray) -> list[np.ndarray]:
        pages, frame_indices = np.divmod(ids.ravel(), self.page_frames)
        decompressor = zstandard.ZstdDecompressor()
        return [
            decompress_frame(page, frame_index, decompressor) if isinstance(page, list) else page[frame_index]
            for page, frame_index in zip(
                map(self.pages.__getitem__, pages.tolist()), frame_indices.tolist(), strict=True
            )
        ]

    def allocate_batch(self, count: int) -> np.ndarray:
        """Allocate shape (count, channels, height, width) in channels-last order, the fastest for convolutions."""
        return np.empty((count, *self.shape[1:], self.shape[0]), np.uint8).transpose(0, 3, 1, 2)

    def gather_observations(self, side: int, indices: np.ndarray, out: np.ndarray) -> None:
        frames = iter(self._get_frames(self.ids.reshape(-1, 2, self.shape[0])[indices, side]))
        stacks = zip(*[frames] * self.shape[0], strict=True)
        for image, stack in zip(out.transpose(0, 2, 3, 1).reshape(len(indices), -1), stacks, strict=True):
            _interleave_frames(image, stack)

    def capture_rows(self, row_count: int) -> dict[str, Any]:
        return self.capture_state() | {"frame_ids": self.ids[:row_count]}

    def restore_state(self, state: dict[str, Any]) -> None:
        for page in state["pages"].values():  # `_interleave_frames` has no bounds checks
            if (shape := page[0].shape) != (self.pixels,):  # the first frame, or a compressed page's background
                raise InputError(f"corrupt replay buffer: a stored frame has shape {shape}, expected ({self.pixels},)")
        super().restore_state(state | {"frame_ids": restore_rows(state["frame_ids"], like=self.ids)})
        if self.rows_added:
            newest = self.ids[(self.rows_added - 1) % len(self.ids), :, NEXT_OBS]
            self._recent = [([frame.tobytes() for frame in self._get_frames(ids)], ids.tolist()) for ids in newest]


def create_store(space: spaces.Space, row_count: int, n_envs: int, compress: bool) -> FlatStore | FrameStore:
    return (
        FrameStore(space, row_count, n_envs, compress) if is_image_space(space) else FlatStore(space, row_count, n_envs)
    )


def estimate_transition_bytes(space: spaces.Space, stack_size: int, compress: bool) -> int:
    """Estimate the bytes per transition, assuming that each step adds one image to a stack of ``stack_size``."""
    obs_bytes = int(np.prod(get_obs_shape(space))) * np.dtype(space.dtype).itemsize  # type: ignore[arg-type]
    if not is_image_space(space):
        return 2 * obs_bytes
    return obs_bytes // stack_size // (ASSUMED_COMPRESSION_RATIO if compress else 1) + 2 * 8 * space.shape[0]  # type: ignore[index]
