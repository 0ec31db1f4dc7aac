"""Capturing one call's work on a GPU as CUDA graphs, which are then launched without any Python in between."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch as th
from torch.autograd.graph import get_gradient_edge

from sb3_paper_algos.kernels import torch_internals

EagerCallback = Callable[[Callable[[], Any]], None]

_CAPTURE_LOCK = threading.Lock()


def capture_cuda_graphs[Result](
    function: Callable[[EagerCallback], Result], device: th.device
) -> tuple[list[Callable[[], Any]], Result]:
    """Capture ``function`` without executing it. Return the steps that replay it, and the result that they overwrite.

    A step that ``function`` passes to ``run_eagerly`` runs as Python between two graphs. ``function`` must have run in
    this thread before, because CUDA's libraries cannot initialize during a capture.
    """
    steps: list[Callable[[], Any]] = []
    memory_pool, graphs = th.cuda.graph_pool_handle(), []

    def begin_graph() -> None:
        graphs.append(th.cuda.CUDAGraph())
        graphs[-1].capture_begin(memory_pool, capture_error_mode="thread_local")

    def end_graph() -> None:
        with warnings.catch_warnings(record=True, action="always") as caught:
            graphs[-1].capture_end()
        if not any(torch_internals.EMPTY_GRAPH_WARNING in str(warning.message) for warning in caught):
            steps.append(graphs[-1].replay)

    def run_eagerly(step: Callable[[], Any]) -> None:
        end_graph()
        steps.append(step)
        begin_graph()

    with _CAPTURE_LOCK, th.inference_mode(False), th.cuda.stream(th.cuda.Stream(device)), ExitStack() as cleanup:
        if gc.isenabled():  # destroying a CUDA graph during a capture invalidates the capture
            gc.disable()
            cleanup.callback(gc.enable)
        _clear_cublas_workspaces(device)
        begin_graph()
        try:
            result = function(run_eagerly)
        finally:
            end_graph()
        _clear_cublas_workspaces(device)
    return steps, result


def _clear_cublas_workspaces(device: th.device) -> None:
    """Make cuBLAS allocate a new workspace, so that each graph owns its own. ``torch.compile`` does the same."""
    th.cuda.synchronize(device)
    torch_internals.clear_cublas_workspaces()  # type: ignore[misc]


def has_live_autograd_graph(parameters: Iterable[th.Tensor]) -> bool:
    """Whether an autograd graph still refers to ``parameters``. Capturing a backward pass would then fail."""
    with th.inference_mode(False):
        for parameter in parameters:
            if parameter.requires_grad:
                # A parameter's `AccumulateGrad` node, with its metadata, lives only as long as such a graph.
                get_gradient_edge(parameter).node.metadata["seen"] = True  # type: ignore[index]
                if "seen" in get_gradient_edge(parameter).node.metadata:  # type: ignore[operator]
                    return True
    return False
