"""The parts that all algorithms with an online and a target Q-network share."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_paper_algos.base.policy import EpsilonGreedyMixin, NetworkPolicy, QValuePolicy, mark_equivalent_to_act
from sb3_paper_algos.base.setting_descriptors import policy_attribute
from sb3_paper_algos.optim.target_update import list_running_statistics, make_polyak_update
from sb3_paper_algos.tracing.inference import Inference
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.traceable import traceable


class QNetworkPolicy(NetworkPolicy, QValuePolicy):
    """A policy whose action values are the output of ``q_net``."""

    q_net: Any
    inference: Inference

    @traceable()
    def _compute_q_values(self, obs: Any) -> th.Tensor:
        with set_module_mode(self.q_net, training=False):
            return self.q_net(obs)

    def action_values(self, obs: Any) -> np.ndarray:
        return self.inference(obs, self.update_route)

    @mark_equivalent_to_act
    def _predict(self, observation: Any, deterministic: bool = True) -> th.Tensor:
        return self.q_net(observation).argmax(dim=1) + int(self.action_space.start)


class QLearningMixin(EpsilonGreedyMixin):
    """Epsilon-greedy acting, target updates and SB3's network aliases for a :class:`QNetworkPolicy`."""

    action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Discrete,)
    q_net, q_net_target = policy_attribute("q_net"), policy_attribute("q_net_target")
    num_timesteps: int
    learning_starts: int

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        is_warm_up = self.num_timesteps < self.learning_starts
        return self._sample_epsilon_greedy_actions(1.0 if is_warm_up else self.exploration_rate)

    def _update_target_network(self, tau: float = 1.0) -> None:
        """Apply a Polyak update to the target's parameters, and copy the running statistics of batch norm."""
        make_polyak_update(self.q_net_target.named_parameters(), self.q_net.named_parameters())(tau)
        make_polyak_update(list_running_statistics(self.q_net_target), list_running_statistics(self.q_net))(1.0)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
