"""Hard and soft (Polyak) updates of target networks."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.kernels.tensor_views import get_flat_float_views
from sb3_paper_algos.optim import update_rules
from sb3_paper_algos.optim.fused_update import FusedUpdate

NamedTensors = Iterable[tuple[Any, th.Tensor]]


def _make_copy_function(target: th.Tensor, source: th.Tensor) -> Callable[[], object]:
    """Use NumPy where possible: torch would start a parallel region for a layer of 256 by 256, which is slower."""
    views = get_flat_float_views(target, source)
    return partial(np.copyto, views[0], views[1]) if views else partial(target.copy_, source)


def _pair_tensors(targets: dict[Any, th.Tensor], sources: dict[Any, th.Tensor]) -> list[tuple[th.Tensor, th.Tensor]]:
    """Pair by name, since pruning reorders parameters. If the names differ, pair by position, as SB3 does."""
    ordered = [sources[name] for name in targets] if targets.keys() == sources.keys() else list(sources.values())
    if [tensor.shape for tensor in targets.values()] != [tensor.shape for tensor in ordered]:
        target_shapes, source_shapes = ({(name, *x.shape) for name, x in side.items()} for side in (targets, sources))
        raise InputError(
            f"the target network has {sorted(target_shapes - source_shapes)} where the online network has "
            f"{sorted(source_shapes - target_shapes)}; apply the same change to both"
        )
    return [(target.detach(), source.detach()) for target, source in zip(targets.values(), ordered, strict=True)]


def make_polyak_update(targets: NamedTensors, sources: NamedTensors) -> Callable[[float], None]:
    """A function that moves each target by the fraction ``tau`` toward its source. At 1 that is an exact copy."""
    pairs = _pair_tensors(dict(targets), dict(sources))
    get_copy_functions = cache(lambda: [_make_copy_function(*pair) for pair in pairs])
    get_soft_update = cache(lambda: FusedUpdate(update_rules.soft_update, update_rules.soft_update_kernel, pairs))

    def update_targets(tau: float) -> None:
        if tau == 1:
            for copy in get_copy_functions():
                copy()
        else:
            get_soft_update()(np.array([tau], np.float32))

    return update_targets


def list_running_statistics(network: nn.Module) -> list[tuple[str, th.Tensor]]:
    """The buffers in which batch norm and batch renormalization keep their averages."""
    return [
        (name, buffer)
        for name, buffer in network.named_buffers()
        if name.rpartition(".")[2].startswith(("running_", "ra_"))
    ]
