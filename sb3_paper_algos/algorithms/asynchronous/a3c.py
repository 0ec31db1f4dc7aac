"""Asynchronous advantage actor-critic (Algorithm S3). docs/async.md gives the source of each default."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_paper_algos.algorithms.asynchronous.base import DEFAULT_LEARNING_RATE, AsyncAlgorithm
from sb3_paper_algos.algorithms.asynchronous.networks import compute_mean_and_variance
from sb3_paper_algos.algorithms.asynchronous.policies import A3CCnnPolicy, A3CMultiInputPolicy, A3CPolicy
from sb3_paper_algos.algorithms.asynchronous.rollout import RolloutBatch
from sb3_paper_algos.equations.policy_gradient import (
    actor_critic_losses,
    compute_gaussian_log_prob_and_entropy,
    compute_softmax_log_prob_and_entropy,
)
from sb3_paper_algos.equations.td import td_target
from sb3_paper_algos.observations import Obs
from sb3_paper_algos.settings import (
    LearningRate,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seed,
    UnitFloat,
    checked,
)
from sb3_paper_algos.tracing.live_values import bind_live_scalar
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.traced_function import ExecutionMode

DISCRETE_ENTROPY_WEIGHT, CONTINUOUS_ENTROPY_WEIGHT = 0.01, 1e-4


class A3C(AsyncAlgorithm):
    """Asynchronous advantage actor-critic, for ``Discrete`` and ``Box`` actions (Mnih et al. 2016).

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of these.
    :param env: An env id, an env, or a function that creates an env.
    :param learning_rate: A constant, or a function of the remaining progress (1 to 0). By default it decays from 7e-4
        to 0.
    :param n_workers: The number of CPU processes, each with its own env. A single worker runs in this process, and is
        bitwise reproducible.
    :param n_steps: The steps of one worker between its updates (t_max). Their gradients are summed.
    :param gamma: The discount factor per step.
    :param max_grad_norm: The limit on the L2 norm of the summed gradient; None disables clipping.
    :param ent_coef: The weight of the entropy bonus. None is 0.01 for discrete actions and 1e-4 for continuous ones.
    :param vf_coef: The weight of the value loss, (R - V)^2.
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

    stored_name = "A3C"
    saved_fields: ClassVar = {"lstm_state": "_lstm_state"}
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": A3CPolicy,
        "CnnPolicy": A3CCnnPolicy,
        "MultiInputPolicy": A3CMultiInputPolicy,
    }
    action_spaces = (spaces.Discrete, spaces.Box)
    is_n_step = True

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
        ent_coef: NonNegativeFloat | None = None,
        vf_coef: NonNegativeFloat = 0.5,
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
        self.ent_coef, self.vf_coef = ent_coef, vf_coef
        self._lstm_state: Any = None  # shape (1, lstm_state_size); the input state of the next step
        if _init_setup_model:
            self._setup_model()

    @traceable()
    def _online_network(self, policy: Any) -> nn.Module:
        return policy.network

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[np.ndarray, Any]:
        """Select actions without advancing the training's random generator.

        :param observation: One observation, or a batch with a leading dimension of n_envs.
        :param state: With an LSTM, the state that the previous call returned; None is the initial state.
        :param episode_start: Shape (n_envs,). True resets that env's LSTM state.
        :param deterministic: Whether to return the most likely actions instead of sampling.
        :returns: The actions, batched like ``observation``, and the state: with an LSTM, a tuple of one array of shape
            (n_envs, lstm_state_size).
        """
        rng = None if deterministic else self.generators["prediction"]
        return self.policy.sample_actions(observation, state, episode_start, rng)

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        if not self._rollout.rewards:
            self._rollout.batch.lstm_state[:] = self._lstm_state  # backpropagation is truncated here
        actions, self._lstm_state = self._local_policy.select_actions(
            self._last_obs, self._lstm_state, self.generators["exploration"]
        )
        return self.policy.to_env_actions(actions), actions

    def _reset_lstm_state(self) -> None:
        self._lstm_state = np.zeros_like(self._rollout.batch.lstm_state)

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._reset_lstm_state()

    def _before_update(self, final_obs: Obs, done: bool) -> None:
        if done:
            self._reset_lstm_state()

    @traceable(live=["vf_coef", "ent_coef"])
    def _losses(self, network: nn.Module, steps: RolloutBatch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        outputs, values = network(steps.obs, steps.lstm_state)
        returns = td_target(steps.reward, steps.discount, values.detach().index_select(0, steps.length))
        if self.policy.is_discrete:
            log_probability, entropy = compute_softmax_log_prob_and_entropy(outputs[:-1], steps.action[:-1])
        else:
            log_probability, entropy = compute_gaussian_log_prob_and_entropy(
                *compute_mean_and_variance(outputs[:-1]), steps.action[:-1]
            )
        terms = (*actor_critic_losses(log_probability, values[:-1], returns), -entropy)
        policy_loss, value_loss, entropy_loss = ((term * steps.valid).sum() for term in terms)
        default_weight = DISCRETE_ENTROPY_WEIGHT if self.policy.is_discrete else CONTINUOUS_ENTROPY_WEIGHT
        vf_coef = bind_live_scalar(lambda: self.vf_coef, self.device)
        ent_coef = bind_live_scalar(lambda: default_weight if self.ent_coef is None else self.ent_coef, self.device)
        loss = policy_loss + vf_coef * value_loss + ent_coef * entropy_loss
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy_loss": entropy_loss}
