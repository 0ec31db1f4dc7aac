"""A3C's network (Mnih et al. 2016, supplement sections 8 and 9)."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_paper_algos.networks.layers import create_hidden_layers
from sb3_paper_algos.networks.preprocessing import FeatureNetwork
from sb3_paper_algos.tracing.traceable import traceable

MIN_VARIANCE = 1e-6  # a softplus can round to zero
LSTM_STATE_KEY = ":lstm_state:"  # in the input dict of `A3CPolicy._compute_step`


class Trunk(FeatureNetwork):
    """A features extractor, dense layers, and an optional LSTM."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        features_extractor: BaseFeaturesExtractor,
        normalize_images: bool,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        lstm_units: int,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        widths = [features_extractor.features_dim, *net_arch]
        self.dense, self.width = create_hidden_layers(widths, activation_fn), widths[-1]
        self.lstm = nn.LSTMCell(self.width, lstm_units) if lstm_units else None
        self.width = lstm_units or self.width

    @traceable()
    def forward(self, obs: Any, lstm_state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return the features, shape (n_steps * n_envs, width), and the LSTM state after the last step.

        :param obs: n_steps * n_envs observations in time-major order.
        :param lstm_state: Shape (n_envs, 2 * lstm_units).
        """
        features = self.dense(self.extract_features(obs))
        if self.lstm is None:
            return features, lstm_state
        state: Any = lstm_state.chunk(2, dim=1)
        outputs = []
        for step in features.split(len(lstm_state)):
            state = self.lstm(step, state)
            outputs.append(state[0])
        return th.cat(outputs), th.cat(state, dim=1)


class PolicyValueNetwork(nn.Module):
    """A policy head and a value head, on a shared trunk or on separate trunks."""

    def __init__(self, trunks: list[Trunk], policy_output_count: int) -> None:
        super().__init__()
        self.trunks = nn.ModuleList(trunks)
        self.policy_head = nn.Linear(trunks[0].width, policy_output_count)
        self.value_head = nn.Linear(trunks[-1].width, 1)
        self.trunk_state_size = 2 * trunks[0].lstm.hidden_size if trunks[0].lstm else 0
        self.lstm_state_size = self.trunk_state_size * len(trunks)

    @traceable()
    def forward(self, obs: Any, lstm_state: Any, is_acting: bool = False) -> tuple[th.Tensor, Any]:
        """Return the policy head's outputs, and either the values or, if ``is_acting``, each trunk's new LSTM state."""
        size = self.trunk_state_size
        trunks = list(self.trunks)[:1] if is_acting and not size else self.trunks
        results = [
            trunk(obs, lstm_state[:, index * size : (index + 1) * size] if size else None)
            for index, trunk in enumerate(trunks)
        ]
        outputs = self.policy_head(results[0][0])
        return outputs, [state for _, state in results] if is_acting else self.value_head(results[-1][0]).view(-1)


def compute_mean_and_variance(outputs: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The Gaussian policy: a linear mean and a softplus variance."""
    mean, raw_variance = outputs.chunk(2, dim=1)
    return mean, nn.functional.softplus(raw_variance) + MIN_VARIANCE
