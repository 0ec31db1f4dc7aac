"""Parallel execution of native calls on torch's OpenMP thread pool.

A separate pool (Python's or Numba's) would compete for the cores with torch's threads, which busy-wait between
operations. The calls do not depend on the thread count, so neither do the results.
"""

import ctypes
import math
from collections.abc import Sequence
from time import perf_counter

import torch as th

from sb3_paper_algos.kernels.native_calls import NativeCall, NativeCallList
from sb3_paper_algos.kernels.torch_internals import openmp_library

MIN_WEIGHTS_PER_THREAD = 1 << 15  # with fewer, a thread costs more than it saves
LARGE_TENSOR_ELEMENTS = 1 << 17  # from this size, torch's operations amortize their overhead
WINDOW_SECONDS = 0.02  # the duration of one measurement
# The slower mode is retried after this interval, or after this multiple of the time that it last lost.
MIN_RETRY_INTERVAL_SECONDS, RETRY_BACKOFF_FACTOR = 0.25, 50

# The runtime's implementation of `#pragma omp parallel`. Only Linux builds have it.
_omp_parallel = getattr(openmp_library, "GOMP_parallel", None)


class ParallelCalls:
    """Calling this object makes ``calls`` on up to ``max_threads`` threads."""

    is_enabled = True

    def __init__(self, calls: Sequence[NativeCall], max_threads: int) -> None:
        self._serial_calls, self._parallel_calls = NativeCallList(calls), None
        if max_threads > 1 and _omp_parallel is not None:
            functions = (openmp_library.omp_get_thread_num, openmp_library.omp_get_num_threads)
            get_index, get_count = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
            table = self._serial_calls.create_thread_table(max_threads, get_index, get_count)
            self._parallel_calls = table.ctypes.data_as(ctypes.c_void_p)  # the pointer keeps the array alive

    def __call__(self) -> None:
        if self._parallel_calls is None or _omp_parallel is None or not self.is_enabled or th.get_num_threads() == 1:
            return self._serial_calls()
        # Start all threads: a smaller parallel region makes OpenMP terminate the unused ones.
        _omp_parallel(self._serial_calls.entry, self._parallel_calls, th.get_num_threads(), 0)


class ThreadingAutotuner:
    """A context manager for each replay of one trace, which enables ``ParallelCalls`` only while that is faster.

    Serial execution is faster while another process occupies a core, and for small products on cores that share no
    cache.
    """

    def __init__(self) -> None:
        self.is_parallel = True
        self._costs = {True: math.inf, False: math.inf}  # seconds per replay, by `is_parallel`
        self._last_window, self._elapsed_seconds, self._call_count, self._next_retry_time = math.inf, 0.0, 0, 0.0

    def __enter__(self) -> None:
        ParallelCalls.is_enabled, self._start_time = self.is_parallel, perf_counter()

    def __exit__(self, *_: object) -> None:
        ParallelCalls.is_enabled, now = True, perf_counter()
        self._elapsed_seconds, self._call_count = self._elapsed_seconds + now - self._start_time, self._call_count + 1
        if self._elapsed_seconds < WINDOW_SECONDS:
            return
        window = self._elapsed_seconds / self._call_count
        # Use the minimum of two windows, so that one outlier cannot switch the mode.
        self._costs[self.is_parallel] = min(window, self._last_window)
        lost_seconds = (self._costs[self.is_parallel] - self._costs[not self.is_parallel]) * self._call_count
        self._last_window, self._elapsed_seconds, self._call_count = window, 0.0, 0
        if lost_seconds > 0 or now > self._next_retry_time:
            self.is_parallel, self._last_window = not self.is_parallel, math.inf
        if lost_seconds > 0:
            self._next_retry_time = now + max(RETRY_BACKOFF_FACTOR * lost_seconds, MIN_RETRY_INTERVAL_SECONDS)
