"""DSR's two experiments, as callbacks that run when training ends and write to the logger's directory."""

import io
import json
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_paper_algos.algorithms.dsr.dsr import DSR
from sb3_paper_algos.envs.maze import Cell, Maze
from sb3_paper_algos.envs.vec_env import get_env_attribute
from sb3_paper_algos.errors import InputError
from sb3_paper_algos.serialization.atomic_files import atomic_write, write_text_atomically
from sb3_paper_algos.settings import PositiveInt, checked
from sb3_paper_algos.stateful import Stateful

RELATIVE_TOLERANCE = 0.1


class _MazeExperiment(Stateful, BaseCallback):
    transient_attributes: ClassVar[tuple[str, ...]] = ("maze", "result")

    def _init_callback(self) -> None:
        self.maze: Any = get_env_attribute(self.training_env, "unwrapped")
        if not isinstance(self.maze, Maze):
            raise InputError(f"{type(self).__name__} needs a PaperMaze env, got {type(self.maze).__name__}")

    def _on_step(self) -> bool:
        return True

    def _write_result(self, name: str, result: dict[str, Any]) -> None:
        self.result = result
        if self.logger.dir:
            write_text_atomically(Path(self.logger.dir, name), json.dumps(result))


class RewardChange(_MazeExperiment):
    """DSR's reward change experiment: after training, change the goal's reward and track the start state's value.

    The experiment runs on a copy of the model. DSR refits its reward weights. Any other algorithm continues training
    at its initial learning rate, with an empty replay buffer.

    :param goal_reward: The new reward for reaching the goal.
    :param steps: The number of env steps to take after the change.
    :ivar result: Set when training ends, and written to ``reward_change.json`` in the logger's directory, if any.
        ``"values"`` lists the start state's maximum action value at each step, ``"level"`` is its optimal value
        under ``goal_reward``, and ``"steps_needed"`` is the index of the first value within 10% of it, or None.
    :raises InputError: From ``learn``, if the env is not a ``PaperMaze``.
    """

    stored_name = "RewardChange"
    transient_attributes = ("goal_reward", "steps")

    @checked
    def __init__(self, goal_reward: float = 10.0, steps: PositiveInt = 3000) -> None:
        super().__init__()
        self.goal_reward, self.steps = goal_reward, steps

    def _on_training_end(self) -> None:
        max_episode_steps = get_env_attribute(self.training_env, "spec").max_episode_steps
        env = gym.make(self.maze.spec, max_episode_steps=max_episode_steps, goal_reward=self.goal_reward)
        maze: Any = env.unwrapped
        self.model.save(stream := io.BytesIO())
        agent: Any = type(self.model).load(stream, env, trust=True, learning_rate=self.model.lr_schedule(1.0))
        start, values = maze.starts[0], []
        optimal_value = maze.compute_optimal_values(agent.gamma)[start]

        def record_value(*_: Any) -> bool:
            values.append(agent.policy.action_values(maze.get_observation(start)[None]).max().item())
            return True

        if isinstance(agent, DSR):
            optimal_value = maze.get_reward(start) + agent.gamma * optimal_value
            agent.refit_reward(self.steps, record_value)
        else:
            agent.learn(self.steps, record_value, reset_num_timesteps=False)
        converged_indices = np.flatnonzero(
            np.abs(np.array(values) - optimal_value) <= RELATIVE_TOLERANCE * abs(optimal_value)
        )
        self._write_result(
            "reward_change.json",
            {
                "steps_needed": int(converged_indices[0]) if len(converged_indices) else None,
                "level": optimal_value,
                "values": values,
            },
        )


class Subgoals(_MazeExperiment):
    """DSR's subgoal experiment: after training a ``DSR`` model, extract subgoals from its successor features.

    If the logger has a directory, ``subgoals.json`` there holds ``result`` and ``subgoals.png`` marks the cells.

    :param top: The maximum number of subgoals to keep.
    :ivar result: Set when training ends. ``"cells"`` lists the subgoals as (row, column), and ``"votes"`` their vote
        counts from ``DSR.subgoals``, in descending order.
    :raises InputError: From ``learn``, if the env is not a ``PaperMaze``.
    """

    stored_name = "Subgoals"
    transient_attributes = ("top",)

    @checked
    def __init__(self, top: PositiveInt = 4) -> None:
        super().__init__()
        self.top = top

    def _find_cell(self, obs: np.ndarray) -> Cell:
        return next(cell for cell in self.maze.cells if np.array_equal(self.maze.get_observation(cell), obs))

    def _on_training_end(self) -> None:
        from PIL import Image

        ranked_subgoals = self.model.subgoals()[: self.top]  # type: ignore[attr-defined]
        cells = [self._find_cell(obs) for obs, _ in ranked_subgoals]
        self._write_result("subgoals.json", {"cells": cells, "votes": [votes for _, votes in ranked_subgoals]})
        if self.logger.dir:
            with atomic_write(Path(self.logger.dir, "subgoals.png")) as stream:
                Image.fromarray(self.maze.render_image(cells)).save(stream, "PNG")
