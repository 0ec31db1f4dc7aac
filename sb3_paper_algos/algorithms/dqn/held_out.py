"""The DQN papers' progress metric: the mean of max_a Q(s, a) over a fixed set of states."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_paper_algos.observations import get_batch_size, map_obs
from sb3_paper_algos.replay.buffer import Replay
from sb3_paper_algos.replay.stores import NEXT_OBS
from sb3_paper_algos.stateful import Stateful
from sb3_paper_algos.tracing.inference import to_tensors
from sb3_paper_algos.tracing.module_modes import set_module_mode

FORWARD_BATCH_SIZE = 50  # states in one forward pass


class HeldOutStates(Stateful):
    """The next states of transitions that are sampled once. As in DeepMind's code, they remain in the replay buffer."""

    saved_fields: ClassVar = {"observations": "obs"}

    def __init__(self) -> None:
        self.obs: Any = None

    def sample_states(self, replay: Any, count: int, rng: np.random.Generator) -> bool:
        """Sample ``count`` states. Return False if the buffer class does not expose its observations."""
        if isinstance(replay, Replay):
            self.obs = replay.get_observations(replay.sample_indices(count, rng), NEXT_OBS)
        elif hasattr(replay, "observations"):
            rows, env_indices = rng.integers(replay.size(), size=count), rng.integers(replay.n_envs, size=count)
            self.obs = _index_obs(getattr(replay, "next_observations", replay.observations), (rows, env_indices))
        return self.obs is not None

    @th.no_grad()
    def compute_mean_max_q(self, network: nn.Module, normalizer: VecNormalize | None) -> float:
        obs = self.obs if normalizer is None else normalizer.normalize_obs(self.obs)
        device = next(network.parameters()).device
        with set_module_mode(network, training=False):
            chunks = (
                _index_obs(obs, slice(start, start + FORWARD_BATCH_SIZE))
                for start in range(0, get_batch_size(obs), FORWARD_BATCH_SIZE)
            )
            return th.cat([network(to_tensors(chunk, device)).amax(dim=1) for chunk in chunks]).mean().item()


def _index_obs(obs: Any, index: Any) -> Any:
    return map_obs(obs, lambda leaf: leaf[index])
