"""Lossless compression of a page of frames, with random access to each frame."""

import numpy as np
import zstandard

CompressedPage = list[np.ndarray]  # the background, the frames' byte offsets, and the compressed bytes
# Used by the memory check. The lowest ratio measured on five games was 11, on Enduro.
ASSUMED_COMPRESSION_RATIO = 8


def compress_page(page: np.ndarray) -> CompressedPage:
    """Compress each frame's XOR with the page's median frame, which is mostly zeros for game screens."""
    background = np.median(page[:: max(len(page) // 15, 1)], axis=0).astype(np.uint8)
    frames = list(map(zstandard.ZstdCompressor(level=1).compress, page ^ background))
    return [background, np.cumsum([0, *map(len, frames)]), np.frombuffer(b"".join(frames), np.uint8)]


def decompress_frame(page: CompressedPage, frame_index: int, decompressor: zstandard.ZstdDecompressor) -> np.ndarray:
    """Return one frame of ``page`` as a flat uint8 array."""
    background, offsets, content = page
    difference = decompressor.decompress(content.data[offsets.item(frame_index) : offsets.item(frame_index + 1)])
    return np.frombuffer(difference, np.uint8) ^ background
