"""Undoing a command's changes to files and directories when it is rejected or fails."""

import errno
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from sb3_paper_algos.serialization.atomic_files import make_temporary_path

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def remove_unused_directories(directory: Path) -> Iterator[None]:
    """On exit, remove ``directory`` and its parents where they did not exist on entry and are empty."""
    directory = directory.absolute()
    missing = list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
    try:
        yield
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def restore_files_on_error(paths: Iterable[Path], is_committed: Callable[[], bool]) -> Iterator[None]:
    """If the block raises while ``is_committed()`` is false, restore ``paths`` to their state on entry.

    The backups are hard links, so they work on a full disk. The block must therefore replace a file, or unlink it
    before it opens the path for writing, and never modify it in place.
    """
    backups: dict[Path, Path | None] = {}
    try:
        for path in map(Path.resolve, paths):
            backups[path] = _back_up_file(path) if path.exists() else None
        yield
    except BaseException:
        if not is_committed():
            for path, backup in backups.items():
                if backup is None:
                    path.unlink(missing_ok=True)
                else:
                    backup.replace(path)
        raise
    finally:
        for backup in filter(None, backups.values()):
            backup.unlink(missing_ok=True)


def _back_up_file(path: Path) -> Path:
    backup = make_temporary_path(path.parent)
    try:
        backup.hardlink_to(path)
    except OSError:  # the file system has no hard links
        shutil.copy2(path, backup)
    return backup
