"""Size limits on stored files, checked against directories and headers before anything is allocated."""

import math
import os
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_paper_algos.errors import InputError

MAX_ARRAY_BYTES = 1 << 40
MAX_MANIFEST_BYTES = 1 << 32  # a manifest contains the run's CSV logs and small arrays
MAX_JSON_BYTES = 1 << 28  # for each text member of an archive
MAX_SPACE_ELEMENTS = 1 << 28
MAX_ARCHIVE_MEMBERS = 1 << 20
# `save` does not compress, so only a repacked archive expands at all. Deflate shrinks weights by less than 2.
MAX_EXPANSION_RATIO = 20
MAX_UNCHECKED_EXPANSION_BYTES = 1 << 28


def check_size(description: str, byte_count: int, limit: int) -> None:
    if byte_count > limit:
        raise InputError(f"{description} takes {byte_count:,} bytes, above the limit of {limit:,}")


def check_array_size(shape: Sequence[int], dtype: Any, limit: int = MAX_ARRAY_BYTES) -> None:
    """Raise ``InputError`` if an array's header describes more than ``limit`` bytes."""
    if not all(type(length) is int and length >= 0 for length in shape):
        raise InputError(f"a stored array has the invalid shape {shape!r}")
    check_size(f"a stored array of shape {tuple(shape)}", math.prod(shape) * max(np.dtype(dtype).itemsize, 1), limit)


def check_zip_directory(zipped: zipfile.ZipFile, max_expansion_ratio: int = MAX_EXPANSION_RATIO) -> None:
    """Raise ``InputError`` if the members of ``zipped`` exceed the limits on their count or their uncompressed size."""
    members = zipped.infolist()
    if len(members) > MAX_ARCHIVE_MEMBERS:
        raise InputError(f"the archive has {len(members):,} members, above the limit of {MAX_ARCHIVE_MEMBERS:,}")
    file_bytes = zipped.fp.seek(0, os.SEEK_END)  # type: ignore[union-attr]
    limit = MAX_UNCHECKED_EXPANSION_BYTES + max_expansion_ratio * file_bytes
    check_size(f"the content of this {file_bytes:,}-byte archive", sum(member.file_size for member in members), limit)
