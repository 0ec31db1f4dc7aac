"""A tracer of the ATen operations of one call, forward and backward, for replay without autograd.

A trace is the CPU equivalent of a CUDA graph. Every intermediate tensor keeps its memory, so a replay skips view
operations, and each remaining operation is one prepared call. No compiler is needed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch as th

from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.kernels.aten_kernels import KERNELS, aten
from sb3_paper_algos.kernels.operands import KernelCalls, UnstableStorageError, make_output_writer
from sb3_paper_algos.kernels.torch_internals import (
    DispatchMode,
    disable_dispatch_modes,
    get_dispatch_mode,
    is_mutating_op,
)
from sb3_paper_algos.tracing.trees import list_leaves, map_leaves


class OpTracer(DispatchMode):
    """While active, runs operations and collects in ``steps`` the calls that replay them.

    The first run uses the same kernels as the replays, so results are bitwise equal after retracing or a resume.

    :param is_required: Raise an error where otherwise ``failure`` is set.
    :param has_user_layers: Whether a layer may compute something other than what its class and attributes define.
    :ivar failure: If set, an operation cannot be replayed, and ``steps`` is invalid.
    """

    def __init__(self, is_required: bool = False, has_user_layers: bool = False) -> None:
        super().__init__()
        self.steps: KernelCalls = []
        self.failure: str | None = None
        self._is_required, self._has_user_layers = is_required, has_user_layers

    @staticmethod
    def get_current() -> OpTracer | None:
        mode = get_dispatch_mode()
        return mode if isinstance(mode, OpTracer) else None

    @staticmethod
    def may_rewrite_layers() -> bool:
        """Whether equivalent operations may replace calls of layers, because the guards exclude user code in them."""
        tracer = OpTracer.get_current()
        return tracer is not None and not tracer._has_user_layers

    pause_tracing = staticmethod(disable_dispatch_modes)

    def run_eagerly(self, step: Callable[[], Any]) -> None:
        """Run ``step`` as ordinary Python, now and at this point of every replay."""
        with self.pause_tracing():
            step()
        self.steps.append(step)

    def record_call(self, function: Callable[[], list[th.Tensor]]) -> list[th.Tensor]:
        """As ``run_eagerly``, for a function that returns new tensors. Each replay overwrites the returned ones."""
        with self.pause_tracing():
            results = function()
            self.steps.append(_bind_outputs(_detach_tree(results), function))
        return results

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if th.Tag.data_dependent_output in op.tags or th.Tag.dynamic_output_shape in op.tags:
            self.failure = f"the traced code reads a tensor's value in Python ({op})"
            if self._is_required:
                raise SettingError(f"update_route='recorded' is impossible: {self.failure}; use 'auto' or 'eager'")
        if op is aten.lift_fresh.default:  # a literal, which later operations may overwrite
            op = aten.clone.default
        if self.failure or op.is_view or th.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)

        detached_args, detached_kwargs = _detach_tree((args, kwargs))
        if is_mutating_op(op) and op in KERNELS:
            result = args[0]
        elif (
            op is aten.native_batch_norm.default
        ):  # it updates the running statistics, which its schema does not declare
            result = op(*map_leaves(th.Tensor, th.clone, args))
        else:
            result = op(*args, **kwargs)
        out = _detach_tree(result)

        steps = None
        if op in KERNELS:
            with suppress(UnstableStorageError):
                steps = KERNELS[op](out, *detached_args, **detached_kwargs)
        if steps is None:
            steps = _plan_torch_call(op, out, detached_args, detached_kwargs)
        if op in KERNELS:
            for step in steps:
                step()
        self.steps += steps
        return result


def _plan_torch_call(op: Any, out: Any, args: tuple, kwargs: dict[str, Any]) -> KernelCalls:
    """The steps that replay any operation: it may mutate arguments, return views of them, and return new tensors."""
    inputs = {leaf.untyped_storage().data_ptr() for leaf in list_leaves(th.Tensor, (args, kwargs))}
    outputs = [
        output if th.is_tensor(output) and output.untyped_storage().data_ptr() not in inputs else None
        for output in (out if isinstance(out, tuple | list) else [out])
    ]
    call = partial(op, *args, **kwargs)
    if any(output is not None for output in outputs):
        return [_bind_outputs(outputs, call)]
    return [call] if is_mutating_op(op) else []


def _detach_tree(tree: Any) -> Any:
    return map_leaves(th.Tensor, th.Tensor.detach, tree)


def _bind_outputs(outputs: Sequence[th.Tensor | None], call: Callable[[], Any]) -> Callable[[], None]:
    writers = [(index, make_output_writer(output)) for index, output in enumerate(outputs) if output is not None]

    def run_step() -> None:
        results = call()
        for index, write_output in writers:
            write_output(results[index] if isinstance(results, tuple | list) else results)

    return run_step
