"""Maps from an observation to its key. Observations are embedded singly, so a key is independent of its batch."""

from typing import Any

import numba
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from torch import nn

from sb3_paper_algos.observations import map_obs

WEIGHT_STEP = 2.0**-16


class Embedding(nn.Module):
    """A fixed map from observations to float32 keys of ``key_size``."""

    key_size: int

    def compute_key(self, obs: Any) -> np.ndarray:
        raise NotImplementedError


class IdentityEmbedding(Embedding):
    """The flattened observation, with discrete subspaces one-hot encoded."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.space = space
        self.key_size = spaces.flatdim(space)

    def compute_key(self, obs: Any) -> np.ndarray:
        return np.array(spaces.flatten(self.space, obs), np.float32)


@numba.njit(cache=True)
def _project_change(pixels: np.ndarray, previous: np.ndarray, matrix: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Update ``total``, the projection of ``previous``, for the pixels that differ. Return the scaled key."""
    for i in range(len(pixels)):
        if pixels[i] != previous[i]:
            change, weights = np.float64(pixels[i]) - np.float64(previous[i]), matrix[i]
            for j in range(len(total)):
                total[j] += change * weights[j]
            previous[i] = pixels[i]
    return (total / 255).astype(np.float32)


class RandomProjection(Embedding):
    """The product A x, where A has independent N(0, 1) entries (Blundell et al. 2016, section 3).

    uint8 observations are projected incrementally, from the pixels that changed since the previous observation. The
    entries of A are multiples of ``WEIGHT_STEP``, so the float64 sums are exact and independent of observation order.
    """

    matrix: th.Tensor

    def __init__(self, space: spaces.Space, key_size: int) -> None:
        super().__init__()
        self.space = space
        self.key_size = key_size
        self.register_buffer("matrix", (th.randn(spaces.flatdim(space), key_size) / WEIGHT_STEP).round() * WEIGHT_STEP)
        self._reset_cache()

    def _reset_cache(self) -> None:
        self._weights = self.matrix.cpu().numpy()
        self._previous, self._total = np.zeros(len(self.matrix), np.uint8), np.zeros(self.key_size)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._reset_cache()

    def compute_key(self, obs: Any) -> np.ndarray:
        if isinstance(self.space, spaces.Box) and obs.dtype == np.uint8:
            return _project_change(obs.ravel(), self._previous, self._weights, self._total)
        return np.asarray(spaces.flatten(self.space, obs), np.float32) @ self._weights


class NetworkEmbedding(Embedding):
    """The output of a network in eval mode: the VAE's encoder, or a features extractor."""

    def __init__(self, space: spaces.Space, network: nn.Module, key_size: int, normalize_images: bool) -> None:
        super().__init__()
        self.space = space
        self.network = network.eval()
        self.key_size = key_size
        self.normalize_images = normalize_images

    def train(self, mode: bool = True) -> NetworkEmbedding:
        return super().train(False)

    @th.no_grad()
    def compute_key(self, obs: Any) -> np.ndarray:
        device = next(self.parameters(), th.empty(0)).device

        def add_batch_dimension(array: Any) -> th.Tensor:
            return th.tensor(np.array(array, order="C")[None], device=device)

        batch = map_obs(obs, add_batch_dimension)
        return self.network(preprocess_obs(batch, self.space, self.normalize_images)).cpu().numpy().ravel()
