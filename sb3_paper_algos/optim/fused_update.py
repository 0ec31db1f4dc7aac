"""Applying a rule from :mod:`update_rules` to every element of many tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th

from sb3_paper_algos.kernels.native_calls import plan_elementwise_call
from sb3_paper_algos.kernels.openmp import MIN_WEIGHTS_PER_THREAD, ParallelCalls
from sb3_paper_algos.kernels.tensor_views import get_flat_float_views, permute_to_memory_order
from sb3_paper_algos.kernels.torch_internals import copy_tensors
from sb3_paper_algos.tracing.cuda_graphs import capture_cuda_graphs

CHUNK_ELEMENTS = 1 << 13


class FusedUpdate:
    """A callable that applies ``rule`` to ``arguments`` with the given constants.

    :param compiled: The rule's loop over float32 memory, which is used for dense CPU tensors.
    :param arguments: For each parameter, the rule's tensors. It overwrites all of them but the second.
    """

    def __init__(self, rule: Callable, compiled: Callable, arguments: Sequence[Sequence[th.Tensor]]) -> None:
        self._rule, self._compiled = rule, compiled
        views = [get_flat_float_views(*tensors) for tensors in arguments]
        self._views = [rows for rows in views if rows]
        other_arguments = [
            permute_to_memory_order(*tensors) for tensors, rows in zip(arguments, views, strict=True) if not rows
        ]
        self._columns = list(zip(*other_arguments, strict=True))
        self._constants: Any = None
        self._cpu_calls: tuple[np.ndarray, ParallelCalls] | None = None
        self._graphs: list[Callable[[], Any]] = []

    def __call__(self, constants: np.ndarray) -> None:
        if self._views:
            constants_buffer, calls = self._cpu_calls = self._cpu_calls or self._plan_cpu_calls(constants.copy())
            constants_buffer[:] = constants
            calls()
        if not self._columns:
            return
        device, is_first = self._columns[0][0].device, self._constants is None
        if is_first:
            self._constants = th.empty(len(constants), device=device)
        self._constants.copy_(th.from_numpy(constants), non_blocking=device.type == "cuda")
        if is_first or device.type != "cuda":
            return self._apply_to_tensors()
        self._graphs = self._graphs or capture_cuda_graphs(lambda _: self._apply_to_tensors(), device)[0]
        self._graphs[0]()

    def _plan_cpu_calls(self, constants: np.ndarray) -> tuple[np.ndarray, ParallelCalls]:
        calls = [
            plan_elementwise_call(
                self._compiled, constants, [row[start : start + CHUNK_ELEMENTS] for row in rows], start / len(rows[0])
            )
            for rows in self._views
            for start in range(0, len(rows[0]), CHUNK_ELEMENTS)
        ]
        return constants, ParallelCalls(calls, sum(len(rows[0]) for rows in self._views) // MIN_WEIGHTS_PER_THREAD)

    def _apply_to_tensors(self) -> None:
        """Apply the rule to all parameters concatenated, since on a GPU the kernel launches dominate."""
        concatenated = th.cat([tensor.reshape(-1) for column in self._columns for tensor in column])
        results = self._rule(*concatenated.view(len(self._columns), -1), self._constants)
        targets: list[th.Tensor] = []
        sources: list[th.Tensor] = []
        for column, row in zip([self._columns[0], *self._columns[2:]], results, strict=True):
            targets += column
            sources += map(th.Tensor.view_as, row.split([tensor.numel() for tensor in column]), column, strict=True)
        copy_tensors(targets, sources)
