"""Gorila DQN (Nair et al. 2015). docs/gorila.md gives the source of each default."""

import math
from operator import attrgetter
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv

from sb3_paper_algos.algorithms.dqn.dqn import DQN2015
from sb3_paper_algos.algorithms.gorila.coordinator import RayCoordinator, check_worker_memory
from sb3_paper_algos.algorithms.gorila.parameter_client import LocalParameterServer
from sb3_paper_algos.algorithms.gorila.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_paper_algos.algorithms.gorila.remote_replay import RemoteReplay
from sb3_paper_algos.base.normalizer_checks import check_worker_normalizers
from sb3_paper_algos.base.setting_descriptors import applied_by
from sb3_paper_algos.distributed.learner import Learner
from sb3_paper_algos.distributed.outlier_filter import LossOutlierFilter
from sb3_paper_algos.distributed.worker_group import WorkerSupervisor
from sb3_paper_algos.distributed.worker_model import WorkerTopology
from sb3_paper_algos.equations.td import LossName
from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.exploration.schedules import compute_linear_decay
from sb3_paper_algos.observations import Obs
from sb3_paper_algos.optim.optimizers import FusedOptimizer
from sb3_paper_algos.optim.target_update import list_running_statistics
from sb3_paper_algos.replay.buffer import Transitions
from sb3_paper_algos.settings import (
    LearningRate,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seed,
    UnitFloat,
    checked,
    get_init_parameters,
)
from sb3_paper_algos.tracing.traced_function import ExecutionMode


def _learner_attribute(name: str) -> Any:
    return property(attrgetter(f"learner.{name}"), lambda model, value: setattr(model.learner, name, value))


