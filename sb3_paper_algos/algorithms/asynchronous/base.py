"""The training loop that the four methods share (Mnih et al. 2016, Algorithms 1, S2 and S3)."""

import copy
import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_paper_algos.algorithms.asynchronous.hogwild import HogwildWorkerGroup
from sb3_paper_algos.algorithms.asynchronous.rollout import RolloutBatch, RolloutStorage
from sb3_paper_algos.base.normalizer_checks import check_worker_normalizers
from sb3_paper_algos.base.off_policy import CollectingAlgorithm
from sb3_paper_algos.base.setting_descriptors import fixed_setting
from sb3_paper_algos.distributed.learner import Learner, ParameterStore
from sb3_paper_algos.distributed.worker_group import WorkerSupervisor
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.observations import Obs
from sb3_paper_algos.optim.gradient_step import apply_gradient_step
from sb3_paper_algos.optim.optimizers import FusedOptimizer
from sb3_paper_algos.tracing.inference import bind_device_inputs
from sb3_paper_algos.tracing.module_modes import set_module_mode
from sb3_paper_algos.tracing.traceable import traceable
from sb3_paper_algos.tracing.traced_function import EagerCallback, TracedFunction

DEFAULT_LEARNING_RATE = LinearSchedule(7e-4, 0.0, 1.0)


class AsyncAlgorithm(CollectingAlgorithm):
    """The algorithm of one worker. With ``n_workers > 1``, ``supervisor`` runs a copy of it in each worker process.

    A subclass sets ``is_n_step``, and implements ``_act``, ``_losses`` and ``_online_network``.
    """

    stored_name = "AsyncAlgorithm"
    saved_fields: ClassVar = {
        "target_update_count": "target_update_count",
        "worker_step_count": "_worker_step_count",
        "rollout": "_rollout",
    }
    transient_attributes: ClassVar[tuple[str, ...]] = ("learner", "supervisor", "_traced_update")
    checkpoint_only = ("_rollout",)
    supports_workers = True
    # n-step methods sum rewards along the rollout, and act and learn on a copy of the weights taken at its start.
    is_n_step: ClassVar[bool]
    policy: Any
    n_workers: int
    max_grad_norm: float | None
    n_steps = fixed_setting()

    def _losses(self, network: nn.Module, steps: RolloutBatch) -> tuple[th.Tensor, dict[str, th.Tensor]]:
        """Return the loss to minimize and the terms to log, each summed over the valid steps."""
        raise NotImplementedError

    def _online_network(self, policy: Any) -> nn.Module:
        """Return the network of ``policy`` that the optimizer trains."""
        raise NotImplementedError

    def _before_update(self, final_obs: Obs, done: bool) -> None:
        """Called after the rollout's last step, before the weights change."""

    def _after_update(self) -> None:
        """Called after every update."""

    def _init_workers(self, arguments: dict[str, Any]) -> None:
        """:param arguments: The ``locals()`` of the subclass's constructor."""
        self._init_from_arguments(arguments, learning_starts=0, gradient_steps=0)
        self.n_workers, self.max_grad_norm = arguments["n_workers"], arguments["max_grad_norm"]
        self.update_route = arguments["update_route"]
        # num_timesteps // target_update_interval at the last target update. An array, so that workers can share it.
        self.target_update_count = np.zeros(1, np.int64)
        self._worker_step_count = 0
        self.learner, self.supervisor = Learner(ParameterStore(self)), WorkerSupervisor(self, HogwildWorkerGroup)

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self._convert_train_freq()
        self.set_random_seed(self.seed)
        self._build_policy()
        self.policy.set_training_mode(False)
        self._check_workers()
        self._traced_update = TracedFunction(lambda run_eagerly: self._update(run_eagerly), self, "_update")
        obs = self.policy.to_batch(copy.deepcopy(self.observation_space).sample())[0]
        is_discrete = isinstance(self.action_space, spaces.Discrete)
        action: Any = np.zeros(1, np.int64) if is_discrete else np.zeros(self.action_space.shape, np.float32)
        lstm_state_size = getattr(self._online_network(self.policy), "lstm_state_size", 0)
        self._rollout = RolloutStorage(self.n_steps, obs, action, lstm_state_size)

    def _check_workers(self) -> None:
        name = type(self).__name__
        if self.n_envs > 1:
            raise SettingError(f"{name} copies a single env to each worker: use n_workers, not n_envs={self.n_envs}")
        if any(hasattr(layer, "running_mean") for layer in self.policy.modules()):
            raise SettingError(f"{name} does not support batch norm: it pads each batch to n_steps={self.n_steps}")
        if self.uses_worker_processes:
            check_worker_normalizers(self.env)
            if not isinstance(self.policy.optimizer, FusedOptimizer):
                raise SettingError(
                    f"{type(self.policy.optimizer).__name__} is unsupported with n_workers={self.n_workers}: only "
                    "sb3_paper_algos.RMSProp and Adam can share their statistics among workers"
                )

    @property
    def uses_worker_processes(self) -> bool:
        """Whether ``n_workers > 1``."""
        return self.n_workers > 1

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """As in SB3, but the updates happen during the rollout. With ``n_workers > 1``, it polls the workers."""
        if self.uses_worker_processes:
            return self.supervisor.collect_rollouts(callback, kwargs.get("log_interval"))
        return super().collect_rollouts(env, callback, *args, **kwargs)

    def _on_env_reset(self) -> None:
        self._rollout.rewards = []

    @property
    @traceable()
    def _local_policy(self) -> Any:
        return self.learner.store.policy_copy or self.policy

    def _remember(
        self, obs: Obs, next_obs: Obs, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        if (normalizer := self._replay_normalizer) is not None:
            obs, next_obs = self._last_obs, normalizer.normalize_obs(next_obs)
            rewards = normalizer.normalize_reward(rewards)
        rollout, done = self._rollout, dones.item()
        rollout.add_step(obs, actions, rewards.item())
        self._worker_step_count += 1
        step_count = len(rollout.rewards) if self.is_n_step else self._worker_step_count
        if done or step_count % self.n_steps == 0:
            is_terminal = done and not infos[0].get("TimeLimit.truncated")
            rollout.finalize_batch(next_obs, is_terminal, self.gamma, self.is_n_step)
            self._before_update(next_obs, done)
            self._apply_update()
            self._after_update()

    def _apply_update(self) -> None:
        self._set_learning_rate("learning_rate", self.policy.optimizer, self.lr_schedule)
        length = self._rollout.batch.length.item()
        for name, total in self._traced_update(self.update_route).items():
            mean = total.item() / length
            if not math.isfinite(mean):
                raise self._make_divergence_error(f"its {name} is {mean}")
            self.logger.record(f"train/{name}", mean)
        self._n_updates += 1
        self.learner.pull_weights()

    @traceable(live=["max_grad_norm"])
    def _update(self, run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
        network, optimizer = self._online_network(self._local_policy), self.policy.optimizer
        with th.enable_grad(), set_module_mode(network, training=True):
            loss, logged = self._losses(network, bind_device_inputs(self.device, self._rollout.batch, run_eagerly))
            copies = dict(zip(self._online_network(self.policy).parameters(), network.parameters(), strict=True))
            apply_gradient_step(loss, optimizer, run_eagerly, lambda: self.max_grad_norm, copies, step_enabled=False)
            run_eagerly(self.learner.push_gradients)
        return logged

    def _explain_missing_updates(self) -> str:
        return f"n_steps is {self.n_steps}"

    def dump_logs(self) -> None:
        """Write the logged values, with ``train/n_updates`` summed over all workers."""
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        super().dump_logs()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
