"""The variational autoencoder of Blundell et al. 2016, appendix A."""

import torch as th
from torch import nn

IMAGE_SIZE = 84
MIN_PIXEL_STD = 0.05


class VAE(nn.Module):
    """A VAE for images of shape (batch_size, channels, 84, 84) in [0, 1], with diagonal Gaussian distributions."""

    def __init__(self, channels: int = 1, latent_size: int = 32) -> None:
        super().__init__()
        self.latent_size = latent_size
        self.encoder = nn.Sequential(
            *(nn.Conv2d(channels, 32, 4, stride=2), nn.ReLU(inplace=True)),  # 41x41
            *(nn.Conv2d(32, 32, 5, stride=2), nn.ReLU(inplace=True)),  # 19x19
            *(nn.Conv2d(32, 64, 5, stride=2), nn.ReLU(inplace=True)),  # 8x8
            *(nn.Conv2d(64, 64, 4, stride=2), nn.ReLU(inplace=True)),  # 3x3
            nn.Flatten(),
            *(nn.Linear(576, 512), nn.ReLU(inplace=True)),
            nn.Linear(512, 2 * latent_size),
        )
        self.decoder = nn.Sequential(
            *(nn.Linear(latent_size, 512), nn.ReLU(inplace=True)),
            # The paper omits the layer from 512 units to a 3x3 map; both public implementations add it.
            *(nn.Linear(512, 576), nn.ReLU(inplace=True), nn.Unflatten(1, (64, 3, 3))),
            *(nn.ConvTranspose2d(64, 64, 4, stride=2), nn.ReLU(inplace=True)),  # 8x8
            *(nn.ConvTranspose2d(64, 64, 5, stride=2), nn.ReLU(inplace=True)),  # 19x19
            *(nn.ConvTranspose2d(64, 32, 5, stride=2), nn.ReLU(inplace=True)),  # 41x41
            *(nn.ConvTranspose2d(32, 32, 4, stride=2), nn.ReLU(inplace=True)),  # 84x84
            nn.Conv2d(32, 2 * channels, 1),  # the paper gives no kernel size for this layer; 1x1 preserves 84x84
        )
        self.to(memory_format=th.channels_last)

    def forward(self, images: th.Tensor) -> th.Tensor:
        """Return the key: the posterior's means and log standard deviations, shape (batch_size, 2 * latent_size)."""
        return self.encoder(images)

    def decode(self, latent: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return the mean and the standard deviation of each pixel, both of shape (batch_size, channels, 84, 84)."""
        mean, log_std = self.decoder(latent).chunk(2, dim=1)
        return mean, log_std.exp().clamp(min=MIN_PIXEL_STD)