class Gorila(DQN2015):
    """DQN whose learners only compute gradients, which a sharded parameter server applies.

    A single bundle with no ``ray_address`` runs in this process, needs no Ray, and is bitwise reproducible.

    :param policy: "MlpPolicy", "CnnPolicy", "MultiInputPolicy", or a subclass of one of these.
    :param env: An env id, an env, or a function that creates an env.
    :param learning_rate: A constant, or a function of the remaining progress (1 to 0).
    :param buffer_size: The capacity of each actor's replay buffer, in steps.
    :param learning_starts: The steps that a replay buffer must hold before it is sampled.
    :param batch_size: The transitions in each gradient's batch.
    :param gamma: The discount factor per step.
    :param train_freq: The steps of an actor for every ``gradient_steps`` gradients.
    :param gradient_steps: The gradients for every ``train_freq`` steps.
    :param n_steps: The length of the n-step return, in steps.
    :param n_workers: The number of bundles: processes that each hold an actor, its replay buffer and a learner.
    :param n_actors: The number of actors; None is ``n_workers``. If it differs from ``n_learners``, or with
        ``replay="global"``, every actor, replay buffer and learner has its own process.
    :param n_learners: The number of learners; None is ``n_workers``.
    :param n_shards: The number of parameter server processes, on Ray.
    :param replay: Whether a learner samples from its own actors' buffers ("local"), or from all ("global").
    :param target_interval_updates: The server updates between two updates of the target network.
    :param exploration_initial_eps: Epsilon before the first server update.
    :param exploration_final_eps: Epsilon after ``exploration_updates``.
    :param exploration_updates: The server updates over which epsilon decays linearly.
    :param max_delay_updates: A shard drops a gradient if it has made more updates than this since the learner pulled
        its weights. None is ten per learner.
    :param outlier_stds: A learner drops a gradient whose loss exceeds its running mean by this many standard
        deviations. None disables the filter.
    :param outlier_window_updates: The horizon of that mean, in gradients of one learner.
    :param loss: The loss of the TD error, "squared" or "huber".
    :param max_grad_norm: The limit on the L2 norm of the batch's mean gradient; None disables clipping.
    :param held_out_states: The number of states on which the mean maximum Q-value is logged; 0 disables it.
    :param held_out_interval_steps: The steps between two evaluations of those states.
    :param worker_cpus: The CPUs that each bundle, actor and learner requests from Ray.
    :param worker_gpus: The GPUs that each requests. If it is positive, the worker runs on the GPU that Ray assigns.
    :param ray_address: The cluster to join. With None, this process's existing connection is used, or else a private
        Ray instance is started. It is never saved.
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

    stored_name = "Gorila"
    saved_fields: ClassVar = {
        "server_update_count": "server_update_count",
        "target_update_count": "target_update_count",
        "gradient_count": "gradient_count",
        "outlier_count": "outlier_count",
        "stale_gradient_count": "stale_gradient_count",
        "outlier_filter": "outlier_filter",
    }
    transient_attributes = (
        *("learner", "supervisor", "ray_address"),
        # The settings of DQN2015 that Gorila fixes or replaces.
        *("exploration_fraction", "exploration_steps", "exploration_starts", "experience_replay", "loss_reduction"),
        *("target_network", "target_update_interval", "target_update_unit"),
    )
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    conflicting_settings: ClassVar = {}
    checkpoint_only = ("outlier_filter",)
    applies_own_gradients = False
    supports_workers = True
    gradient_count, outlier_count = _learner_attribute("gradient_count"), _learner_attribute("outlier_count")
    outlier_filter = _learner_attribute("outlier_filter")
    outlier_stds, outlier_window_updates = applied_by("_apply_outlier_settings"), applied_by("_apply_outlier_settings")

    @checked
    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: LearningRate = 1e-2,
        *,
        buffer_size: PositiveInt = 1_000_000,
        learning_starts: NonNegativeInt = 50_000,
        batch_size: PositiveInt = 32,
        gamma: UnitFloat = 0.99,
        train_freq: PositiveInt | tuple[PositiveInt, Literal["step"]] | TrainFreq = 1,
        gradient_steps: PositiveInt = 1,
        n_steps: PositiveInt = 1,
        n_workers: PositiveInt = 100,
        n_actors: PositiveInt | None = None,
        n_learners: PositiveInt | None = None,
        n_shards: PositiveInt = 31,
        replay: Literal["local", "global"] = "local",
        target_interval_updates: PositiveInt = 60_000,
        exploration_initial_eps: UnitFloat = 1.0,
        exploration_final_eps: UnitFloat = 0.1,
        exploration_updates: NonNegativeInt = 1_000_000,
        max_delay_updates: NonNegativeInt | None = None,
        outlier_stds: PositiveFloat | None = 3.0,
        outlier_window_updates: PositiveInt = 1000,
        loss: LossName = "squared",
        max_grad_norm: PositiveFloat | None = None,
        held_out_states: NonNegativeInt = 500,
        held_out_interval_steps: PositiveInt = 10_000,
        worker_cpus: PositiveFloat = 1.0,
        worker_gpus: NonNegativeFloat = 0.0,
        ray_address: str | None = None,
        update_route: ExecutionMode = "auto",
        stats_window_size: PositiveInt = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: NonNegativeInt = 0,
        seed: Seed | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        dqn_settings = {name: value for name, value in locals().items() if name in get_init_parameters(DQN2015)}
        dqn_settings.update(target_update_unit="updates", _init_setup_model=False)
        super().__init__(**dqn_settings)
        self.n_workers, self.n_actors, self.n_learners = n_workers, n_actors, n_learners
        self.n_shards, self.replay, self.target_interval_updates = n_shards, replay, target_interval_updates
        self.exploration_updates, self.max_delay_updates = exploration_updates, max_delay_updates
        self.outlier_stds, self.outlier_window_updates = outlier_stds, outlier_window_updates
        self.worker_cpus, self.worker_gpus, self.ray_address = worker_cpus, worker_gpus, ray_address
        self.exploration_rate = exploration_initial_eps
        self.server_update_count = self.target_update_count = 0
        self.stale_gradient_count = 0.0  # the mean over the shards, each of which drops gradients independently
        self.learner, self.supervisor = Learner(LocalParameterServer(self)), WorkerSupervisor(self, RayCoordinator)
        if _init_setup_model:
            self._setup_model()

    def _setup_policy(self) -> None:
        super()._setup_policy()
        self._check_workers()
        self.outlier_filter = LossOutlierFilter(self.outlier_stds, self.outlier_window_updates)

    def _apply_outlier_settings(self) -> None:
        self.outlier_filter.stds, self.outlier_filter.window = self.outlier_stds, self.outlier_window_updates

    def _check_workers(self) -> None:
        optimizer = self.policy.optimizer
        if not isinstance(optimizer, FusedOptimizer):
            name = type(optimizer).__name__
            raise SettingError(f"the shards can run only sb3_paper_algos.AdaGrad, RMSProp and Adam, not {name}")
        if list_running_statistics(self.policy):
            raise SettingError("Gorila does not support batch norm: the server does not hold its running statistics")
        if not self.uses_worker_processes:
            return
        groups = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if groups != [list(map(id, self.q_net.parameters()))]:
            raise SettingError("the shards need an optimizer with one group that holds all of q_net's parameters")
        if self.n_envs > 1:
            raise SettingError(f"Gorila copies a single env to each actor: use n_workers, not n_envs={self.n_envs}")
        if self._vec_normalize_env is not None:
            raise SettingError("VecNormalize is unsupported on Ray: statistics are not synchronized; use n_workers=1")
        check_worker_normalizers(self.env)

    @property
    def topology(self) -> WorkerTopology:
        """The numbers of actors and learners, and whether they are bundled."""
        return WorkerTopology.from_settings(vars(self))

    @property
    def uses_worker_processes(self) -> bool:
        """Whether ``learn`` runs on Ray."""
        return self.topology.process_count > 1 or self.ray_address is not None

    # The algorithm of one bundle (Algorithm 1)

    def set_server_update_count(self, update_count: int) -> None:
        """Update epsilon and the target network. Called after ``q_net`` has received the server's weights.

        :param update_count: The number of updates that the server has applied.
        """
        self.server_update_count = self._n_updates = update_count
        self.exploration_rate = self._compute_scheduled_epsilon()
        interval_count = update_count // self.target_interval_updates  # a learner rarely sees an exact multiple
        if interval_count > self.target_update_count:
            self._update_target_network()
        self.target_update_count = interval_count  # decreases if the interval was raised

    def _compute_scheduled_epsilon(self) -> float:
        initial, final = self.exploration_initial_eps, self.exploration_final_eps
        return compute_linear_decay(self.server_update_count, initial, final, 0, self.exploration_updates)

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        return self._sample_epsilon_greedy_actions(self.exploration_rate)

    def _store_step(
        self, actions: np.ndarray, new_obs: Obs, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        super()._store_step(actions, new_obs, rewards, dones, infos)
        if dones[0]:
            self.learner.pull_weights()

    def _sample_batch(self, batch_size: int) -> Transitions:
        if isinstance(self.replay_buffer, RemoteReplay):
            return self.replay_buffer.sample(batch_size, self.generators["replay"])
        return super()._sample_batch(batch_size)

    def _run_update(self, method: str, sample: Transitions) -> dict[str, th.Tensor]:
        self.learner.pull_weights()
        losses = super()._run_update(method, sample)
        if math.isfinite(loss := losses["loss"].item()):
            self.learner.push_gradients(loss)
        return losses

    def _after_update(self) -> None:
        self._n_updates = self.server_update_count  # a dropped gradient is not an update

    def dump_logs(self) -> None:
        """Write the logged values, including the fractions of gradients dropped as outliers and as stale."""
        self.logger.record("train/n_updates", self.server_update_count, exclude="tensorboard")
        if self.gradient_count:
            pushed_count = max(self.gradient_count - self.outlier_count, 1)
            self.logger.record("train/outlier_rate", self.outlier_count / self.gradient_count)
            self.logger.record("train/stale_rate", self.stale_gradient_count / pushed_count)
        super().dump_logs()

    # SB3's interface, which on Ray delegates to the supervisor

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, *args: Any, **kwargs: Any) -> RolloutReturn:
        """As in SB3. On Ray, it processes the workers' reports instead of stepping ``env``."""
        if self.uses_worker_processes:
            return self.supervisor.collect_rollouts(callback, kwargs.get("log_interval"))
        return super().collect_rollouts(env, callback, *args, **kwargs)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Compute and push ``gradient_steps`` gradients of ``batch_size`` transitions. On Ray, only workers do this."""
        if not self.uses_worker_processes:
            super().train(gradient_steps, batch_size)

    def check_memory(self, total_timesteps: int) -> None:
        """Raise ``InputError`` if the processes and replay buffers for ``total_timesteps`` steps exceed the memory."""
        if self.uses_worker_processes:
            return check_worker_memory(self, total_timesteps)
        super().check_memory(total_timesteps)

    def get_parameters(self) -> dict[str, dict]:
        """Return the state dicts by name. During ``learn`` on Ray, it first pulls the shards' state."""
        if self.supervisor.group is not None:
            self.supervisor.group.pull_weights()
        return super().get_parameters()

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """As in SB3.

        :raises SettingError: During ``learn`` on Ray, when the shards hold the weights.
        """
        if self.supervisor.group is not None:
            raise SettingError("the shards hold the weights during `learn`; call `set_parameters` before or after it")
        super().set_parameters(*args, **kwargs)

    def checkpoint_workers(self) -> None:
        """Make each replay buffer in another process write its checkpoint under ``checkpoint_directory``."""
        if self.supervisor.group is not None:
            self.supervisor.group.checkpoint_replays()

    def get_settings(self) -> dict[str, Any]:
        """Return every constructor keyword with its value, including ``ray_address``."""
        return super().get_settings() | {"ray_address": self.ray_address}
