"""DQN (Mnih et al. 2015) and two variants. docs/dqn2015.md lists the source of each default."""

from typing import Any, ClassVar, Literal

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy

from sb3_paper_algos.algorithms.dqn.held_out import HeldOutStates
from sb3_paper_algos.algorithms.dqn.policies import CnnPolicy, CnnPolicy2013, DQNPolicy, MlpPolicy, MultiInputPolicy
from sb3_paper_algos.base.off_policy import TrainFrequency
from sb3_paper_algos.base.q_learning import QLearningMixin
from sb3_paper_algos.base.replay_algorithm import GradientSteps, ReplayAlgorithm
from sb3_paper_algos.base.setting_descriptors import applied_by, fixed_setting, validated_option
from sb3_paper_algos.equations.td import (
    LossName,
    double_q_target,
    gather_action_values,
    q_learning_target,
    summed_td_loss,
)
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.exploration.schedules import compute_linear_decay, has_crossed_multiple
from sb3_paper_algos.optim.gradient_step import apply_gradient_step
from sb3_paper_algos.replay.buffer import Replay, Transitions
from sb3_paper_algos.settings import (
    LearningRate,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PositiveUnitFloat,
    Seed,
    UnitFloat,
    checked,
)
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.traced_function import EagerCallback, ExecutionMode


