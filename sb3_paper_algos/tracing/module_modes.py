"""Temporary changes to a network's mode and statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from sb3_paper_algos.kernels.torch_internals import copy_tensors


@contextmanager
def set_module_mode(network: nn.Module, training: bool) -> Iterator[None]:
    """Put ``network`` in training or eval mode for the block. Each layer's previous mode is then restored."""
    modes = {module: module.training for module in network.modules()}
    if (not training) in modes.values():
        network.train(training)
    else:
        modes.clear()
    try:
        yield
    finally:
        for module, mode in modes.items():
            vars(module)["training"] = mode


@contextmanager
def use_batch_statistics(network: nn.Module) -> Iterator[None]:
    """Normalize with each batch's own statistics in the block, and leave the running statistics unchanged."""
    buffers = list(network.buffers())
    saved = [buffer.clone() for buffer in buffers]
    with set_module_mode(network, training=True):
        yield
    copy_tensors(buffers, saved)
