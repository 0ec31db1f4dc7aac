"""Writing a file so that a kill at any moment leaves either the old content or the new."""

import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh64_hexdigest

if sys.platform != "win32":
    import fcntl

PARTIAL_SUFFIX = ".partial"
_TEMPORARY_NAME = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL_SUFFIX)}")


def make_temporary_path(directory: Path, prefix: str = "") -> Path:
    """Return an unused path that ``remove_temporary_files`` recognizes. ``prefix`` has at most 16 hex digits."""
    return directory / f".{prefix}{secrets.token_hex(16)[len(prefix) :]}{PARTIAL_SUFFIX}"


def remove_temporary_files(directory: Path, prefix: str = "") -> None:
    """Delete the temporary files that killed writers left in ``directory``. A live writer holds a lock on its own."""
    for path in directory.glob(f".{prefix}*{PARTIAL_SUFFIX}"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            with suppress(OSError):  # it is locked, or another process has removed it
                if sys.platform == "win32":  # Windows cannot delete an open file
                    path.unlink()
                else:
                    with path.open("r+b") as stream:
                        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        path.unlink()


def _open_locked_file(directory: Path, prefix: str) -> BinaryIO:
    while True:
        stream = make_temporary_path(directory, prefix).open("xb")
        if sys.platform != "win32":
            with suppress(OSError):  # on a file system without locks, `remove_temporary_files` deletes nothing
                fcntl.flock(stream, fcntl.LOCK_EX)
        if os.path.exists(stream.name):  # a concurrent cleanup can delete the file before it is locked
            return stream
        stream.close()


@contextmanager
def atomic_write(path: Path, clean_up: bool = True) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces ``path`` when the block exits without an error.

    :param clean_up: First delete the temporary files of killed writes to ``path``, which lists the directory.
    """
    path, stream = path.resolve(), None
    prefix = xxh64_hexdigest(os.fsencode(path.name))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if clean_up:
            remove_temporary_files(path.parent, prefix)
        with (stream := _open_locked_file(path.parent, prefix)):
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file; elsewhere the lock covers the rename
                stream.close()
            os.replace(stream.name, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if stream is not None:
            Path(stream.name).unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode())


def sync_directory(directory: Path) -> None:
    """Make the renames in ``directory`` durable. Windows cannot open a directory, and journals renames."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