class DQN2015(QLearningMixin, ReplayAlgorithm):
    """Deep Q-network (Mnih et al. 2015). The defaults follow the paper and DeepMind's code, and are meant for Atari.

    SB3's keywords keep their meaning. Env steps are summed over all envs unless stated otherwise.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of ``policy_aliases``.
    :param env: A Gymnasium env, an SB3 ``VecEnv`` or an env id, with ``Discrete`` actions.
    :param learning_rate: The learning rate, or a function of the remaining progress, which falls from 1 to 0.
    :param buffer_size: The replay buffer's capacity in transitions, summed over all envs.
    :param learning_starts: Env steps of uniformly random actions before the first update.
    :param batch_size: Transitions per update.
    :param tau: The Polyak coefficient of a target update; 1 copies the weights.
    :param gamma: The discount factor per env step.
    :param train_freq: Steps per env between ``train`` calls, or a tuple such as ``(2, "episode")``.
    :param gradient_steps: Updates per ``train`` call; -1 makes one per collected transition.
    :param replay_buffer_class: An SB3 buffer class such as ``HerReplayBuffer``; None uses this package's buffer.
    :param replay_buffer_kwargs: Keywords for the replay buffer's constructor.
    :param optimize_memory_usage: Passed to ``replay_buffer_class``. The default buffer ignores it.
    :param n_steps: Env steps of rewards in each TD target.
    :param target_update_interval: The interval between target updates, in ``target_update_unit``.
    :param exploration_fraction: If given, epsilon decays over this fraction of ``total_timesteps``, as in SB3, instead
        of over ``exploration_steps``.
    :param exploration_initial_eps: The initial probability of a random action.
    :param exploration_final_eps: The final probability of a random action.
    :param max_grad_norm: The limit on the norm of the batch's mean gradient, as in SB3; None disables clipping.
    :param stats_window_size: Episodes in the logged mean return and length.
    :param tensorboard_log: The TensorBoard log directory; None disables it.
    :param policy_kwargs: Keywords for the policy; see :class:`DQNPolicy`.
    :param verbose: 0 prints nothing, 1 prints training logs, 2 adds debug messages.
    :param seed: The seed of the model, the envs and the global generators; None does not seed them.
    :param device: The torch device; "auto" selects CUDA if it is available.
    :param _init_setup_model: Whether to build the networks now. Only ``load`` passes False.
    :param exploration_steps: Env steps over which epsilon decays linearly.
    :param exploration_starts: The env step at which the decay starts. None uses ``learning_starts``, as DeepMind's code
        does; the paper uses 0.
    :param target_update_unit: "steps" counts env steps, as DeepMind's code does; "updates" counts gradient updates, as
        the paper's table does.
    :param target_network: False computes targets with the online network (the paper's ablation).
    :param experience_replay: False trains on the latest transitions instead of a random sample (the paper's ablation).
    :param loss: "huber" clips the gradient of the TD error to [-1, 1]; "squared" does not.
    :param loss_reduction: "sum" or "mean" over the batch. The default RMSProp constants assume "sum".
    :param held_out_states: The number of states, sampled once after ``learning_starts``, whose mean maximum Q is
        logged; 0 disables it.
    :param held_out_interval_steps: Env steps between two measurements of that mean.
    :param update_route: "auto" traces updates and acting unless they call user code, "recorded" traces user code too,
        and "eager" traces nothing.
    :raises SettingError: If a setting is unknown, out of range, or conflicts with another.
    :raises SpaceError: If the env's spaces are not supported.
    """

    stored_name = "DQN2015"
    saved_fields: ClassVar = {
        "exploration_rate": "exploration_rate",
        "exploration_horizon": "_exploration_horizon",
        "target_update_counter": "_target_update_counter",
        "held_out_states": "held_out_set",
    }
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    conflicting_settings: ClassVar = {
        "exploration_steps": ("exploration_fraction",),
        "exploration_fraction": ("exploration_steps", "exploration_starts"),
    }
    checkpoint_only: ClassVar[tuple[str, ...]] = ("held_out_set",)
    applies_own_gradients: ClassVar[bool] = True
    policy: DQNPolicy
    target_network = fixed_setting()
    target_update_unit, loss, loss_reduction = (validated_option() for _ in range(3))
    exploration_steps, exploration_starts = applied_by("_use_step_schedule"), applied_by("_use_step_schedule")

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: LearningRate = 2.5e-4,
        buffer_size: PositiveInt = 1_000_000,
        learning_starts: NonNegativeInt = 50_000,
        batch_size: PositiveInt = 32,
        tau: PositiveUnitFloat = 1.0,
        gamma: UnitFloat = 0.99,
        train_freq: TrainFrequency = 4,
        gradient_steps: GradientSteps = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: PositiveInt = 1,
        target_update_interval: PositiveInt = 10_000,
        exploration_fraction: UnitFloat | None = None,
        exploration_initial_eps: UnitFloat = 1.0,
        exploration_final_eps: UnitFloat = 0.1,
        max_grad_norm: PositiveFloat | None = None,
        stats_window_size: PositiveInt = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: NonNegativeInt = 0,
        seed: Seed | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        exploration_steps: NonNegativeInt = 1_000_000,
        exploration_starts: NonNegativeInt | None = None,
        target_update_unit: Literal["steps", "updates"] = "steps",
        target_network: bool = True,
        experience_replay: bool = True,
        loss: LossName = "huber",
        loss_reduction: Literal["sum", "mean"] = "sum",
        held_out_states: NonNegativeInt = 500,
        held_out_interval_steps: PositiveInt = 10_000,
        update_route: ExecutionMode = "auto",
    ) -> None:
        self._init_from_arguments(locals())
        self.exploration_fraction, self.max_grad_norm = exploration_fraction, max_grad_norm
        self.exploration_initial_eps, self.exploration_final_eps = exploration_initial_eps, exploration_final_eps
        self.exploration_steps, self.exploration_starts = exploration_steps, exploration_starts
        self.target_update_interval, self.target_update_unit = target_update_interval, target_update_unit
        self.target_network, self.experience_replay = target_network, experience_replay
        self.loss, self.loss_reduction = loss, loss_reduction
        self.held_out_states, self.held_out_interval_steps = held_out_states, held_out_interval_steps
        self.update_route = update_route
        self.exploration_rate = 0.0
        self._exploration_horizon = 0
        self._target_update_counter = 0  # as in SB3, `learn` does not reset it
        if _init_setup_model:
            self._setup_model()

    def _setup_policy(self) -> None:
        if not self.experience_replay and not issubclass(self.replay_buffer_class or Replay, Replay):
            raise SettingError(
                f"experience_replay=False needs the default replay_buffer_class, got {self.replay_buffer_class}"
            )
        self._build_policy(**({} if self.target_network else {"target_network": False}))
        self.held_out_set = HeldOutStates()

    # Acting

    def _use_step_schedule(self) -> None:
        self.exploration_fraction = None

    def _compute_scheduled_epsilon(self) -> float:
        start = self.learning_starts if self.exploration_starts is None else self.exploration_starts
        duration: float = self.exploration_steps
        if self.exploration_fraction is not None:
            start, duration = 0, self.exploration_fraction * self._exploration_horizon
        return compute_linear_decay(
            self.num_timesteps, self.exploration_initial_eps, self.exploration_final_eps, start, duration
        )

    def _on_learn_start(self) -> None:
        # A checkpoint restores the horizon, so extending a resumed run does not rescale the epsilon schedule.
        self._exploration_horizon = self._total_timesteps
        self.exploration_rate = self._compute_scheduled_epsilon()

    def _on_step(self) -> None:
        self.exploration_rate = self._compute_scheduled_epsilon()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self.target_update_unit == "steps":
            self._advance_target_update_counter(self.n_envs)
        if self.held_out_states and self.num_timesteps > self.learning_starts:
            self._log_held_out_q()

    # Learning

    @traceable()
    def _td_target(self, batch: Transitions) -> th.Tensor:
        """Return the regression targets of Q(s, a), with shape (batch_size,)."""
        return q_learning_target(batch.reward, batch.discount, self.q_net_target(batch.next_obs))

    @traceable(live=["max_grad_norm"])
    def _update(self, batch: Transitions, run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
        with th.no_grad(), set_module_mode(self.q_net, training=False):
            target = self._td_target(batch)
        with set_module_mode(self.q_net, training=True):
            value = gather_action_values(self.q_net(batch.obs), batch.action.long())
        loss_sum = summed_td_loss(value, target, self.loss)
        mean_loss = loss_sum / len(value)
        objective, scale = (loss_sum, len(value)) if self.loss_reduction == "sum" else (mean_loss, 1)
        apply_gradient_step(
            objective,
            self.policy.optimizer,
            run_eagerly,
            max_norm=lambda: self.max_grad_norm and self.max_grad_norm * scale,
            step_enabled=self.applies_own_gradients,
        )
        return {"loss": mean_loss}

    def _sample_batch(self, batch_size: int) -> Transitions:
        if self.experience_replay:
            return super()._sample_batch(batch_size)
        return self.replay_buffer.gather_transitions(
            self.replay_buffer.get_latest_indices(batch_size), self._replay_normalizer
        )

    def _set_learning_rates(self) -> None:
        self._set_learning_rate("learning_rate", self.policy.optimizer, self.lr_schedule)

    def _after_update(self) -> None:
        if self.target_update_unit == "updates":
            self._advance_target_update_counter(1)

    def _advance_target_update_counter(self, increment: int) -> None:
        self._target_update_counter += increment
        is_due = has_crossed_multiple(self._target_update_counter, increment, self.target_update_interval)
        if self.target_network and is_due:
            self._update_target_network(self.tau)

    def _log_held_out_q(self) -> None:
        is_first_call = self.held_out_set.obs is None
        if is_first_call and not self.held_out_set.sample_states(
            self.replay_buffer, self.held_out_states, self.generators["diagnostics"]
        ):
            return
        if is_first_call or has_crossed_multiple(self.num_timesteps, self.n_envs, self.held_out_interval_steps):
            for key, network in (("held_out_q", self.q_net), ("held_out_q_target", self.q_net_target)):
                self.logger.record(
                    f"train/{key}", self.held_out_set.compute_mean_max_q(network, self._replay_normalizer)
                )


class DoubleDQN(DQN2015):
    """Double DQN (van Hasselt et al. 2016). The online network selects the next action; the target evaluates it.

    The keywords and defaults are those of :class:`DQN2015`.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of ``policy_aliases``.
    :param env: A Gymnasium env, an SB3 ``VecEnv`` or an env id, with ``Discrete`` actions.
    :param learning_rate: The learning rate, or a function of the remaining progress, which falls from 1 to 0.
    :param buffer_size: The replay buffer's capacity in transitions, summed over all envs.
    :param learning_starts: Env steps of uniformly random actions before the first update.
    :param batch_size: Transitions per update.
    :param tau: The Polyak coefficient of a target update; 1 copies the weights.
    :param gamma: The discount factor per env step.
    :param train_freq: Steps per env between ``train`` calls, or a tuple such as ``(2, "episode")``.
    :param gradient_steps: Updates per ``train`` call; -1 makes one per collected transition.
    :param replay_buffer_class: An SB3 buffer class such as ``HerReplayBuffer``; None uses this package's buffer.
    :param replay_buffer_kwargs: Keywords for the replay buffer's constructor.
    :param optimize_memory_usage: Passed to ``replay_buffer_class``. The default buffer ignores it.
    :param n_steps: Env steps of rewards in each TD target.
    :param target_update_interval: The interval between target updates, in ``target_update_unit``.
    :param exploration_fraction: If given, epsilon decays over this fraction of ``total_timesteps``, as in SB3, instead
        of over ``exploration_steps``.
    :param exploration_initial_eps: The initial probability of a random action.
    :param exploration_final_eps: The final probability of a random action.
    :param max_grad_norm: The limit on the norm of the batch's mean gradient, as in SB3; None disables clipping.
    :param stats_window_size: Episodes in the logged mean return and length.
    :param tensorboard_log: The TensorBoard log directory; None disables it.
    :param policy_kwargs: Keywords for the policy; see :class:`DQNPolicy`.
    :param verbose: 0 prints nothing, 1 prints training logs, 2 adds debug messages.
    :param seed: The seed of the model, the envs and the global generators; None does not seed them.
    :param device: The torch device; "auto" selects CUDA if it is available.
    :param _init_setup_model: Whether to build the networks now. Only ``load`` passes False.
    :param exploration_steps: Env steps over which epsilon decays linearly.
    :param exploration_starts: The env step at which the decay starts. None uses ``learning_starts``, as DeepMind's code
        does; the paper uses 0.
    :param target_update_unit: "steps" counts env steps, as DeepMind's code does; "updates" counts gradient updates, as
        the paper's table does.
    :param target_network: False computes targets with the online network (the paper's ablation).
    :param experience_replay: False trains on the latest transitions instead of a random sample (the paper's ablation).
    :param loss: "huber" clips the gradient of the TD error to [-1, 1]; "squared" does not.
    :param loss_reduction: "sum" or "mean" over the batch. The default RMSProp constants assume "sum".
    :param held_out_states: The number of states, sampled once after ``learning_starts``, whose mean maximum Q is
        logged; 0 disables it.
    :param held_out_interval_steps: Env steps between two measurements of that mean.
    :param update_route: "auto" traces updates and acting unless they call user code, "recorded" traces user code too,
        and "eager" traces nothing.
    :raises SettingError: If a setting is unknown, out of range, or conflicts with another.
    :raises SpaceError: If the env's spaces are not supported.
    """

    stored_name = "DoubleDQN"

    @traceable()
    def _td_target(self, batch: Transitions) -> th.Tensor:
        next_q_online, next_q_target = self.q_net(batch.next_obs), self.q_net_target(batch.next_obs)
        return double_q_target(batch.reward, batch.discount, next_q_online, next_q_target)


class DQN2013(DQN2015):
    """Deep Q-network of Mnih et al. 2013: a smaller CNN, no target network, a squared loss, one update per step.

    Settings that the paper does not specify default to those of :class:`DQN2015`.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of ``policy_aliases``.
    :param env: A Gymnasium env, an SB3 ``VecEnv`` or an env id, with ``Discrete`` actions.
    :param learning_rate: The learning rate, or a function of the remaining progress, which falls from 1 to 0.
    :param train_freq: Steps per env between ``train`` calls, or a tuple such as ``(2, "episode")``.
    :param exploration_starts: The env step at which epsilon starts to decay; None uses ``learning_starts``.
    :param target_network: Whether to compute targets with a target network, which the paper does not use.
    :param loss: "huber" clips the gradient of the TD error to [-1, 1]; "squared" does not.
    :param settings: Any other keyword of :class:`DQN2015`, with the same default.
    :raises SettingError: If a setting is unknown, out of range, or conflicts with another.
    :raises SpaceError: If the env's spaces are not supported.
    """

    stored_name = "DQN2013"
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = DQN2015.policy_aliases | {"CnnPolicy": CnnPolicy2013}

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: LearningRate = 2.5e-4,
        *,
        train_freq: TrainFrequency = 1,
        exploration_starts: NonNegativeInt | None = 0,
        target_network: bool = False,
        loss: LossName = "squared",
        **settings: Any,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            train_freq=train_freq,
            exploration_starts=exploration_starts,
            target_network=target_network,
            loss=loss,
            **settings,
        )
