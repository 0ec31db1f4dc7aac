"""Available memory and CPU cores."""

import os
from pathlib import Path

import psutil

from sb3_paper_algos.errors import InputError

PROCESS_BYTES = 600_000_000  # resident memory of a worker process after its imports


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within the cgroup v2 limit of its container or job."""
    available = psutil.virtual_memory().available
    cgroup_file = Path("/proc/self/cgroup")
    if cgroup_file.exists():
        cgroup_directory = Path("/sys/fs/cgroup" + cgroup_file.read_text().strip().rpartition("::")[2])
        for limit_file in (directory / "memory.max" for directory in (cgroup_directory, *cgroup_directory.parents)):
            if os.path.isfile(limit_file) and limit_file.read_text().strip().isdigit():
                available = min(available, int(limit_file.read_text()) - psutil.Process().memory_info().rss)
    return available


def check_memory(required_bytes: int, description: str, remedy: str) -> None:
    """Raise ``InputError``, with ``description`` and ``remedy``, if ``required_bytes`` are not available."""
    available = get_available_memory()
    if required_bytes > available:
        raise InputError(
            f"{description} needs {required_bytes / 1e9:.1f} GB, but {available / 1e9:.1f} GB is available; {remedy}"
        )


def count_available_cores() -> int:
    return os.process_cpu_count() or 1
