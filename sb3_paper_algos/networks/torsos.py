"""The papers' convolutional torsos, as SB3 features extractors.

Layers keep torch's default initialization, uniform in +-1/sqrt(fan_in), which Torch7 used in DeepMind's DQN code.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_paper_algos.errors import SettingError, SpaceError
from sb3_paper_algos.networks.layers import create_activation
from sb3_paper_algos.settings import NonNegativeInt, PositiveInt, checked
from sb3_paper_algos.tracing.traceable import traceable

Convolution = tuple[PositiveInt, PositiveInt, PositiveInt, NonNegativeInt]  # filters, kernel size, stride, padding


class NatureTorso(BaseFeaturesExtractor):
    """Three convolutions and a dense layer (Mnih et al. 2015). Its parameter names match SB3's ``NatureCNN``.

    :param observation_space: A channel-first image space with shape (channels, height, width).
    :param features_dim: Units of the dense layer; 0 omits the layer, and None selects 512.
    :param convolutions: (filters, kernel size, stride, padding) per layer; None uses ``paper_convolutions``.
    :param activation_fn: The activation class of all layers.
    :param batch_norm: Whether to insert batch norm before each activation.
    :param normalized_image: Whether to accept float images, as ``NatureCNN`` does.
    :raises SpaceError: If ``observation_space`` is not an image space.
    :raises SettingError: If the images are too small for the convolutions.
    """

    paper_convolutions: ClassVar[Sequence[Convolution]] = ((32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0))
    paper_features: ClassVar[int] = 512

    @checked
    def __init__(
        self,
        observation_space: Any,
        features_dim: NonNegativeInt | None = None,
        convolutions: list[Convolution] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        batch_norm: bool = False,
        normalized_image: bool = False,
    ) -> None:
        if not is_image_space(observation_space, normalized_image=normalized_image):
            raise SpaceError(f"CnnPolicy needs uint8 images, but the env gives {observation_space}; try MlpPolicy")
        channels, height, width = observation_space.shape
        layers: list[nn.Module] = []
        for filters, kernel, stride, padding in convolutions or self.paper_convolutions:
            layers.append(nn.Conv2d(channels, filters, kernel, stride, padding))
            layers += [nn.BatchNorm2d(filters)] * batch_norm + [create_activation(activation_fn)]
            channels, height, width = (
                filters,
                *((side + 2 * padding - kernel) // stride + 1 for side in (height, width)),
            )
            if min(height, width) < 1:
                raise SettingError(
                    f"image shape {observation_space.shape} is too small for the convolutions of {type(self).__name__}"
                )
        flat_size = channels * height * width
        unit_count = self.paper_features if features_dim is None else features_dim
        super().__init__(observation_space, unit_count or flat_size)
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential()
        if unit_count:
            self.linear.extend(
                [
                    nn.Linear(flat_size, unit_count),
                    *[nn.BatchNorm1d(unit_count)] * batch_norm,
                    create_activation(activation_fn),
                ]
            )

    @traceable()
    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Map float images of shape (batch_size, channels, height, width) to shape (batch_size, features_dim)."""
        return self.linear(self.cnn(observations))


class Torso2013(NatureTorso):
    """Two convolutions, 16 of 8x8 with stride 4 and 32 of 4x4 with stride 2, and a dense layer (Mnih et al. 2013).

    :param observation_space: A channel-first image space with shape (channels, height, width).
    :param features_dim: Units of the dense layer; 0 omits the layer, and None selects 256.
    :param convolutions: (filters, kernel size, stride, padding) per layer; None uses ``paper_convolutions``.
    :param activation_fn: The activation class of all layers.
    :param batch_norm: Whether to insert batch norm before each activation.
    :param normalized_image: Whether to accept float images, as ``NatureCNN`` does.
    :raises SpaceError: If ``observation_space`` is not an image space.
    :raises SettingError: If the images are too small for the convolutions.
    """

    paper_convolutions = ((16, 8, 4, 0), (32, 4, 2, 0))
    paper_features = 256


class DDPGPixelTorso(NatureTorso):
    """Three convolutions of 32 filters (Lillicrap et al. 2016).

    The paper does not specify kernel size, stride and padding, which are 3, 2 and 1 here.

    :param observation_space: A channel-first image space with shape (channels, height, width).
    :param features_dim: Units of the dense layer; 0 omits the layer, and None selects 0.
    :param convolutions: (filters, kernel size, stride, padding) per layer; None uses ``paper_convolutions``.
    :param activation_fn: The activation class of all layers.
    :param batch_norm: Whether to insert batch norm before each activation.
    :param normalized_image: Whether to accept float images, as ``NatureCNN`` does.
    :raises SpaceError: If ``observation_space`` is not an image space.
    :raises SettingError: If the images are too small for the convolutions.
    """

    paper_convolutions = ((32, 3, 2, 1),) * 3
    paper_features = 0
