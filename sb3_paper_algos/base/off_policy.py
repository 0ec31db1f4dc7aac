"""The collection loop that replaces the one in SB3's ``OffPolicyAlgorithm``."""

import math
import warnings
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_paper_algos.base.algorithm import PaperAlgorithm, validate_device
from sb3_paper_algos.base.setting_descriptors import applied_by
from sb3_paper_algos.errors import DivergenceError, InputError
from sb3_paper_algos.observations import Obs, copy_obs, map_obs
from sb3_paper_algos.serialization.baseline import get_baseline
from sb3_paper_algos.serialization.model_file import get_fields
from sb3_paper_algos.settings import NonNegativeInt, PositiveInt, get_init_parameters, validate_value
from sb3_paper_algos.stateful import get_extra_attributes, is_plain_data
from sb3_paper_algos.tracing.traced_function import ExecutionMode

TrainFrequency = PositiveInt | TrainFreq | tuple[PositiveInt, Literal["step", "episode"]]


class CollectingAlgorithm(PaperAlgorithm, OffPolicyAlgorithm):
    """An algorithm that alternates between stepping its envs and ``train``.

    The loop keeps SB3's order of operations and callback locals. Unlike SB3's, it stores the step at which a callback
    stops training, so that a later ``learn`` call continues from the env's current observation.
    """

    stored_name = "CollectingAlgorithm"
    transient_attributes: ClassVar[tuple[str, ...]] = (
        "learn_scope",
        "_shows_progress",
        "is_memory_checked",
        "_replay_normalizer",
    )
    update_route: ExecutionMode = applied_by("_apply_update_route")
    learning_rate = applied_by("_apply_learning_rate")
    train_freq = applied_by("_convert_train_freq")
    is_memory_checked = False
    _replay_normalizer: VecNormalize | None = None

    def _init_from_arguments(self, arguments: dict[str, Any], **fixed: Any) -> None:
        """Call SB3's constructor with its keywords from ``arguments``, the ``locals()`` of a subclass's constructor."""
        keywords = {name: arguments[name] for name in get_init_parameters(OffPolicyAlgorithm) if name in arguments}
        keywords["env"] = self._validate_env(arguments["env"])
        keywords["policy"] = self._validate_policy(arguments["policy"])
        keywords["device"] = validate_device(arguments["device"])
        OffPolicyAlgorithm.__init__(self, **keywords | fixed, support_multi_env=True, sde_support=False)
        self.stats_window_size = self._stats_window_size
        self._record_env_factory(arguments["env"])
        self._select_replay_normalizer()

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._select_replay_normalizer()

    def _select_replay_normalizer(self) -> None:
        """Select the ``VecNormalize`` whose raw values are stored, and normalized again when they are sampled.

        If an outer wrapper such as ``VecFrameStack`` changes the observation space, the raw observations do not fit
        the policy. Transitions are then stored as the model receives them, with the statistics of their own step.
        """
        normalizer = self._vec_normalize_env
        has_same_space = normalizer is not None and normalizer.observation_space == self.observation_space
        self._replay_normalizer = normalizer if has_same_space else None

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions for ``self._last_obs`` in two forms: for the env, and for storage."""
        raise NotImplementedError

    def _remember(
        self, obs: Obs, next_obs: Obs, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        """Store one transition per env, with values that ``_replay_normalizer`` has not been applied to.

        Where ``dones`` is True, ``next_obs`` is the terminal observation.
        """
        raise NotImplementedError

    def _on_learn_start(self) -> None:
        """Called after ``learn`` has set ``num_timesteps`` and ``_total_timesteps``."""

    def precheck_memory(self, total_timesteps: int) -> None:
        self.check_memory(total_timesteps)
        self.is_memory_checked = True

    def enter_learn_scope(self, context: AbstractContextManager) -> None:
        self.learn_scope.enter_context(context)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """Clamp the progress at 0: a rollout can exceed the total, which would make a linear schedule negative."""
        self._current_progress_remaining = max(1.0 - num_timesteps / total_timesteps, 0.0)

    def _explain_missing_updates(self) -> str:
        """Return the reason that ``learn`` made no update, as a clause of the warning."""
        raise NotImplementedError

    def _warn_about_exploration(self) -> None:
        """Called when ``learn`` ends, to warn if the exploration schedule is far from its final value."""

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: Any = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train the model. Warns if no update was made, or if most actions were still random at the end.

        :param total_timesteps: Env steps to collect, summed over all envs. The last rollout may exceed it.
        :param callback: An SB3 callback, a list of callbacks, or a function ``(locals, globals) -> bool``.
        :param log_interval: Episodes between log dumps; None disables them.
        :param tb_log_name: The run's name in TensorBoard; None uses the class name.
        :param reset_num_timesteps: Whether to restart the step count and reset the envs. False continues the run.
        :param progress_bar: Whether to show a progress bar.
        :return: The model itself.
        :raises InputError: If the model has no env, or the run's data would exceed the available memory.
        :raises DivergenceError: If a loss, an observation or a reward is NaN or infinite.
        """
        initial_update_count, name = self._n_updates, type(self).__name__
        self._shows_progress = progress_bar
        # Callbacks register cleanups in this scope, which run even if training raises.
        with ExitStack() as self.learn_scope:
            super().learn(
                total_timesteps, callback, log_interval, tb_log_name or name, reset_num_timesteps, progress_bar
            )
        if self.num_timesteps == self._num_timesteps_at_start > 0:  # a `Checkpointer` skipped this call
            return self
        if self._n_updates == initial_update_count:
            reason = f"`learn` ended at step {self.num_timesteps:,}, and {self._explain_missing_updates()}"
            warnings.warn(f"{name} made no update, so it learned nothing: {reason}.", stacklevel=2)
        self._warn_about_exploration()
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise InputError("cannot learn: the model has no env; pass env to `load` or `set_env`")
        total_timesteps = validate_value("total_timesteps", total_timesteps, NonNegativeInt)
        self._apply_update_route()  # the policy may have been replaced
        get_baseline(self)  # record it before a callback or an env reset modifies the model
        if not self.is_memory_checked:
            self.check_memory(total_timesteps)
        if reset_num_timesteps or self._last_obs is None:
            self._on_env_reset()
        # SB3 would reset the noise in every `learn` call, even in the middle of an episode.
        noise, self.action_noise = self.action_noise, None
        try:
            total_and_callback = BaseAlgorithm._setup_learn(
                self, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
        finally:
            self.action_noise = noise
        self._check_finite("observation", self._last_obs)
        self._on_learn_start()
        return total_and_callback

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Step ``env`` and store the transitions, up to the next ``train`` call.

        :param env: The training env.
        :param callback: Called at the start, after each step, and at the end.
        :param train_freq: The rollout's length, in steps per env or in episodes.
        :param replay_buffer: Unused; the model's attribute applies, as for ``action_noise`` and ``learning_starts``.
        :param action_noise: Unused.
        :param learning_starts: Unused.
        :param log_interval: Episodes between log dumps; None disables them.
        :return: The numbers of env steps and episodes collected, and whether training continues.
        """
        callback.on_rollout_start()
        counts_steps = train_freq.unit is TrainFrequencyUnit.STEP
        num_collected_steps = num_collected_episodes = 0
        while (num_collected_steps if counts_steps else num_collected_episodes) < train_freq.frequency:
            actions, buffer_actions = self._act()
            new_obs, rewards, dones, infos = env.step(actions)
            self.num_timesteps += self.n_envs
            num_collected_steps += 1
            callback.update_locals(locals())
            continue_training = callback.on_step()

            self._update_info_buffer(infos, dones)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._store_step(buffer_actions, new_obs, rewards, dones, infos)
            self._on_step()
            for _ in range(sum(dones.tolist())):
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
            if not continue_training:
                return RolloutReturn(num_collected_steps * self.n_envs, num_collected_episodes, False)
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * self.n_envs, num_collected_episodes, True)

    def _store_step(
        self, actions: np.ndarray, new_obs: Obs, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        normalizer = self._replay_normalizer
        if normalizer is None:
            obs, next_obs = self._last_obs, new_obs
        else:
            obs, next_obs, rewards = self._last_original_obs, normalizer.get_original_obs(), normalizer.old_reward
        raw_new_obs = next_obs
        if True in dones.tolist():
            next_obs = self._insert_terminal_observations(next_obs, dones, infos)
            self._check_finite("observation", raw_new_obs)
        self._check_finite("observation", next_obs)
        if not math.isfinite(sum(rewards.tolist())):
            self._check_finite("reward", rewards)
        self._remember(obs, next_obs, actions, rewards, dones, infos)
        self._last_obs, self._last_original_obs = new_obs, raw_new_obs

    def _insert_terminal_observations(self, obs: Obs, dones: np.ndarray, infos: list[dict]) -> Obs:
        """Return a copy of ``obs`` in which the terminal observations from ``infos`` replace those after the reset."""
        obs = map_obs(obs, np.copy)
        for index in np.flatnonzero(dones):
            terminal = infos[index].get("terminal_observation")
            if terminal is None:
                continue
            if self._replay_normalizer is not None:
                terminal = self._replay_normalizer.unnormalize_obs(terminal)
            copy_obs(obs, terminal, index)
        return obs

    def _set_learning_rate(self, name: str, optimizer: th.optim.Optimizer, schedule: Schedule) -> None:
        learning_rate = schedule(self._current_progress_remaining)
        self.logger.record(f"train/{name}", learning_rate)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate

    def _build_policy(self, **extra: Any) -> None:
        super()._build_policy(**extra)
        self._apply_update_route()

    def _apply_update_route(self) -> None:
        self.policy.update_route = validate_value("update_route", vars(self).get("update_route", "auto"), ExecutionMode)

    def _apply_learning_rate(self) -> None:
        self._setup_lr_schedule()

    def get_user_attributes(self) -> set[str]:
        """Return the names of undeclared attributes that a worker can receive: plain data, tensors, callables."""
        excluded = {
            *self._excluded_save_params(),
            *get_fields(type(self)).values(),
            *get_init_parameters(OffPolicyAlgorithm),
        }
        extra = {name: value for name, value in get_extra_attributes(self).items() if name not in excluded}
        return {name for name, value in extra.items() if is_plain_data(value) or th.is_tensor(value) or callable(value)}

    def _check_finite(self, description: str, values: Obs) -> None:
        if isinstance(values, dict):
            for key, leaf in values.items():
                self._check_finite(f"{description} {key!r}", leaf)
        elif values.dtype.kind == "f" and np.count_nonzero(np.isfinite(values)) != values.size:
            raise self._make_divergence_error(f"the env returned a NaN or infinite {description}")

    def _make_divergence_error(self, cause: str) -> DivergenceError:
        return DivergenceError(f"{type(self).__name__} diverged at step {self.num_timesteps}: {cause}")
