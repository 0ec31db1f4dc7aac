"""The base class of algorithms that train on minibatches from a replay buffer."""

import inspect
import math
import warnings
from typing import Annotated, Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import TrainFrequencyUnit
from stable_baselines3.her import HerReplayBuffer

from sb3_paper_algos.base.off_policy import CollectingAlgorithm
from sb3_paper_algos.base.setting_descriptors import applied_by
from sb3_paper_algos.envs.vec_env import get_stack_size
from sb3_paper_algos.errors import InputError, SettingError, TrustError, prefix_errors
from sb3_paper_algos.observations import Obs, copy_obs, get_obs_leaves, map_obs
from sb3_paper_algos.replay.buffer import Replay, Transitions
from sb3_paper_algos.serialization import archive
from sb3_paper_algos.serialization.object_state import get_missed
from sb3_paper_algos.serialization.run_components import select_replay_state
from sb3_paper_algos.settings import Range, check_setting_names
from sb3_paper_algos.stateful import check_field_names, get_stored_name
from sb3_paper_algos.system_resources import check_memory
from sb3_paper_algos.tracing.inference import bind_device_inputs
from sb3_paper_algos.tracing.traced_function import EagerCallback, TracedFunction

GradientSteps = Annotated[int, Range(-1)]  # -1 is one update for each transition collected
_PLAIN_SAMPLE = Replay.sample


def _get_layout(batch: Transitions) -> list[tuple]:
    return [(array.shape, array.dtype) for field in batch for array in get_obs_leaves(field)]


