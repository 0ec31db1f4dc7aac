"""Scalars that may change at every call of a traced function, without a new trace."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch as th
from torch import Tensor, nn

from sb3_paper_algos.tracing.cuda_graphs import EagerCallback
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.tracer import OpTracer

_active_eager_callback: ContextVar[EagerCallback | None] = ContextVar("active_eager_callback", default=None)

# Layers whose output has the shape of their input, for any values of their hyperparameters.
SHAPE_PRESERVING_LAYERS = (
    *(getattr(nn, name) for name in nn.modules.activation.__all__ if name not in ("GLU", "MultiheadAttention")),
    *(getattr(nn, name) for name in (*nn.modules.dropout.__all__, *nn.modules.normalization.__all__)),
    *(getattr(nn, name) for name in (*nn.modules.batchnorm.__all__, *nn.modules.instancenorm.__all__)),
)


def call_traced[Result](function: Callable[[EagerCallback], Result], run_eagerly: EagerCallback) -> Result:
    """``function(run_eagerly)``, in which ``bind_live_scalar`` uses ``run_eagerly`` too."""
    token = _active_eager_callback.set(run_eagerly)
    try:
        return function(run_eagerly)
    finally:
        _active_eager_callback.reset(token)


def bind_live_scalar(get_value: Callable[[], float], device: th.device) -> Any:
    """``get_value()``. In a trace it is a tensor that takes the current value at every replay."""
    run_eagerly = _active_eager_callback.get()
    if run_eagerly is None:
        return float(get_value())
    scalar = th.empty((), device=device)
    fill = scalar.numpy().fill if scalar.is_cpu else scalar.fill_
    run_eagerly(lambda: fill(float(get_value())))
    return scalar


@contextmanager
def run_layers_eagerly(layers: Iterable[nn.Module], tracer: OpTracer) -> Iterator[None]:
    """In the block, ``tracer`` records calls of ``layers`` instead of their operations. Results are bitwise equal."""

    def forward(layer: nn.Module, x: Tensor) -> Tensor:
        if OpTracer.get_current() is not tracer:  # the layer's own call, or another thread's
            return type(layer).forward(layer, x)
        return _EagerLayer.apply(tracer, _LayerCall(layer), x, *layer.parameters())

    layers = list(layers)
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class _LayerCall:
    """One call of a layer, in the modes that it had in the trace, and its backward pass."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer, self._training, self._keeps_graph = layer, layer.training, th.is_grad_enabled()
        # Normalization needs the tracer's kernels, which round differently from torch's. Element-wise layers do not.
        self._kernel_context: Any = OpTracer if layer.state_dict() else nullcontext

    def forward(self, x: Tensor) -> list[Tensor]:
        with (
            th.inference_mode(False),
            th.set_grad_enabled(self._keeps_graph),
            set_module_mode(self._layer, self._training),
        ):
            self._input = x.detach().requires_grad_(self._keeps_graph)
            copy = self._input.clone()  # the layer may work in place
            with self._kernel_context():
                self._output = type(self._layer).forward(self._layer, copy)
        return [self._output.detach().clone()]

    def backward(self, grad: Tensor, is_needed: tuple[bool, ...]) -> list[Tensor]:
        inputs = [self._input, *self._layer.parameters()]
        with th.inference_mode(False), self._kernel_context():
            grads = th.autograd.grad(
                self._output, [x for x, needed in zip(inputs, is_needed, strict=True) if needed], grad
            )
        return [grad.clone() for grad in grads]


class _EagerLayer(th.autograd.Function):
    @staticmethod
    def forward(context: Any, tracer: OpTracer, call: _LayerCall, x: Tensor, *parameters: Tensor) -> Tensor:
        # A cycle through autograd's graph would never be collected.
        context.tracer, context.call = weakref.proxy(tracer), call
        return tracer.record_call(partial(call.forward, x.detach()))[0]

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_needed = context.needs_input_grad[2:]
        grads = iter(context.tracer.record_call(partial(context.call.backward, grad.detach(), is_needed)))
        return None, None, *(next(grads) if needed else None for needed in is_needed)
