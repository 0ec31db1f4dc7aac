"""DSR's networks, which follow the authors' code."""

from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_paper_algos.equations.successor import successor_values
from sb3_paper_algos.networks.layers import create_hidden_layers
from sb3_paper_algos.networks.preprocessing import FeatureNetwork
from sb3_paper_algos.tracing.traceable import traceable


def create_mlp(widths: list[int], activation_fn: type[nn.Module]) -> nn.Sequential:
    """Create an MLP with a linear output layer. ``widths`` includes the input and the output width."""
    return create_hidden_layers(widths[:-1], activation_fn).append(nn.Linear(widths[-2], widths[-1]))


def create_image_decoder(feature_size: int, channels: list[int], image_channels: int) -> nn.Sequential:
    """Create five 4x4 transposed convolutions, whose outputs have side lengths 4, 10, 20, 42 and 84."""
    decoder = nn.Sequential(nn.Unflatten(1, (feature_size, 1, 1)))
    shapes = zip(pairwise([feature_size, *channels, image_channels]), (1, 2, 2, 2, 2), (0, 0, 1, 0, 1), strict=True)
    for (in_channels, out_channels), stride, padding in shapes:
        decoder.append(nn.ConvTranspose2d(in_channels, out_channels, 4, stride, padding)).append(nn.ReLU(inplace=True))
    return decoder[:-1].append(nn.Flatten())


class SuccessorHeads(nn.Module):
    """One MLP per action, computed with one batched matrix multiplication per layer."""

    def __init__(self, n_actions: int, widths: list[int], activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.activation = activation_fn()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for in_features, out_features in pairwise(widths):
            for parameters, row_count in ((self.weights, in_features), (self.biases, 1)):
                parameters.append(
                    th.empty(n_actions, row_count, out_features).uniform_(-(in_features**-0.5), in_features**-0.5)
                )

    @traceable()
    def forward(self, features: th.Tensor) -> th.Tensor:
        """Map ``features`` of shape (batch_size, feature_size) to shape (batch_size, n_actions, feature_size)."""
        hidden = features.expand(len(self.weights[0]), -1, -1)
        for layer_index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = th.baddbmm(bias, self.activation(hidden) if layer_index else hidden, weight)
        return hidden.transpose(0, 1)


class SuccessorNetwork(FeatureNetwork):
    """The feature encoder, reward weights and successor heads. ``forward`` returns Q, (batch_size, n_actions).

    :param feature_size: The length of phi(s). None uses the extractor's output as the features.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        normalize_images: bool,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        feature_size: int | None,
        head_arch: list[int],
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.feature_size = size = feature_size or features_extractor.features_dim
        self.encoder = nn.Sequential()
        if feature_size:
            self.encoder = create_mlp([features_extractor.features_dim, *net_arch, size], activation_fn).append(
                nn.Tanh()
            )
        # A bias would absorb the constant per-step reward, which would then be missing from Q = m . w.
        self.reward = nn.Linear(size, 1, bias=False)
        self.heads = SuccessorHeads(int(action_space.n), [size, *head_arch, size], activation_fn)

    @traceable()
    def compute_features(self, obs: Any) -> th.Tensor:
        return self.encoder(self.extract_features(obs))

    @traceable()
    def forward(self, obs: Any) -> th.Tensor:
        return successor_values(self.heads(self.compute_features(obs)), self.reward.weight[0])
