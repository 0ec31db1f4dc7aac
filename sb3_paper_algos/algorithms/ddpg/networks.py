"""DDPG's actor and critic (Lillicrap et al. 2016, section 7)."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_paper_algos.networks.layers import NormFactory, create_hidden_layers, init_small_uniform
from sb3_paper_algos.networks.preprocessing import FeatureNetwork
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.tracer import OpTracer


class Actor(FeatureNetwork):
    """Maps observations to mu(s) in [-1, 1], with shape (batch_size, action_size)."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        features_extractor: BaseFeaturesExtractor,
        normalize_images: bool,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        norm: NormFactory,
        output_bound: float,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        widths = [features_extractor.features_dim, *net_arch]
        hidden = create_hidden_layers(widths, activation_fn, norm)
        output = init_small_uniform(nn.Linear(widths[-1], int(np.prod(action_space.shape))), output_bound)
        self.mu = nn.Sequential(*hidden, output, nn.Tanh())

    @traceable()
    def forward(self, obs: Any) -> th.Tensor:
        return self.mu(self.extract_features(obs))


class Critic(FeatureNetwork):
    """Q(s, a). The action is concatenated after ``state_layers`` hidden layers; later layers are not normalized."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        features_extractor: BaseFeaturesExtractor,
        normalize_images: bool,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        norm: NormFactory,
        output_bound: float,
        state_layers: int,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        state_widths, joint_widths = net_arch[:state_layers], net_arch[state_layers:]
        self.state_net = create_hidden_layers([features_extractor.features_dim, *state_widths], activation_fn, norm)
        joint_input_size = [features_extractor.features_dim, *state_widths][-1] + int(np.prod(action_space.shape))
        hidden = create_hidden_layers([joint_input_size, *joint_widths], activation_fn)
        self.joint_net = nn.Sequential(
            *hidden, init_small_uniform(nn.Linear([joint_input_size, *joint_widths][-1], 1), output_bound)
        )

    @traceable()
    def forward(self, obs: Any, action: th.Tensor) -> tuple[th.Tensor]:
        """Return a tuple of one tensor with shape (batch_size, 1), as SB3's critics do."""
        return (self.joint_net(th.cat([self.state_net(self.extract_features(obs)), action], dim=1)),)

    @traceable()
    def q1_forward(self, obs: Any, action: th.Tensor) -> th.Tensor:
        """Return Q with shape (batch_size, 1) for the actor's loss. Only the gradient of ``action`` is guaranteed."""
        first_layer: Any = self.joint_net[0]
        if not (
            OpTracer.may_rewrite_layers() and type(self.joint_net) is nn.Sequential and type(first_layer) is nn.Linear
        ):
            return self(obs, action)[0]
        # Splitting that layer into a state and an action term removes the largest matmul from the backward pass.
        with th.no_grad():
            state = self.state_net(self.extract_features(obs))
            weight, width = first_layer.weight.detach(), state.shape[1]
            state_term = first_layer(th.cat([state, th.zeros_like(action)], dim=1))
        value = state_term + nn.functional.linear(action, weight[:, width:].contiguous())
        for layer in list(self.joint_net)[1:]:
            value = layer(value)
        return value
