"""The steps that one worker collects between two updates."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from sb3_paper_algos.equations.returns import discounted_returns
from sb3_paper_algos.observations import allocate_like, copy_obs, map_obs
from sb3_paper_algos.stateful import Stateful, check_field_names


class RolloutBatch(NamedTuple):
    """A rollout of n steps, padded to t_max so that every update has the same shapes. The field names are stored."""

    obs: Any  # (t_max + 1, ...); row n is the final observation
    action: Any  # (t_max + 1, action_dim); row n is the next action, for Sarsa
    reward: Any  # (t_max,); for n-step methods, the discounted sum from each step on
    discount: Any  # (t_max,); the weight of the bootstrap value in the target
    valid: Any  # (t_max,); 1 for the n collected steps, 0 for padding
    length: Any  # (1,); n
    lstm_state: Any  # (1, lstm_state_size); the state before the first step


class RolloutStorage(Stateful):
    """Fills the arrays of ``batch`` in place, since a traced update reads them.

    :param example_obs: A batch of one valid observation, which is the initial padding.
    """

    saved_fields: ClassVar = {"arrays": "_arrays", "rewards": "rewards"}
    transient_attributes = ("batch",)  # saved through `_arrays`

    def __init__(self, t_max: int, example_obs: Any, example_action: np.ndarray, lstm_state_size: int) -> None:
        padding = map_obs(example_obs, lambda array: array.repeat(t_max + 1, axis=0))
        obs = allocate_like(padding)
        copy_obs(obs, padding)
        action = example_action.reshape(1, -1).repeat(t_max + 1, axis=0)
        reward, discount, valid = np.zeros((3, t_max), np.float32)
        lstm_state = np.zeros((1, lstm_state_size), np.float32)
        self.batch = RolloutBatch(obs, action, reward, discount, valid, np.zeros(1, np.int64), lstm_state)
        self.rewards: list[float] = []

    def add_step(self, obs: Any, action: np.ndarray, reward: float) -> None:
        row = len(self.rewards)
        copy_obs(self.batch.obs, obs, slice(row, row + 1))
        self.batch.action[row] = action.reshape(-1)
        self.rewards.append(reward)

    def finalize_batch(self, final_obs: Any, is_terminal: bool, gamma: float, is_n_step: bool) -> None:
        """Complete ``batch`` for the update. The next ``add_step`` starts a new rollout."""
        batch, length = self.batch, len(self.rewards)
        copy_obs(batch.obs, final_obs, slice(length, length + 1))
        if is_n_step:
            batch.reward[:length] = discounted_returns(self.rewards, gamma)
            batch.discount[:length] = [0.0 if is_terminal else gamma ** (length - step) for step in range(length)]
        else:
            batch.reward[:length] = self.rewards
            batch.discount[:length] = [gamma] * (length - 1) + [0.0 if is_terminal else gamma]
        batch.valid[:length], batch.valid[length:], batch.length[0] = 1, 0, length
        self.rewards = []

    @property
    def _arrays(self) -> dict[str, Any]:
        return self.batch._asdict()

    @_arrays.setter
    def _arrays(self, arrays: dict[str, Any]) -> None:
        for name, array in self._arrays.items():
            copy_obs(array, arrays[name])

    def validate_state(self, state: Any) -> None:
        super().validate_state(state)
        check_field_names(state["arrays"], RolloutBatch._fields)
