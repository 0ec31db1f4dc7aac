"""Uniform experience replay with n-step returns."""

from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_paper_algos.errors import InputError, prefix_errors
from sb3_paper_algos.observations import map_obs
from sb3_paper_algos.replay.stores import NEXT_OBS, OBS, create_store, estimate_transition_bytes, restore_rows
from sb3_paper_algos.settings import PositiveInt, UnitFloat, checked, validate_value
from sb3_paper_algos.stateful import NOT_STORED, Stateful, check_field_names

# Stored name -> attribute.
_COLUMNS = {
    "actions": "actions",
    "rewards": "rewards",
    "dones": "dones",
    "timeouts": "timeouts",
    "sequence_ends": "ends",
}


class Transitions(NamedTuple):
    """A minibatch of transitions, as arrays or tensors.

    :param obs: Shape (batch_size, *obs_shape), or a dict of such arrays, as is ``next_obs``.
    :param action: Shape (batch_size, action_dim).
    :param reward: Shape (batch_size,). The discounted sum over up to ``n_steps`` steps.
    :param discount: Shape (batch_size,). The weight of the value of ``next_obs``: 0 on termination, otherwise gamma to
        the power of the number of summed steps.
    """

    obs: Any
    action: Any
    reward: Any
    discount: Any
    next_obs: Any


