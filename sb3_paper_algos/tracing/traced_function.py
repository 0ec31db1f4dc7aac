"""A function of preallocated tensors that runs by replaying its trace while the trace's guards hold."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch as th
from torch import nn

from sb3_paper_algos.kernels.openmp import MIN_WEIGHTS_PER_THREAD, ThreadingAutotuner
from sb3_paper_algos.kernels.torch_internals import MISSING_NAMES
from sb3_paper_algos.tracing.cuda_graphs import EagerCallback, capture_cuda_graphs, has_live_autograd_graph
from sb3_paper_algos.tracing.inspection import Inspection
from sb3_paper_algos.tracing.live_values import SHAPE_PRESERVING_LAYERS, call_traced, run_layers_eagerly
from sb3_paper_algos.tracing.tracer import OpTracer
from sb3_paper_algos.tracing.trees import map_leaves

ExecutionMode = Literal["auto", "recorded", "eager"]

MAX_TRACES = 2  # cached at a time, for a flag that alternates, such as a delayed actor's `requires_grad`
TRACE_COST_CALLS = 100  # over time, at most one call in this many makes a new trace
MAX_TRACE_BURST = 16  # traces that may be made in quick succession

# Tracing changes the networks' modes temporarily, which another thread's guards must not record.
_TRACE_LOCK = threading.RLock()


def _call_immediately(step: Callable[[], Any]) -> None:
    step()


class _Trace:
    """One version of a function: its guards, and the steps that replay it unless it runs eagerly."""

    def __init__(self, inspection: Inspection, execution_mode: ExecutionMode, eager_layers: list[nn.Module]) -> None:
        self.inspection, self.check_guards, self.execution_mode = inspection, inspection.check_guards, execution_mode
        self.eager_reason, self._eager_layers = inspection.eager_reason, eager_layers
        is_on_cpu = self.eager_reason is None and inspection.device.type == "cpu"
        if eager_layers and not is_on_cpu:  # a CUDA graph is bitwise equal to eager execution
            self.eager_reason = self.eager_reason or "a layer's hyperparameter changes"
        is_parallelizable = is_on_cpu and sum(map(th.Tensor.numel, inspection.tensors)) >= 2 * MIN_WEIGHTS_PER_THREAD
        self._autotuner = ThreadingAutotuner() if is_parallelizable else nullcontext()
        self._steps: list[Callable[[], Any]] | None = None
        self._last_thread: threading.Thread | None = None

    def run(self, function: Callable[[EagerCallback], Any]) -> Any:
        if self._steps is None:
            if self.eager_reason is not None:
                return function(_call_immediately)
            if self.inspection.device.type == "cpu":
                return self._trace_on_cpu(function)
            is_warmed_up, self._last_thread = (
                self._last_thread is threading.current_thread(),
                threading.current_thread(),
            )
            if not is_warmed_up or has_live_autograd_graph(self.inspection.tensors):
                return function(_call_immediately)
            self._capture_on_cuda(function)
        with self._autotuner:
            for step in self._steps:  # type: ignore[union-attr]
                step()
        return self._result

    def _trace_on_cpu(self, function: Callable[[EagerCallback], Any]) -> Any:
        tracer = OpTracer(
            is_required=self.execution_mode == "recorded", has_user_layers=self.inspection.has_user_layers
        )
        eager_layers = run_layers_eagerly(self._eager_layers, tracer)
        with _TRACE_LOCK, th.inference_mode(False), eager_layers, tracer:
            self._result = call_traced(function, tracer.run_eagerly)
        self.eager_reason = tracer.failure
        self._steps = None if tracer.failure else tracer.steps
        return self._result

    def _capture_on_cuda(self, function: Callable[[EagerCallback], Any]) -> None:
        def call_detached(run_eagerly: EagerCallback) -> Any:
            return map_leaves(th.Tensor, th.Tensor.detach, call_traced(function, run_eagerly))

        with _TRACE_LOCK:
            self._steps, self._result = capture_cuda_graphs(call_detached, self.inspection.device)


class TracedFunction[Result]:
    """Calls ``function(run_eagerly)``, which reads its input from tensors that the caller refills.

    A trace freezes Python values, so everything that the function can read is guarded, and a change makes a new trace.
    What changes at every call, such as an optimizer's step with its learning rate, the function passes to
    ``run_eagerly``. On a GPU a trace consists of CUDA graphs.

    :param owner: The algorithm, policy or network from which ``function`` takes everything but its input.
    :param method: The method of ``owner`` that ``function`` calls.
    :param has_gradients: False if ``function`` runs under ``no_grad``.
    :ivar eager_reason: Why the last call was not traced, or None.
    :ivar trace_count: The number of times that guards were made.
    """

    def __init__(
        self,
        function: Callable[[EagerCallback], Result],
        owner: Any,
        method: str = "__call__",
        has_gradients: bool = True,
    ) -> None:
        self._function, self._owner, self._method, self._has_gradients = function, owner, method, has_gradients
        self._traces: deque[_Trace] = deque(maxlen=MAX_TRACES)  # the most recently used first
        self._live_attributes: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
        self._call_count = self.trace_count = 0
        self._amortized_at_call = 0  # the call count at which the traces so far have been amortized
        self._last_trace: _Trace | None = None

    @property
    def eager_reason(self) -> str | None:
        return "there is no valid trace" if self._last_trace is None else self._last_trace.eager_reason

    def __call__(self, execution_mode: ExecutionMode = "auto") -> Result:
        """The function's result. Tensors in it are overwritten by the next call."""
        self._call_count += 1
        trace = self._last_trace
        if trace is None or trace.execution_mode != execution_mode or not trace.check_guards():
            is_eager = execution_mode == "eager" or MISSING_NAMES
            trace = self._last_trace = None if is_eager else self._find_trace(execution_mode)
            if trace is None:
                return self._function(_call_immediately)
        return trace.run(self._function)

    def _find_trace(self, execution_mode: ExecutionMode) -> _Trace | None:
        """A trace whose guards hold. None while guards fail so often that eager execution is faster."""
        with _TRACE_LOCK:
            for trace in self._traces:
                if trace.execution_mode == execution_mode and trace.check_guards():
                    self._traces.remove(trace)
                    break
            else:
                if self._amortized_at_call - self._call_count > (MAX_TRACE_BURST - 1) * TRACE_COST_CALLS:
                    return None
                self._amortized_at_call = max(self._amortized_at_call, self._call_count) + TRACE_COST_CALLS
                trace = self._make_trace(execution_mode)
            self._traces.appendleft(trace)
            return trace

    def _make_trace(self, execution_mode: ExecutionMode) -> _Trace:
        self.trace_count += 1
        for (layer, name), value in self._traces[0].inspection.scalars.items() if self._traces else ():
            # A hyperparameter that has changed once may be annealed.
            if isinstance(layer, SHAPE_PRESERVING_LAYERS) and vars(layer).get(name) != value:
                self._live_attributes.setdefault(layer, set()).add(name)
        inspection = Inspection(
            self._owner, self._method, self._has_gradients, execution_mode == "recorded", self._live_attributes
        )
        eager_layers = {layer for layer, _ in inspection.scalars if layer in self._live_attributes}
        eager_layers = {layer for layer in eager_layers if "forward" not in vars(layer)}
        return _Trace(inspection, execution_mode, list(eager_layers))
