"""Lists of C function calls that run without the interpreter, so that microseconds of work can be parallelized.

This module does not import torch.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from sb3_paper_algos.kernels.numba_intrinsics import call_address

MAX_ARGUMENTS = 13  # the argument count of `sgemm`
WORK_FRACTION_SCALE = 1 << 16  # fixed-point scale of `NativeCall.work_fraction`


@cache
def _compile_c_function(function: Callable, *argument_types: Any) -> Any:
    return numba.cfunc(numba.void(*argument_types), cache=True, error_model="numpy")(function)


class NativeCall(NamedTuple):
    """One call of the C function at ``address``.

    :param arguments: Integers, and arrays, which are passed by address.
    :param work_fraction: The call's position in the total work, in [0, 1). Each thread takes an equal range.
    """

    address: int
    arguments: Sequence[int | np.ndarray]
    work_fraction: float = 0.0

    def encode_words(self) -> list[int]:
        return [value.ctypes.data if isinstance(value, np.ndarray) else value for value in self.arguments]

    def execute(self) -> None:
        """Make this call now, on the current thread."""
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(self.arguments))(self.address)(*self.encode_words())


def plan_elementwise_call(
    loop: Callable, constants: np.ndarray, rows: Sequence[np.ndarray], work_fraction: float = 0.0
) -> NativeCall:
    """``loop(length, constants, *rows)``, for dense float32 rows of one length."""
    pointers = [numba.types.CPointer(numba.float32)] * (1 + len(rows))
    return NativeCall(
        _compile_c_function(loop, numba.intp, *pointers).address, [len(rows[0]), constants, *rows], work_fraction
    )


def _execute_thread_calls(table: Any) -> None:
    """Make the current thread's calls. After a header, each row of ``table`` is (position, address, *arguments)."""
    count, max_threads, thread_index, thread_count = table[0], table[1], table[2], table[3]
    thread, threads = 0, 1
    if thread_index:
        thread, threads = call_address(thread_index, (0,)), min(call_address(thread_count, (0,)), max_threads)
    for row in range(1, count + 1):
        i = row * (MAX_ARGUMENTS + 2) + 2
        if table[i - 2] * threads // WORK_FRACTION_SCALE == thread:
            head = table[i], table[i + 1], table[i + 2], table[i + 3], table[i + 4], table[i + 5]
            tail = table[i + 6], table[i + 7], table[i + 8], table[i + 9], table[i + 10], table[i + 11]
            call_address(table[i - 1], head + tail + (table[i + 12],))


class NativeCallList:
    """Calling this object makes ``calls`` in order. It keeps their arrays alive."""

    def __init__(self, calls: Sequence[NativeCall]) -> None:
        self._calls, self._rows = calls, np.zeros((len(calls) + 1, MAX_ARGUMENTS + 2), np.intp)
        self._rows[0, 0] = len(calls)
        for row, call in zip(self._rows[1:], calls, strict=True):
            row[: len(call.arguments) + 2] = (
                int(call.work_fraction * WORK_FRACTION_SCALE),
                call.address,
                *call.encode_words(),
            )
        entry = _compile_c_function(_execute_thread_calls, numba.types.CPointer(numba.intp))
        self.entry, self._table = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(entry.address), self._rows.ctypes.data

    def __call__(self) -> None:
        self.entry(self._table)

    def create_thread_table(self, max_threads: int, thread_index: int, thread_count: int) -> np.ndarray:
        """The argument with which each thread of a parallel region calls ``entry``.

        :param thread_index: The address of ``omp_get_thread_num``.
        :param thread_count: The address of ``omp_get_num_threads``.
        """
        rows = self._rows.copy()
        rows[0, 1:4] = max_threads, thread_index, thread_count
        return rows