class Replay(Stateful, ReplayBuffer):
    """A uniform SB3 replay buffer with n-step returns that stores each image frame once.

    Memory is allocated on first use. The index of a transition is ``row * n_envs + env_index``.

    :param buffer_size: Capacity in transitions, summed over all envs.
    :param observation_space: The observation space of one env. Images must be channel-first.
    :param action_space: The action space of one env.
    :param device: The device of the tensors that ``sample`` returns.
    :param n_envs: Number of parallel envs.
    :param optimize_memory_usage: Accepted for compatibility with SB3. Frames are shared regardless of its value.
    :param handle_timeout_termination: Whether a transition truncated by a time limit still bootstraps.
    :param n_steps: Maximum number of rewards summed in a sample. The sum stops early at the end of an episode, at a
        discontinuity and at the newest transition.
    :param gamma: Discount factor per step.
    :param compress: Whether to compress images losslessly. It is effective for screens with a static background.
    :raises InputError: If a setting is invalid.
    """

    stored_name: ClassVar[str] = "Replay"
    saved_fields: ClassVar = {
        "n_envs": "n_envs",
        "observation_space": "observation_space",
        "action_space": "action_space",
        "capacity": "buffer_size",
        "position": "pos",
        "is_full": "full",
        "has_discontinuity": "_broken",
        "generator": "rng",
        "columns": "_filled_columns",
        "observation_stores": "_store_states",
    }
    transient_attributes = (
        *("obs_shape", "action_dim", "device", "optimize_memory_usage", "handle_timeout_termination"),
        *("n_steps", "gamma", "compress", "_is_dict", "_spaces", "_batch_buffer"),
        *("stores", *_COLUMNS.values()),  # saved through the two properties, without their empty rows
    )
    _batch_buffer: Transitions | None = None

    @checked
    def __init__(
        self,
        buffer_size: PositiveInt,
        observation_space: Any,
        action_space: Any,
        device: th.device | str = "auto",
        n_envs: PositiveInt = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: PositiveInt = 1,
        gamma: UnitFloat = 0.99,
        compress: bool = False,
    ) -> None:
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = n_steps
        self.gamma = gamma
        self.compress = compress
        self.rng = np.random.default_rng(np.random.randint(2**31))
        self._is_dict = isinstance(observation_space, spaces.Dict)
        self._spaces = dict(observation_space) if self._is_dict else {"": observation_space}
        self._broken = True
        self._batch_buffer = None

    @cached_property
    def stores(self) -> dict[str, Any]:
        """The observation store for each key of a ``Dict`` space. Any other space has the single key ""."""
        sizes = self.buffer_size, self.n_envs
        return {key: create_store(space, *sizes, self.compress) for key, space in self._spaces.items()}

    def __getattr__(self, name: str) -> Any:
        """Allocate a column on first use. ``ends`` is True where the next row does not continue the sequence."""
        if name in _COLUMNS.values():
            dtype = {"actions": self._maybe_cast_dtype(self.action_space.dtype), "ends": bool}.get(name, np.float32)
            width = (self.action_dim,) if name == "actions" else ()
            return vars(self).setdefault(name, np.zeros((self.buffer_size, self.n_envs, *width), dtype))
        if name in ("observations", "next_observations") and all(hasattr(s, "sides") for s in self.stores.values()):
            side = OBS if name == "observations" else NEXT_OBS
            return self._select_obs_structure({key: store.sides[side] for key, store in self.stores.items()})
        raise AttributeError(name)

    def _select_obs_structure(self, obs_by_key: dict[str, Any]) -> Any:
        return obs_by_key if self._is_dict else obs_by_key[""]

    def estimate_bytes(self, transitions: int, stack_size: int) -> int:
        """Estimate the memory usage of the buffer.

        :param transitions: Number of transitions added. It is capped at the capacity.
        :param stack_size: Number of steps stacked in an image observation.
        :return: The size in bytes.
        """
        observation_bytes = sum(
            estimate_transition_bytes(space, stack_size, self.compress) for space in self._spaces.values()
        )
        return min(transitions, self.buffer_size * self.n_envs) * (observation_bytes + 8 * self.action_dim + 13)

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict]
    ) -> None:
        """Store one transition for each env, overwriting the oldest row if the buffer is full.

        :param obs: Shape (n_envs, *obs_shape), or a dict of such arrays.
        :param next_obs: Same structure as ``obs``. At the end of an episode, the terminal observation.
        :param action: Shape (n_envs, action_dim), or (n_envs,) for discrete actions.
        :param reward: Shape (n_envs,).
        :param done: Shape (n_envs,). True on termination and on truncation.
        :param infos: One dict for each env. The key "TimeLimit.truncated" marks truncation.
        """
        row = self.pos
        for key, store in self.stores.items():
            store.add(row, *((obs[key], next_obs[key]) if self._is_dict else (obs, next_obs)))
        self.actions[row] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        if self.handle_timeout_termination:
            self.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        if not self._broken:
            self.ends[row - 1] = self.dones[row - 1]
        self.ends[row], self._broken = True, False
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def mark_discontinuity(self) -> None:
        """Declare that the next transition does not follow the last one, so that no n-step return spans both."""
        self._broken = True

    def reset(self) -> None:
        """Remove all transitions and free the stored observations."""
        super().reset()
        self.mark_discontinuity()
        vars(self).pop("stores", None)

    def sample_indices(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample transition indices uniformly, with replacement.

        :param count: Number of indices.
        :param rng: The random generator to draw from.
        :return: An int64 array of shape (count,).
        """
        return (rng.random(count) * (self.size() * self.n_envs)).astype(np.int64)

    def get_latest_indices(self, count: int) -> np.ndarray:
        """Return the indices of the newest transitions, newest first.

        :param count: Number of indices. They repeat if fewer transitions are stored.
        :return: An array of shape (count,).
        """
        stored_count = self.size() * self.n_envs
        return (self.pos * self.n_envs - 1 - np.arange(count)) % stored_count

    def gather_transitions(self, indices: np.ndarray, normalizer: VecNormalize | None = None) -> Transitions:
        """Return the n-step transitions that start at ``indices``.

        :param indices: Shape (batch_size,).
        :param normalizer: If given, it normalizes the observations and rewards.
        :return: NumPy arrays that the next call may overwrite.
        :raises InputError: If the buffer is empty.
        """
        if not self.size():
            raise InputError("cannot sample: the replay buffer is empty")
        batch_buffer = self._batch_buffer
        if batch_buffer is None or len(batch_buffer.reward) != len(indices):
            batch_buffer = self._batch_buffer = self._allocate_batch(len(indices))
        if self.n_steps == 1:
            last_indices, discount = indices, np.float32(self.gamma)
            self.rewards.take(indices, None, batch_buffer.reward, "clip")
            if normalizer is not None:
                batch_buffer.reward[:] = normalizer.normalize_reward(batch_buffer.reward)
        else:
            last_indices, batch_buffer.reward[:], discount = self._compute_n_step_returns(indices, normalizer)
        np.multiply(self.dones.take(last_indices) <= self.timeouts.take(last_indices), discount, batch_buffer.discount)
        self.actions.reshape(-1, self.action_dim).take(indices, 0, batch_buffer.action, "clip")
        for key, store in self.stores.items():
            store.gather_observations(OBS, indices, batch_buffer.obs[key] if self._is_dict else batch_buffer.obs)
            store.gather_observations(
                NEXT_OBS, last_indices, batch_buffer.next_obs[key] if self._is_dict else batch_buffer.next_obs
            )
        if normalizer is not None and normalizer.norm_obs:
            return batch_buffer._replace(
                obs=normalizer.normalize_obs(batch_buffer.obs), next_obs=normalizer.normalize_obs(batch_buffer.next_obs)
            )
        return batch_buffer

    def get_observations(self, indices: np.ndarray, side: int) -> Any:
        """Return unnormalized observations in newly allocated arrays.

        :param indices: Shape (batch_size,).
        :param side: ``OBS`` or ``NEXT_OBS``, from ``sb3_paper_algos.replay.stores``.
        :return: Shape (batch_size, *obs_shape), or a dict of such arrays.
        """
        obs_by_key = {key: store.allocate_batch(len(indices)) for key, store in self.stores.items()}
        for key, store in self.stores.items():
            store.gather_observations(side, indices, obs_by_key[key])
        return self._select_obs_structure(obs_by_key)

    def _allocate_batch(self, count: int) -> Transitions:
        obs, next_obs = (
            self._select_obs_structure({k: store.allocate_batch(count) for k, store in self.stores.items()})
            for _ in range(2)
        )
        action = np.empty((count, self.action_dim), self.actions.dtype)
        return Transitions(obs, action, np.empty(count, np.float32), np.empty(count, np.float32), next_obs)

    def _compute_n_step_returns(self, indices: np.ndarray, normalizer: VecNormalize | None) -> tuple[Any, Any, Any]:
        """Return the index of each window's last step, its discounted reward sum, and ``gamma ** step_count``."""
        offsets = np.arange(self.n_steps)
        window = (indices[:, None] + offsets * self.n_envs) % self.rewards.size
        ends = self.ends.take(window)
        ends[:, -1] = True
        last_offsets = ends.argmax(axis=1)
        rewards = self._normalize_reward(self.rewards.take(window), normalizer)
        returns = (rewards * (offsets <= last_offsets[:, None]) * self.gamma**offsets).sum(axis=1)
        return (
            window[np.arange(len(indices)), last_offsets],
            returns,
            (self.gamma ** (last_offsets + 1)).astype(np.float32),
        )

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Sample a minibatch uniformly, with replacement.

        :param batch_size: Number of transitions.
        :param env: If given, it normalizes the observations and rewards.
        :return: SB3's ``ReplayBufferSamples`` or ``DictReplayBufferSamples`` on ``device``. Rewards and dones have
            shape (batch_size, 1), as do the discounts, which are None if ``n_steps`` is 1.
        :raises InputError: If the buffer is empty.
        """
        batch = self.gather_transitions(self.sample_indices(batch_size, self.rng), env)

        def convert_column(column: Any) -> Any:
            return map_obs(
                column, lambda array: self.to_torch(array[:, None] if array.ndim == 1 else array).contiguous()
            )

        samples_class: Any = DictReplayBufferSamples if self._is_dict else ReplayBufferSamples
        terminal = ((batch.discount == 0) & (self.gamma > 0)).astype(np.float32)
        discounts = convert_column(batch.discount) if self.n_steps > 1 else None
        return samples_class(
            *map(convert_column, (batch.obs, batch.action, batch.next_obs, terminal, batch.reward)), discounts
        )

    @property
    def _filled_columns(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, attribute)[: self.size()] for name, attribute in _COLUMNS.items()}

    @_filled_columns.setter
    def _filled_columns(self, columns: dict[str, np.ndarray]) -> None:
        for name, attribute in _COLUMNS.items():
            vars(self).pop(attribute, None)  # `__getattr__` reallocates it with the stored capacity
            setattr(self, attribute, restore_rows(columns[name], like=getattr(self, attribute)))

    @property
    def _store_states(self) -> dict[str, Any]:
        return {key: store.capture_rows(self.size()) for key, store in self.stores.items()}

    @_store_states.setter
    def _store_states(self, states: dict[str, Any]) -> None:
        vars(self).pop("stores", None)
        for key, store in self.stores.items():
            store.restore_state(states[key])

    def validate_state(self, state: Any) -> None:
        """Check a stored state without changing the buffer. Its capacity may differ from ``buffer_size``.

        :param state: A state returned by ``capture_state``.
        :raises InputError: If ``n_envs`` or a space differs from this buffer's, or the state is inconsistent.
        """
        super().validate_state(state)
        for name in ("n_envs", "observation_space", "action_space"):
            if state[name] not in (NOT_STORED, getattr(self, name)):
                raise InputError(f"replay buffer mismatch: stored {name}={state[name]}, expected {getattr(self, name)}")
        capacity = validate_value("buffer_size", state["capacity"], PositiveInt)
        row_count = capacity if state["is_full"] else state["position"]
        check_field_names(state["columns"], _COLUMNS)
        if not 0 <= state["position"] < capacity or {len(column) for column in state["columns"].values()} != {
            row_count
        }:
            raise InputError(f"the stored replay's columns do not match position={state['position']}, {capacity=}")
        check_field_names(state["observation_stores"], self.stores)
        for key, store in self.stores.items():
            with prefix_errors(f"observation store {key!r}"):
                store.validate_state(state["observation_stores"][key])
