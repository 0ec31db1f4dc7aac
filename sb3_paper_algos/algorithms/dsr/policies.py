"""DSR's policies."""

import copy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from sb3_paper_algos.algorithms.dsr.networks import SuccessorNetwork, create_image_decoder, create_mlp
from sb3_paper_algos.base.q_learning import QNetworkPolicy
from sb3_paper_algos.networks.preprocessing import preprocess_observation
from sb3_paper_algos.networks.torsos import NatureTorso
from sb3_paper_algos.observations import get_obs_leaves
from sb3_paper_algos.optim.optimizers import RMSProp
from sb3_paper_algos.settings import PositiveInt
from sb3_paper_algos.tracing.inference import Inference
from sb3_paper_algos.tracing.traceable import traceable


class DSRPolicy(QNetworkPolicy):
    """DSR's networks. ``optimizer`` trains the successor heads, and ``reward_optimizer`` trains all other modules.

    :param observation_space: The env's observation space.
    :param action_space: The env's action space.
    :param lr_schedule: The learning rate as a function of the remaining progress.
    :param net_arch: Units per encoder layer between the extractor and the features. None selects no layers after a
        convolutional torso, and otherwise [64, 64].
    :param activation_fn: The activation class of the hidden layers.
    :param features_extractor_class: The features extractor class; None uses the policy's ``default_extractor``.
    :param features_extractor_kwargs: Keywords for the features extractor.
    :param normalize_images: Whether to divide uint8 images by 255.
    :param optimizer_class: The class of both optimizers.
    :param optimizer_kwargs: Keywords for the optimizer, except ``lr``.
    :param feature_size: The length of phi(s). None uses the extractor's output, such as a one-hot vector, and builds no
        decoder.
    :param head_arch: Units per hidden layer of each action's successor head.
    :param decoder_channels: Channels per hidden layer of the decoder for 84x84 images. Other observations get an MLP
        decoder.
    :param centered_decoder: Whether the decoder reconstructs each observation minus the batch mean. Otherwise a large
        constant background can saturate the features and collapse them.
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
        optimizer_class: type[th.optim.Optimizer] = RMSProp,
        optimizer_kwargs: dict[str, Any] | None = None,
        feature_size: PositiveInt | None = 256,
        head_arch: tuple[PositiveInt, ...] = (512, 256),
        decoder_channels: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (512, 256, 128, 64),
        centered_decoder: bool = False,
    ) -> None:
        self._init_from_arguments(locals())
        self.net_arch = self._get_default_net_arch([64, 64]) if net_arch is None else net_arch
        self.q_net = SuccessorNetwork(
            *(observation_space, action_space, self.make_features_extractor(), normalize_images),
            *(self.net_arch, activation_fn, feature_size, list(head_arch)),
        )
        self.q_net_target = copy.deepcopy(self.q_net).eval()
        self.centered_decoder = centered_decoder
        shape: Any = observation_space.shape
        if feature_size is None:
            self.decoder = None
        elif is_image_space(observation_space) and shape[1:] == (84, 84):
            self.decoder = create_image_decoder(feature_size, list(decoder_channels), shape[0])
        else:
            leaf_spaces = (
                observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
            )
            self.decoder = create_mlp(
                [feature_size, *self.net_arch[::-1], sum(map(get_flattened_obs_dim, leaf_spaces))], activation_fn
            )

        reward_modules = [self.q_net.features_extractor, self.q_net.encoder, self.q_net.reward, self.decoder]
        self.reward_parameters = [
            parameter for module in reward_modules if module is not None for parameter in module.parameters()
        ]
        self.optimizer = self._make_optimizer(self.q_net.heads.parameters(), lr_schedule(1))
        self.reward_optimizer = self._make_optimizer(self.reward_parameters, lr_schedule(1))
        self.inference = Inference(self, "_compute_q_values")

    @traceable()
    def compute_decoder_target(self, obs: Any) -> th.Tensor:
        """Return the preprocessed, flattened observations, with shape (batch_size, observation_size)."""
        preprocessed = preprocess_observation(obs, self.observation_space, self.normalize_images)
        rows = th.cat([leaf.flatten(1) for leaf in get_obs_leaves(preprocessed)], dim=1)
        return rows - rows.mean(dim=0) if self.centered_decoder else rows


class DSRCnnPolicy(DSRPolicy):
    """:class:`DSRPolicy` for images, with :class:`NatureTorso` as the default extractor."""

    default_extractor = NatureTorso


class DSRMultiInputPolicy(DSRPolicy):
    """:class:`DSRPolicy` for ``Dict`` observations, with SB3's ``CombinedExtractor`` as the default extractor."""

    default_extractor = CombinedExtractor
