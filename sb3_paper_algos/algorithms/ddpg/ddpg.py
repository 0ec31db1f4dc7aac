"""DDPG (Lillicrap et al. 2016). docs/ddpg2016.md lists the source of each default."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import FloatSchedule

from sb3_paper_algos.algorithms.ddpg.policies import (
    BatchNormSetting,
    CnnPolicy,
    DDPGPolicy,
    DecayedParameters,
    DecayForm,
    MlpPolicy,
    MultiInputPolicy,
)
from sb3_paper_algos.base.off_policy import TrainFrequency
from sb3_paper_algos.base.replay_algorithm import GradientSteps, ReplayAlgorithm
from sb3_paper_algos.base.setting_descriptors import applied_by, fixed_setting, policy_attribute, validated_option
from sb3_paper_algos.equations.td import td_target
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.exploration.noise import OUNoise
from sb3_paper_algos.observations import Obs
from sb3_paper_algos.optim.gradient_step import apply_gradient_step
from sb3_paper_algos.optim.target_update import list_running_statistics, make_polyak_update
from sb3_paper_algos.replay.buffer import Transitions
from sb3_paper_algos.settings import (
    LearningRate,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PositiveUnitFloat,
    Seed,
    UnitFloat,
    checked,
)
from sb3_paper_algos.tracing.module_modes import set_module_mode, use_batch_statistics
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.traced_function import EagerCallback, ExecutionMode

ACTOR_LEARNING_RATE, CRITIC_LEARNING_RATE = 1e-4, 1e-3
_DECAY_SETTINGS = ("critic_weight_decay", "decay_form", "decayed_parameters")
_POLICY_SETTINGS = ("batch_norm", "batch_norm_momentum", *_DECAY_SETTINGS, "target_networks")


class DDPG2016(ReplayAlgorithm):
    """Deep Deterministic Policy Gradient (Lillicrap et al. 2016). SB3's keywords keep their meaning.

    The defaults are the paper's for state features; the ``pixels`` preset has those for images. Env steps are summed
    over all envs unless stated otherwise.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of ``policy_aliases``.
    :param env: A Gymnasium env, an SB3 ``VecEnv`` or an env id, with bounded ``Box`` actions.
    :param learning_rate: If given, the learning rate of both networks, as in SB3. It may be a function of the remaining
        progress, which falls from 1 to 0.
    :param buffer_size: The replay buffer's capacity in transitions, summed over all envs.
    :param learning_starts: Env steps of uniformly random actions. Updates also wait until one batch is stored.
    :param batch_size: Transitions per update.
    :param tau: The Polyak coefficient of the target update that follows every gradient update.
    :param gamma: The discount factor per env step.
    :param train_freq: Steps per env between ``train`` calls, or a tuple such as ``(2, "episode")``.
    :param gradient_steps: Updates per ``train`` call; -1 makes one per collected transition.
    :param action_noise: "ou" for the paper's Ornstein-Uhlenbeck noise, an SB3 ``ActionNoise``, or None. It is added to
        actions scaled to [-1, 1].
    :param replay_buffer_class: An SB3 buffer class such as ``HerReplayBuffer``; None uses this package's buffer.
    :param replay_buffer_kwargs: Keywords for the replay buffer's constructor.
    :param optimize_memory_usage: Passed to ``replay_buffer_class``. The default buffer ignores it.
    :param n_steps: Env steps of rewards in each TD target.
    :param tensorboard_log: The TensorBoard log directory; None disables it.
    :param policy_kwargs: Keywords for the policy; see :class:`DDPGPolicy`.
    :param verbose: 0 prints nothing, 1 prints training logs, 2 adds debug messages.
    :param seed: The seed of the model, the envs and the global generators; None does not seed them.
    :param device: The torch device; "auto" selects CUDA if it is available.
    :param _init_setup_model: Whether to build the networks now. Only ``load`` passes False.
    :param actor_learning_rate: Overrides ``learning_rate`` for the actor. If both are None, it is 1e-4.
    :param critic_learning_rate: Overrides ``learning_rate`` for the critic. If both are None, it is 1e-3.
    :param critic_weight_decay: The critic's L2 weight decay coefficient.
    :param decay_form: "decoupled" shrinks the weights directly, scaled by the learning rate; "coupled" adds the decay
        to the gradient.
    :param decayed_parameters: The critic's parameters that decay: "all", "weights" (matrices and kernels), or
        "hidden_weights" (those except the output layer's).
    :param ou_theta: The noise's mean reversion rate per unit of time.
    :param ou_sigma: The noise's scale, in scaled action units per square root of time.
    :param ou_dt: The noise's time increment per env step. ``ou_theta * ou_dt`` must be below 2.
    :param batch_norm: Whether to use batch normalization; "renorm" selects sb3-contrib's batch renormalization.
    :param batch_norm_momentum: The weight of each batch in the running statistics.
    :param target_statistics: The statistics of the target networks' batch norm: those of the batch ("batch"), or
        running statistics that are Polyak-averaged ("soft") or copied ("copy"). Without target networks, the running
        statistics are used.
    :param target_networks: False computes targets with the online networks (the paper's ablation).
    :param stats_window_size: Episodes in the logged mean return and length.
    :param update_route: "auto" traces updates and acting unless they call user code, "recorded" traces user code too,
        and "eager" traces nothing.
    :raises SettingError: If a setting is unknown, out of range, or conflicts with another.
    :raises SpaceError: If the env's spaces are not supported.
    """

    stored_name = "DDPG2016"
    transient_attributes = ("critic_lr_schedule",)
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    action_spaces = (spaces.Box,)
    conflicting_settings: ClassVar = {"learning_rate": ("actor_learning_rate", "critic_learning_rate")}
    policy: DDPGPolicy
    action_noise: Any
    actor, actor_target = policy_attribute("actor"), policy_attribute("actor_target")
    critic, critic_target = policy_attribute("critic"), policy_attribute("critic_target")
    actor_learning_rate, critic_learning_rate = applied_by("_setup_lr_schedule"), applied_by("_setup_lr_schedule")
    critic_weight_decay, decay_form = applied_by("_apply_decay"), applied_by("_apply_decay")
    ou_theta, ou_sigma, ou_dt = (applied_by("_apply_noise_settings") for _ in range(3))
    target_statistics = validated_option()
    batch_norm_momentum = applied_by("_apply_batch_norm_momentum")
    batch_norm, decayed_parameters, target_networks = (fixed_setting() for _ in range(3))

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: LearningRate | None = None,
        buffer_size: PositiveInt = 1_000_000,
        learning_starts: NonNegativeInt = 0,
        batch_size: PositiveInt = 64,
        tau: PositiveUnitFloat = 0.001,
        gamma: UnitFloat = 0.99,
        train_freq: TrainFrequency = 1,
        gradient_steps: GradientSteps = 1,
        action_noise: ActionNoise | Literal["ou"] | None = "ou",
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: PositiveInt = 1,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: NonNegativeInt = 0,
        seed: Seed | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        actor_learning_rate: LearningRate | None = None,
        critic_learning_rate: LearningRate | None = None,
        critic_weight_decay: NonNegativeFloat = 0.01,
        decay_form: DecayForm = "decoupled",
        decayed_parameters: DecayedParameters = "hidden_weights",
        ou_theta: NonNegativeFloat = 0.15,
        ou_sigma: NonNegativeFloat = 0.2,
        ou_dt: PositiveFloat = 1.0,
        batch_norm: BatchNormSetting = True,
        batch_norm_momentum: PositiveUnitFloat = 0.1,
        target_statistics: Literal["batch", "soft", "copy"] = "batch",
        target_networks: bool = True,
        stats_window_size: PositiveInt = 100,
        update_route: ExecutionMode = "auto",
    ) -> None:
        self._init_from_arguments(locals())
        self.actor_learning_rate, self.critic_learning_rate = actor_learning_rate, critic_learning_rate
        self.critic_weight_decay, self.decayed_parameters = critic_weight_decay, decayed_parameters
        self.decay_form = decay_form
        self.ou_theta, self.ou_sigma, self.ou_dt = ou_theta, ou_sigma, ou_dt
        self.batch_norm, self.batch_norm_momentum = batch_norm, batch_norm_momentum
        self.target_statistics, self.target_networks = target_statistics, target_networks
        self.update_route = update_route
        if _init_setup_model:
            self._setup_model()

    def _setup_lr_schedule(self) -> None:
        def select_schedule(*rates: Any) -> FloatSchedule:
            return FloatSchedule(next(rate for rate in rates if rate is not None))

        self.lr_schedule = select_schedule(self.actor_learning_rate, self.learning_rate, ACTOR_LEARNING_RATE)
        self.critic_lr_schedule = select_schedule(self.critic_learning_rate, self.learning_rate, CRITIC_LEARNING_RATE)

    def _apply_learning_rate(self) -> None:
        if self.learning_rate is not None:  # as in SB3, learning_rate applies to both networks
            self.actor_learning_rate = self.critic_learning_rate = None
        self._setup_lr_schedule()

    def _apply_decay(self) -> None:
        self.policy.set_weight_decay(self.critic_weight_decay, self.decay_form)

    def _apply_batch_norm_momentum(self) -> None:
        for layer in self.policy.modules():
            if "momentum" in vars(layer):
                layer.momentum = self.batch_norm_momentum

    def _apply_noise_settings(self) -> None:
        if self.ou_theta * self.ou_dt >= 2:
            raise SettingError(
                f"ou_theta * ou_dt must be < 2 for the noise to be stable, got {self.ou_theta} * {self.ou_dt}"
            )
        if isinstance(noise := self.action_noise, OUNoise) and noise.rng is self.generators["exploration"]:
            noise.theta, noise.sigma, noise.dt = self.ou_theta, self.ou_sigma, self.ou_dt

    def _setup_policy(self) -> None:
        self._apply_noise_settings()
        self._build_policy(**{name: getattr(self, name) for name in _POLICY_SETTINGS})
        for group in self.critic.optimizer.param_groups:
            group["lr"] = self.critic_lr_schedule(1)
        self._setup_noise()

    def _setup_noise(self) -> None:
        """Create one independent noise process per env."""
        noise, shape = self.action_noise, (self.n_envs, *self.policy.action_space.shape)
        if noise == "ou":
            noise = self.action_noise = OUNoise(
                shape, self.ou_theta, self.ou_sigma, self.ou_dt, self.generators["exploration"]
            )
        if isinstance(noise, OUNoise):
            noise.state = noise.state if noise.state.shape == shape else np.zeros(shape)
        elif noise is not None and getattr(noise, "n_envs", 1) != self.n_envs:
            self.action_noise = VectorizedActionNoise(getattr(noise, "base_noise", noise), self.n_envs)

    def get_attributes(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Replace the default noise with "ou", so that ``load`` rebuilds it from the ``ou_`` settings."""
        attributes = super().get_attributes(*args, **kwargs)
        is_default = getattr(self.action_noise, "rng", None) is self.generators["exploration"]
        return attributes | {"action_noise": "ou"} if is_default else attributes

    # Acting

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < self.learning_starts:
            shape = (self.n_envs, *self.policy.action_space.shape)
            scaled_actions = self.generators["exploration"].uniform(-1, 1, shape).astype(np.float32)
        else:
            scaled_actions = self.policy.compute_scaled_actions(self._last_obs)
        if self.action_noise is not None:
            scaled_actions = np.minimum(np.maximum(scaled_actions + self.action_noise(), -1), 1)
        return self.policy.unscale_action(scaled_actions), scaled_actions

    def _remember(
        self, obs: Obs, next_obs: Obs, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        super()._remember(obs, next_obs, actions, rewards, dones, infos)
        if self.action_noise is not None and True in dones.tolist():
            self.action_noise.reset(*([np.flatnonzero(dones)] if self.n_envs > 1 else []))

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        self._setup_noise()
        if self.action_noise is not None:
            self.action_noise.reset()

    # Learning

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self.replay_buffer.full or self.replay_buffer.size() * self.n_envs >= batch_size:
            super().train(gradient_steps, batch_size)

    @traceable()
    def _td_target(self, batch: Transitions) -> th.Tensor:
        """Return the regression targets of Q(s, a), with shape (batch_size,)."""
        uses_batch_statistics = self.target_statistics == "batch" and self.target_networks
        targets = th.nn.ModuleList([self.actor_target, self.critic_target])
        with use_batch_statistics(targets) if uses_batch_statistics else set_module_mode(targets, training=False):
            (next_value,) = self.critic_target(batch.next_obs, self.actor_target(batch.next_obs))
        return td_target(batch.reward, batch.discount, next_value.view(-1))

    @traceable(live=["tau"])
    def _update(self, batch: Transitions, run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
        """Apply Algorithm 1. Each network updates its running statistics once, in the forward pass of its own loss."""
        with th.no_grad():
            target = self._td_target(batch)
        with set_module_mode(self.critic, training=True):
            (value,) = self.critic(batch.obs, batch.action)
        critic_loss = th.nn.functional.mse_loss(value.view(-1), target)
        apply_gradient_step(critic_loss, self.critic.optimizer, run_eagerly)

        with set_module_mode(self.actor, training=True), set_module_mode(self.critic, training=False):
            actor_loss = -self.critic.q1_forward(batch.obs, self.actor(batch.obs)).mean()
        apply_gradient_step(actor_loss, self.actor.optimizer, run_eagerly)

        if self.target_networks:
            online, targets = (
                th.nn.ModuleList([self.actor, self.critic]),
                th.nn.ModuleList([self.actor_target, self.critic_target]),
            )
            update_target_weights = make_polyak_update(targets.named_parameters(), online.named_parameters())
            run_eagerly(lambda: update_target_weights(self.tau))
            if self.target_statistics != "batch":
                update_target_statistics = make_polyak_update(
                    list_running_statistics(targets), list_running_statistics(online)
                )
                run_eagerly(lambda: update_target_statistics(self.tau if self.target_statistics == "soft" else 1.0))
        return {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def _set_learning_rates(self) -> None:
        self._set_learning_rate("learning_rate", self.actor.optimizer, self.lr_schedule)
        self._set_learning_rate("critic_learning_rate", self.critic.optimizer, self.critic_lr_schedule)

    # State

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Call :meth:`PaperAlgorithm.set_parameters`, then restore this model's weight decay settings."""
        super().set_parameters(*args, **kwargs)
        self._apply_decay()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer"], []