class ReplayAlgorithm(CollectingAlgorithm):
    """An algorithm with a replay buffer. A subclass implements ``_update`` in plain torch, and this class traces it."""

    stored_name = "ReplayAlgorithm"
    transient_attributes: ClassVar[tuple[str, ...]] = ("_traced_updates",)
    random_streams = ("exploration", "prediction", "replay", "diagnostics")
    replay_buffer: Any
    n_steps = applied_by("_apply_n_steps")
    _traced_updates: dict[str, tuple[Transitions, TracedFunction]]

    def _update(self, batch: Transitions, run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
        """Apply one gradient update for ``batch``, and return the scalar losses to log, keyed by name."""
        raise NotImplementedError

    def _set_learning_rates(self) -> None:
        raise NotImplementedError

    def _after_update(self) -> None:
        """Called after every update, outside the trace."""

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self._convert_train_freq()
        self.set_random_seed(self.seed)
        self._setup_policy()
        self._traced_updates = {}
        if self.n_envs > 1 and self.train_freq.unit is TrainFrequencyUnit.EPISODE:
            raise SettingError(f"train_freq in episodes needs a single env, got n_envs={self.n_envs}")
        if self.batch_size < 2 and any(hasattr(layer, "momentum") for layer in self.policy.modules()):
            raise SettingError(f"batch_size={self.batch_size} is invalid with batch norm; expected batch_size >= 2")
        self.policy.set_training_mode(False)
        if self.replay_buffer is None and self.env is not None:
            self._setup_replay()

    def _setup_policy(self) -> None:
        raise NotImplementedError

    def _setup_replay(self) -> None:
        cls = self.replay_buffer_class or Replay
        keywords = {"device": self.device, "n_envs": self.n_envs, "optimize_memory_usage": self.optimize_memory_usage}
        if issubclass(cls, HerReplayBuffer):
            keywords["env"] = self.env
        uses_n_step_returns = self.n_steps > 1 or issubclass(cls, Replay | NStepReplayBuffer)
        if "n_steps" in inspect.signature(cls).parameters and uses_n_step_returns:
            keywords |= {"n_steps": self.n_steps, "gamma": self.gamma}
        elif self.n_steps > 1:
            raise SettingError(f"n_steps={self.n_steps} is invalid: {cls.__name__} does not compute n-step returns")
        with prefix_errors("replay_buffer_kwargs"):
            check_setting_names(cls, self.replay_buffer_kwargs)
            keywords |= self.replay_buffer_kwargs
            self.replay_buffer = cls(self.buffer_size, self.observation_space, self.action_space, **keywords)  # type: ignore[arg-type]

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        if self.replay_buffer is None:
            self._setup_replay()
        elif isinstance(self.replay_buffer, HerReplayBuffer):
            self.replay_buffer.env = self.env

    def _on_env_reset(self) -> None:
        if isinstance(self.replay_buffer, Replay):
            self.replay_buffer.mark_discontinuity()
        elif isinstance(self.replay_buffer, HerReplayBuffer) and self.replay_buffer.size():
            with warnings.catch_warnings(action="ignore"):  # SB3's warning is meant for a loaded buffer
                self.replay_buffer.truncate_last_trajectory()
        elif getattr(self.replay_buffer, "optimize_memory_usage", False) and self.replay_buffer.size():
            self.replay_buffer.dones[self.replay_buffer.pos - 1] = True  # its next observation will be overwritten

    def check_memory(self, total_timesteps: int) -> None:
        replay = self.replay_buffer
        if isinstance(replay, Replay):
            step_count, stack_size = replay.size() * replay.n_envs, get_stack_size(self.env)  # type: ignore[arg-type]
            required_bytes = replay.estimate_bytes(step_count + total_timesteps, stack_size) - replay.estimate_bytes(
                step_count, stack_size
            )
            check_memory(
                required_bytes,
                f"a replay buffer of {min(self.buffer_size, step_count + total_timesteps):,} steps",
                "lower buffer_size",
            )

    def _apply_n_steps(self) -> None:
        if hasattr(self.replay_buffer, "n_steps"):
            self.replay_buffer.n_steps = self.n_steps
        elif self.replay_buffer is not None:
            raise SettingError(f"n_steps={self.n_steps} is invalid: {type(self.replay_buffer).__name__} has no n_steps")

    def _explain_missing_updates(self) -> str:
        if self.num_timesteps <= self.learning_starts:
            return f"learning_starts is {self.learning_starts:,}. Lower it, or let `make` choose the settings"
        return f"batch_size is {self.batch_size} and gradient_steps is {self.gradient_steps}"

    def _remember(
        self, obs: Obs, next_obs: Obs, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]
    ) -> None:
        if isinstance(obs, dict):  # SB3's buffers reshape the dict's arrays in place
            obs, next_obs = dict(obs), dict(next_obs)
        self.replay_buffer.add(obs, next_obs, actions, rewards, dones, infos)

    def _sample_batch(self, batch_size: int) -> Transitions:
        replay = self.replay_buffer
        if hasattr(replay, "gamma"):  # a buffer that computes n-step returns
            replay.gamma = self.replay_buffer_kwargs.get("gamma", self.gamma)
        if getattr(replay.sample, "__func__", None) is _PLAIN_SAMPLE:
            return replay.gather_transitions(
                replay.sample_indices(batch_size, self.generators["replay"]), self._replay_normalizer
            )
        samples = replay.sample(batch_size, env=self._replay_normalizer)
        gamma = self.gamma if getattr(samples, "discounts", None) is None else samples.discounts
        discount = ((1 - samples.dones) * gamma).float().view(-1)
        fields = (
            samples.observations,
            samples.actions,
            samples.rewards.float().view(-1),
            discount,
            samples.next_observations,
        )
        return Transitions(*(map_obs(field, lambda tensor: tensor.cpu().numpy()) for field in fields))

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Apply gradient updates, and log their mean losses.

        :param gradient_steps: The number of updates.
        :param batch_size: Transitions per update.
        :raises DivergenceError: If a loss is NaN or infinite.
        """
        self._set_learning_rates()
        loss_sums: dict[str, float] = {}
        for _ in range(gradient_steps):
            for name, tensor in self._run_update("_update", self._sample_batch(batch_size)).items():
                loss = tensor.item()
                if not math.isfinite(loss):
                    raise self._make_divergence_error(f"{name}={loss} in update {self._n_updates + 1}")
                loss_sums[name] = loss_sums.get(name, 0.0) + loss
            self._n_updates += 1
            self._after_update()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, total in loss_sums.items():
            self.logger.record(f"train/{name}", total / gradient_steps)

    def _run_update(self, method: str, sample: Transitions) -> dict[str, th.Tensor]:
        """Call the update named ``method`` on ``sample`` through its ``TracedFunction``."""
        batch, traced_function = self._traced_updates.get(method, (sample, None))
        if traced_function is None or (sample is not batch and _get_layout(sample) != _get_layout(batch)):

            def update(run_eagerly: EagerCallback) -> dict[str, th.Tensor]:
                with th.enable_grad():  # the trace keeps references to the arrays of `sample`
                    return getattr(self, method)(bind_device_inputs(self.device, sample, run_eagerly), run_eagerly)

            traced_function = TracedFunction(update, self, method)
            self._traced_updates[method] = sample, traced_function
        elif sample is not batch:
            for batch_buffer, field in zip(batch, sample, strict=True):
                copy_obs(batch_buffer, field)
        return traced_function(self.update_route)

    def save_replay_buffer(self, path: archive.PathOrStream) -> None:
        """Write the replay buffer atomically and without pickle.

        :param path: A file path or a writable binary stream. A path without a suffix gets ``.pkl``, as in SB3.
        """
        state = select_replay_state(self.replay_buffer).capture()
        if unsaved_names := get_missed(state):
            warnings.warn(f"The replay file does not hold {', '.join(unsaved_names)}.", stacklevel=2)
        content = archive.Archive(get_stored_name(type(self.replay_buffer)), {"replay": state})
        archive.write_archive(path, content, suffix=".pkl")

    def load_replay_buffer(
        self, path: archive.PathOrStream, truncate_last_traj: bool = True, trust: bool = False
    ) -> None:
        """Replace the contents of the replay buffer with those of a file.

        :param path: A file path or a readable binary stream.
        :param truncate_last_traj: Whether to end the last stored episode of a ``HerReplayBuffer``, as in SB3.
        :param trust: Whether to open a pickle, such as a buffer that SB3 saved. Unpickling runs code from the file.
        :raises TrustError: If the file is a pickle and ``trust`` is False.
        :raises InputError: If the file holds another buffer class, or does not match the model's envs.
        """
        path = archive.resolve_archive_path(path, ".pkl")
        if not archive.is_archive(path):
            if not trust:
                raise TrustError(
                    f"{path} is corrupt or a pickled replay buffer, and unpickling runs code from the file"
                )
            return super().load_replay_buffer(path, truncate_last_traj)
        stored = archive.read_archive(path, trust)
        if self.replay_buffer is None:
            self._setup_replay()
        if stored.content != (expected := get_stored_name(type(self.replay_buffer))):
            raise InputError(f"{path} holds a {stored.content}, not a {expected}")
        with prefix_errors(path):
            check_field_names(stored.data, ["replay"])
            select_replay_state(self.replay_buffer).prepare(stored.data["replay"], trust)()
        if truncate_last_traj or isinstance(self.replay_buffer, Replay):
            self._on_env_reset()
