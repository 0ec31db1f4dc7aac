"""DQN's networks and policies. Attribute names are those of SB3's DQN."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_paper_algos.base.q_learning import QNetworkPolicy
from sb3_paper_algos.networks.layers import SharedBiasLinear, create_hidden_layers
from sb3_paper_algos.networks.preprocessing import FeatureNetwork
from sb3_paper_algos.networks.torsos import NatureTorso, Torso2013
from sb3_paper_algos.settings import PositiveInt
from sb3_paper_algos.tracing.inference import Inference
from sb3_paper_algos.tracing.traceable import traceable


class QNetwork(FeatureNetwork):
    """Maps a batch of observations to Q with shape (batch_size, n_actions)."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        shared_bias: bool,
        normalize_images: bool,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        widths = [features_extractor.features_dim, *net_arch]
        self.q_net = create_hidden_layers(widths, activation_fn)
        self.q_net.append((SharedBiasLinear if shared_bias else nn.Linear)(widths[-1], int(action_space.n)))

    @traceable()
    def forward(self, obs: PyTorchObs) -> th.Tensor:
        return self.q_net(self.extract_features(obs))


class DQNPolicy(QNetworkPolicy):
    """An online and a target Q-network. It accepts the keywords of SB3's ``DQNPolicy``.

    :param observation_space: The env's observation space.
    :param action_space: The env's action space.
    :param lr_schedule: The learning rate as a function of the remaining progress.
    :param net_arch: Units per hidden layer after the extractor. None selects no layers after a convolutional torso, and
        otherwise [64, 64].
    :param activation_fn: The activation class of the hidden layers.
    :param features_extractor_class: The features extractor class; None uses the policy's ``default_extractor``.
    :param features_extractor_kwargs: Keywords for the features extractor.
    :param normalize_images: Whether to divide uint8 images by 255.
    :param optimizer_class: The optimizer class; None uses ``default_optimizer``, the RMSProp of DeepMind's code.
    :param optimizer_kwargs: Keywords for the optimizer, except ``lr``.
    :param shared_bias: Whether all actions share one scalar output bias, as in tuned Double DQN.
    :param target_network: If False, ``q_net_target`` is ``q_net`` itself. The algorithm sets it.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Any,
        net_arch: list[PositiveInt] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        shared_bias: bool = False,
        target_network: bool = True,
    ) -> None:
        self._init_from_arguments(locals())
        net_arch = self._get_default_net_arch([64, 64]) if net_arch is None else net_arch
        self.net_arch, self.activation_fn = net_arch, activation_fn
        layers = (self.make_features_extractor(), net_arch, activation_fn, shared_bias)
        self.q_net = QNetwork(observation_space, action_space, *layers, normalize_images)
        self.q_net_target = copy.deepcopy(self.q_net).eval() if target_network else self.q_net
        self.optimizer = self._make_optimizer(self.q_net.parameters(), lr_schedule(1))
        self.inference = Inference(self, "_compute_q_values")

    def forward(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self._predict(obs, deterministic)

    def set_training_mode(self, mode: bool) -> None:
        self.q_net.set_training_mode(mode)
        self.training = mode


MlpPolicy = DQNPolicy


class CnnPolicy(DQNPolicy):
    """:class:`DQNPolicy` for images, with :class:`NatureTorso` as the default extractor."""

    default_extractor = NatureTorso


class CnnPolicy2013(DQNPolicy):
    """:class:`DQNPolicy` for images, with :class:`Torso2013` as the default extractor."""

    default_extractor = Torso2013


class MultiInputPolicy(DQNPolicy):
    """:class:`DQNPolicy` for ``Dict`` observations, with SB3's ``CombinedExtractor`` as the default extractor."""

    default_extractor = CombinedExtractor
