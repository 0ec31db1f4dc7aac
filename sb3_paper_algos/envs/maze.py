"""The grid worlds of Kulkarni et al. 2016, and a multi-room layout for subgoal extraction."""

from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from sb3_paper_algos.errors import SettingError
from sb3_paper_algos.settings import checked
from sb3_paper_algos.stateful import Stateful

# `Maze` defines the symbols. "small" and "medium" are the layouts of the authors' released code.
LAYOUTS = {
    "small": ["~..S", ".#..", ".G#.", "...."],
    "medium": ["~......", ".##.#..", ".~~~~G.", ".~~####", "..#....", "...#.#.", "S......"],
    "rooms": ["....#....#....", ".........#....", "....#....#....", "....#.........", "....#....#...."],
}
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))  # up, down, left, right, stop
STEP_REWARD, WATER_REWARD = -0.5, -1.0
IMAGE_SIZE = 84
_GRAY_LEVELS = {".": 0, "S": 0, "~": 60, "#": 120, "G": 180, "agent": 255}
_COLORS = {".": (250, 250, 250), "S": (250, 250, 250), "~": (86, 180, 233), "#": (70, 74, 80), "G": (0, 158, 115)}
_MARKER_COLOR = (213, 94, 0)
Cell = tuple[int, int]


class Maze(gym.Env, RecordConstructorArgs, Stateful):
    """A deterministic grid world with five actions: up, down, left, right and stop.

    The reward of a step depends on the cell that it ends in: ``goal_reward`` on a goal, which terminates the episode,
    -1 on water and -0.5 elsewhere. A cell is a (row, column) pair.

    :param layout: A key of ``LAYOUTS``, or rows of equal length made of ``S`` (start), ``G`` (goal), ``~`` (water),
        ``#`` (wall) and ``.`` (empty). Without an ``S``, episodes start in a random empty cell.
    :param observation: "vector" is a float32 one-hot vector over the non-wall cells. "pixels" is a uint8 grayscale
        image of shape (1, 84, 84).
    :param goal_reward: Reward for entering a goal cell.
    :param render_mode: "rgb_array" or None.
    :raises InputError: If ``layout`` is malformed or has no start cell.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]
    saved_fields: ClassVar = {
        "position": "position",
        "goal_reward": "goal_reward",
        "layout": "rows",
        "free_cells": "cells",
        "start_cells": "starts",
    }
    transient_attributes = ("pixels",)

    @checked
    def __init__(
        self,
        layout: Literal["small", "medium", "rooms"] | list[str] = "small",
        observation: Literal["vector", "pixels"] = "vector",
        goal_reward: float = 1.0,
        render_mode: Literal["rgb_array"] | None = None,
    ) -> None:
        RecordConstructorArgs.__init__(self, layout=layout, observation=observation, goal_reward=goal_reward)
        self.rows = LAYOUTS[layout] if isinstance(layout, str) else layout
        if len(set(map(len, self.rows))) != 1 or not set("".join(self.rows)) <= _COLORS.keys():
            raise SettingError(f"{layout=} is invalid; expected rows of equal length made of {' '.join(_COLORS)}")
        self.cells = [(y, x) for y, row in enumerate(self.rows) for x, symbol in enumerate(row) if symbol != "#"]
        self.starts = self._find_cells("S") or self._find_cells(".")
        if not self.starts:
            raise SettingError(f"{layout=} has no start cell; expected at least one 'S' or '.'")
        self.goal_reward, self.render_mode, self.position = goal_reward, render_mode, self.starts[0]
        self.pixels = observation == "pixels"
        vector_space = gym.spaces.Box(0, 1, (len(self.cells),))
        image_space = gym.spaces.Box(0, 255, (1, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        self.observation_space = image_space if self.pixels else vector_space
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def _find_cells(self, symbol: str) -> list[Cell]:
        return [(y, x) for y, x in self.cells if self.rows[y][x] == symbol]

    def set_goal_reward(self, reward: float) -> None:
        """Set the goal reward. ``VecEnv.env_method`` can call this through the wrappers.

        :param reward: Reward for entering a goal cell.
        """
        self.goal_reward = reward

    def get_reward(self, cell: Cell) -> float:
        """Return the reward of a step that ends in ``cell``.

        :param cell: A (row, column) pair.
        """
        return {"G": self.goal_reward, "~": WATER_REWARD}.get(self.rows[cell[0]][cell[1]], STEP_REWARD)

    def is_goal(self, cell: Cell) -> bool:
        """Return whether ``cell`` is a goal.

        :param cell: A (row, column) pair.
        """
        return self.rows[cell[0]][cell[1]] == "G"

    def get_next_cell(self, cell: Cell, action: int) -> Cell:
        """Return the cell that ``action`` leads to, which is ``cell`` itself if a wall or the border blocks it.

        :param cell: A (row, column) pair.
        :param action: An index into ``MOVES``.
        """
        target = cell[0] + MOVES[action][0], cell[1] + MOVES[action][1]
        return target if target in self.cells else cell

    def get_observation(self, cell: Cell) -> np.ndarray:
        """Return the observation for an agent in ``cell``.

        :param cell: A (row, column) pair.
        :return: An array of shape (len(cells),) or (1, 84, 84).
        """
        if not self.pixels:
            return (np.arange(len(self.cells)) == self.cells.index(cell)).astype(np.float32)
        grid = np.array([[_GRAY_LEVELS[symbol] for symbol in row] for row in self.rows], np.uint8)
        grid[cell] = _GRAY_LEVELS["agent"]
        rows, columns = (np.arange(IMAGE_SIZE) * length // IMAGE_SIZE for length in grid.shape)
        return grid[None, rows[:, None], columns]

    def compute_optimal_values(self, gamma: float) -> dict[Cell, float]:
        """Compute the optimal state values with ``2 * len(cells)`` sweeps of value iteration.

        :param gamma: Discount factor per step.
        :return: The value of each non-wall cell.
        """
        values = dict.fromkeys(self.cells, 0.0)
        for _ in range(2 * len(self.cells)):
            entry_values = {
                cell: self.get_reward(cell) + gamma * values[cell] * (not self.is_goal(cell)) for cell in values
            }
            values = {
                cell: max(entry_values[self.get_next_cell(cell, move)] for move in range(len(MOVES))) for cell in values
            }
        return values

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Move the agent to a random start cell.

        :param seed: Seed of the env's random generator; None continues its stream.
        :param options: Ignored.
        :return: The observation and an empty info dict.
        """
        super().reset(seed=seed)
        self.position = self.starts[self.np_random.integers(len(self.starts))]
        return self.get_observation(self.position), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Move the agent by at most one cell.

        :param action: 0 up, 1 down, 2 left, 3 right or 4 stop.
        :return: The observation, the reward, whether a goal was reached, False and an empty info dict.
        """
        self.position = cell = self.get_next_cell(self.position, action)
        return self.get_observation(cell), self.get_reward(cell), self.is_goal(cell), False, {}

    def render_image(self, marked_cells: list[Cell], scale: int = 32) -> np.ndarray:
        """Render the maze in color.

        :param marked_cells: The cells to mark with a square.
        :param scale: Side length of a cell in pixels.
        :return: A uint8 RGB image of shape (rows * scale, columns * scale, 3).
        """
        image = np.array([[_COLORS[symbol] for symbol in row] for row in self.rows], np.uint8)
        image, margin = image.repeat(scale, axis=0).repeat(scale, axis=1), scale // 5
        image[::scale] = image[:, ::scale] = 200
        for y, x in marked_cells:
            image[y * scale + margin : (y + 1) * scale - margin, x * scale + margin : (x + 1) * scale - margin] = (
                _MARKER_COLOR
            )
        return image

    def render(self) -> Any:
        """Return the image of ``render_image`` with the agent's cell marked."""
        return self.render_image([self.position])
