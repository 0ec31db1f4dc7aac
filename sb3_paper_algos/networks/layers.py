"""Dense layers and output layers."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch as th
from torch import nn

from sb3_paper_algos.tracing.traceable import traceable

NormFactory = Callable[[int], nn.Module] | None


def create_activation(cls: type[nn.Module]) -> nn.Module:
    """Instantiate the activation ``cls``; a ReLU operates in place."""
    return cls(inplace=True) if cls is nn.ReLU else cls()


def create_hidden_layers(
    widths: Sequence[int], activation_fn: type[nn.Module], norm: NormFactory = None
) -> nn.Sequential:
    """Create linear layers with activations.

    :param widths: The input width, followed by the width of each layer.
    :param norm: Creates a normalization layer for a width. It is applied to the input, and before each activation.
    """
    layers = [norm(widths[0])] if norm else []
    for in_features, out_features in pairwise(widths):
        layers += [
            nn.Linear(in_features, out_features),
            *([norm(out_features)] if norm else []),
            create_activation(activation_fn),
        ]
    return nn.Sequential(*layers)


class SharedBiasLinear(nn.Module):
    """A linear layer with one scalar bias for all outputs (the tuned agent of van Hasselt et al. 2016)."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        linear = nn.Linear(in_features, out_features)
        self.weight = linear.weight
        self.bias = nn.Parameter(linear.bias.detach()[:1].clone())

    @traceable()
    def forward(self, features: th.Tensor) -> th.Tensor:
        return nn.functional.linear(features, self.weight) + self.bias


def init_small_uniform(layer: nn.Linear, bound: float) -> nn.Linear:
    """Initialize ``layer`` uniformly in [-bound, bound], so that outputs start near zero (Lillicrap et al. 2016)."""
    nn.init.uniform_(layer.weight, -bound, bound)
    nn.init.uniform_(layer.bias, -bound, bound)
    return layer
