"""Pretraining of the VAE on observations from a random policy (Blundell et al. 2016, section 4)."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from tqdm.auto import tqdm

from sb3_paper_algos.algorithms.mfec.vae import VAE
from sb3_paper_algos.equations.vae import vae_loss
from sb3_paper_algos.optim.optimizers import RMSProp
from sb3_paper_algos.stateful import Stateful

# Observations per backward pass on a CPU. The feature maps of a full batch do not fit in the CPU cache.
CPU_MICRO_BATCH_SIZE = 10


class VAEPretrainer(Stateful):
    """Collects ``n_observations``, then makes ``n_updates``, one per call so that checkpoints can be interleaved."""

    saved_fields: ClassVar = {
        "observations": "observations",
        "observation_count": "observation_count",
        "update_count": "update_count",
        "optimizer": "_optimizer_state",
    }
    transient_attributes = ("vae", "n_observations", "n_updates", "batch_size", "optimizer", "_progress_bar")

    def __init__(self, vae: VAE, n_observations: int, n_updates: int, batch_size: int, learning_rate: float) -> None:
        self.vae = vae
        self.n_observations, self.n_updates, self.batch_size = n_observations, n_updates, batch_size
        # The paper specifies only the learning rate; the other constants are torch's defaults.
        self.optimizer = RMSProp(vae.parameters(), learning_rate, alpha=0.99, eps=1e-8, centered=False)
        self.observations: np.ndarray | None = None
        self.observation_count = self.update_count = 0
        self._progress_bar: Any = None

    @property
    def is_collecting(self) -> bool:
        return self.observation_count < self.n_observations

    def add_observations(self, obs: np.ndarray) -> None:
        if self.observations is None:
            self.observations = np.zeros((self.n_observations, *obs.shape[1:]), np.uint8)
        buffer = self.observations[self.observation_count : self.observation_count + len(obs)]
        buffer[:] = obs[: len(buffer)]
        self.observation_count += len(buffer)

    def train_step(self, rng: np.random.Generator, show_progress: bool) -> float:
        """Make one gradient step on a random batch and return its loss."""
        assert self.observations is not None
        device = next(self.vae.parameters()).device
        batch = th.from_numpy(self.observations[rng.integers(self.n_observations, size=self.batch_size)])
        images = batch.to(device, memory_format=th.channels_last) / 255
        noise = th.from_numpy(rng.standard_normal((self.batch_size, self.vae.latent_size), np.float32)).to(device)
        micro_batch_size = CPU_MICRO_BATCH_SIZE if device.type == "cpu" else self.batch_size
        loss = th.zeros((), device=device)
        self.vae.zero_grad()
        for micro_batch, micro_noise in zip(images.split(micro_batch_size), noise.split(micro_batch_size), strict=True):
            mean, log_std = self.vae(micro_batch).chunk(2, dim=1)
            reconstruction = self.vae.decode(mean + log_std.exp() * micro_noise)
            micro_loss = vae_loss(micro_batch, *reconstruction, mean, log_std) * len(micro_batch) / self.batch_size
            micro_loss.backward()
            loss += micro_loss.detach()
        self.optimizer.step()
        if self._progress_bar is None:
            self._progress_bar = tqdm(
                desc="VAE", total=self.n_updates, initial=self.update_count, disable=not show_progress
            )
        self.update_count += 1
        self._progress_bar.update()
        if self.update_count >= self.n_updates:
            self._progress_bar.close()
        return loss.item()

    @property
    def _optimizer_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    @_optimizer_state.setter
    def _optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
