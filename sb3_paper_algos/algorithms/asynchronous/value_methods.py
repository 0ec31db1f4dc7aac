"""Asynchronous one-step Q-learning, one-step Sarsa and n-step Q-learning. docs/async.md gives the defaults' sources."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_paper_algos.algorithms.asynchronous.base import DEFAULT_LEARNING_RATE, AsyncAlgorithm
from sb3_paper_algos.algorithms.asynchronous.policies import QCnnPolicy, QMultiInputPolicy, QPolicy
from sb3_paper_algos.algorithms.asynchronous.rollout import RolloutBatch
from sb3_paper_algos.base.q_learning import QLearningMixin
from sb3_paper_algos.equations.td import gather_action_values, q_learning_target, td_target
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.exploration.greedy import select_epsilon_greedy
from sb3_paper_algos.exploration.schedules import compute_linear_decay
from sb3_paper_algos.observations import Obs, map_obs
from sb3_paper_algos.settings import LearningRate, NonNegativeInt, PositiveFloat, PositiveInt, Seed, UnitFloat, checked
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.traced_function import ExecutionMode


class AsyncQ(QLearningMixin, AsyncAlgorithm):
    """Asynchronous one-step Q-learning, for ``Discrete`` actions (Mnih et al. 2016, Algorithm 1).

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of these.
    :param env: An env id, an env, or a function that creates an env.
    :param learning_rate: A constant, or a function of the remaining progress (1 to 0). By default it decays from 7e-4
        to 0.
    :param n_workers: The number of CPU processes, each with its own env. A single worker runs in this process, and is
        bitwise reproducible.
    :param n_steps: The steps of one worker between its updates (t_max). Their gradients are summed.
    :param gamma: The discount factor per step.
    :param max_grad_norm: The limit on the L2 norm of the summed gradient; None disables clipping.
    :param target_update_interval: The steps, summed over all workers, between two updates of the target network.
    :param final_epsilons: The values from which each worker samples its final epsilon.
    :param final_epsilon_chances: The probability of each of ``final_epsilons``. They must sum to 1.
    :param exploration_initial_eps: Epsilon at step 0.
    :param exploration_steps: The steps, summed over all workers, over which epsilon decays linearly.
    :param epsilon_resample_steps: The steps of one worker after which it resamples its final epsilon.
    :param update_route: "auto" traces updates and acting unless they run user code, "recorded" traces user code too,
        and "eager" disables tracing.
    :param stats_window_size: The number of episodes in the logged means.
    :param tensorboard_log: The directory for TensorBoard logs; None disables them.
    :param policy_kwargs: Keywords for the policy's constructor.
    :param verbose: 0 prints nothing, 1 prints the logs, and 2 also prints debug messages.
    :param seed: The seed of the initial weights, the envs and exploration; None is nondeterministic.
    :param device: The torch device of the model in this process; "auto" selects a GPU if there is one.
    :param _init_setup_model: Whether to build the policy. ``load`` passes False.
    :raises SettingError: If a setting is invalid, or the optimizer, the network or the env is unsupported.
    """

    stored_name = "AsyncQ"
    saved_fields: ClassVar = {"final_epsilon": "final_epsilon", "next_action": "_next_action"}
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": QPolicy,
        "CnnPolicy": QCnnPolicy,
        "MultiInputPolicy": QMultiInputPolicy,
    }
    is_n_step = False

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: LearningRate = DEFAULT_LEARNING_RATE,
        n_workers: PositiveInt = 16,
        n_steps: PositiveInt = 5,
        gamma: UnitFloat = 0.99,
        max_grad_norm: PositiveFloat | None = 40.0,
        target_update_interval: PositiveInt = 10_000,
        final_epsilons: tuple[UnitFloat, ...] = (0.1, 0.01, 0.5),
        final_epsilon_chances: tuple[UnitFloat, ...] = (0.4, 0.3, 0.3),
        exploration_initial_eps: UnitFloat = 1.0,
        exploration_steps: NonNegativeInt = 1_000_000,
        epsilon_resample_steps: PositiveInt = 10_000,
        update_route: ExecutionMode = "auto",
        stats_window_size: PositiveInt = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: NonNegativeInt = 0,
        seed: Seed | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._init_workers(locals())
        self.target_update_interval = target_update_interval
        self.final_epsilons, self.final_epsilon_chances = final_epsilons, final_epsilon_chances
        self.exploration_initial_eps, self.exploration_steps = exploration_initial_eps, exploration_steps
        self.epsilon_resample_steps = epsilon_resample_steps
        self.final_epsilon = min(final_epsilons, default=0.0)  # per worker; a parent process keeps the minimum
        self._next_action: np.ndarray | None = None
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        epsilons, probabilities = self.final_epsilons, self.final_epsilon_chances
        if len(epsilons) != len(probabilities) or abs(sum(probabilities) - 1) > 1e-9:
            raise SettingError(
                "final_epsilon_chances must have one entry for each of final_epsilons, and sum to 1; got "
                f"{probabilities} for {epsilons}"
            )
        super()._setup_model()

    @traceable()
    def _online_network(self, policy: Any) -> nn.Module:
        return policy.q_net

    @property
    def exploration_rate(self) -> float:  # type: ignore[override]
        """The epsilon of this worker at ``num_timesteps``."""
        return compute_linear_decay(
            self.num_timesteps, self.exploration_initial_eps, self.final_epsilon, 0, self.exploration_steps
        )

    def _get_final_epsilon(self) -> float:
        return self.final_epsilon

    def _select_action(self, obs: Obs) -> np.ndarray:
        action_count, rng = int(self.policy.action_space.n), self.generators["exploration"]
        return select_epsilon_greedy(
            lambda: self._local_policy.action_values(obs).tolist(), 1, action_count, self.exploration_rate, rng
        )

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        if self._worker_step_count % self.epsilon_resample_steps == 0:
            rng = self.generators["exploration"]
            self.final_epsilon = rng.choice(self.final_epsilons, p=self.final_epsilon_chances)
        preselected, self._next_action = self._next_action, None
        indices = self._select_action(self._last_obs) if preselected is None else preselected
        return self.policy.indices_to_actions(indices), indices

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._next_action, self._worker_step_count = None, 0

    def _on_learn_start(self) -> None:
        super()._on_learn_start()
        interval_count = self.num_timesteps // self.target_update_interval
        self.target_update_count[0] = min(self.target_update_count[0], interval_count)

    @traceable()
    def _td_target(self, steps: RolloutBatch) -> th.Tensor:
        next_q = self.q_net_target(map_obs(steps.obs, lambda tensor: tensor[1:]))
        return q_learning_target(steps.reward, steps.discount, next_q)

    @traceable()
    def _losses(self, network: nn.Module, steps: RolloutBatch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        with th.no_grad():
            target = self._td_target(steps)
        value = gather_action_values(network(map_obs(steps.obs, lambda tensor: tensor[:-1])), steps.action[:-1])
        error = (target - value) * steps.valid
        loss = (error * error).sum()
        return loss, {"loss": loss}

    def _after_update(self) -> None:
        interval_count = self.num_timesteps // self.target_update_interval  # an update rarely falls on a multiple
        if interval_count > self.target_update_count.item():
            self.target_update_count[0] = interval_count
            self._update_target_network()

    def dump_logs(self) -> None:
        """Write the logged values, including ``rollout/exploration_rate``."""
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        super().dump_logs()


class AsyncSarsa(AsyncQ):
    """Asynchronous one-step Sarsa: y = r + gamma Q'(s', a'), where a' is the next action taken.

    It takes the parameters of :class:`AsyncQ`.
    """

    stored_name = "AsyncSarsa"

    def _before_update(self, final_obs: Obs, done: bool) -> None:
        steps, action = self._rollout.batch, self._select_action(final_obs)
        steps.action[steps.length] = action
        self._next_action = None if done else action  # after a truncation, `action` only serves the target

    @traceable()
    def _td_target(self, steps: RolloutBatch) -> th.Tensor:
        next_q = self.q_net_target(map_obs(steps.obs, lambda tensor: tensor[1:]))
        return td_target(steps.reward, steps.discount, gather_action_values(next_q, steps.action[1:]))


class AsyncNStepQ(AsyncQ):
    """Asynchronous n-step Q-learning (Algorithm S2): each step bootstraps from the rollout's final observation.

    It takes the parameters of :class:`AsyncQ`.
    """

    stored_name = "AsyncNStepQ"
    is_n_step = True

    @traceable()
    def _td_target(self, steps: RolloutBatch) -> th.Tensor:
        final_q = self.q_net_target(map_obs(steps.obs, lambda tensor: tensor.index_select(0, steps.length)))
        return q_learning_target(steps.reward, steps.discount, final_q)
