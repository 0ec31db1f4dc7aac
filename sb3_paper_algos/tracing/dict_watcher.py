"""A counter of the changes to chosen dicts, through CPython's dict watchers (``PyDict_AddWatcher``)."""

import atexit
import ctypes
import gc
from collections.abc import Mapping
from functools import cache
from types import MappingProxyType
from typing import Any

import numba

from sb3_paper_algos.kernels.numba_intrinsics import increment_counter

change_count = ctypes.c_int64()


@cache
def _add_watcher() -> tuple[int, Any]:
    """The watcher's id, and its callback. CPython forbids running Python code in one, so it is compiled."""
    address = ctypes.addressof(change_count)

    @numba.cfunc("int32(int32, voidptr, voidptr, voidptr)")
    def count_change(event: int, changed_dict: Any, key: Any, value: Any) -> int:
        increment_counter(address)
        return 0

    watcher_id = ctypes.pythonapi.PyDict_AddWatcher(ctypes.c_void_p(count_change.address))
    atexit.register(ctypes.pythonapi.PyDict_ClearWatcher, watcher_id)  # the dicts outlive the compiled code
    return watcher_id, count_change


def watch_dict(mapping: Mapping) -> None:
    """From now on, every change to ``mapping``, a dict or a class's namespace, increments ``change_count``."""
    (target,) = gc.get_referents(mapping) if isinstance(mapping, MappingProxyType) else [mapping]
    ctypes.pythonapi.PyDict_Watch(_add_watcher()[0], ctypes.py_object(target))
