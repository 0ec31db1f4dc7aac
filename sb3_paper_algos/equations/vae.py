"""The variational autoencoder's loss."""

import math

from torch import Tensor


def vae_loss(images: Tensor, pixel_mean: Tensor, pixel_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """KL(q(z|x) || N(0, I)) plus the Gaussian reconstruction cost (Blundell et al. 2016, section 4).

    Summed over pixels and latents, averaged over the batch. ``mean`` and ``log_std`` describe q.
    """
    kl_divergence = 0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std
    reconstruction = 0.5 * ((images - pixel_mean) / pixel_std).square() + pixel_std.log() + 0.5 * math.log(2 * math.pi)
    return (kl_divergence.sum() + reconstruction.sum()) / len(images)
