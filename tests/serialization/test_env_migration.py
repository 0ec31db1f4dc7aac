"""Format 1 env states that the stored runs in tests/fixtures do not contain."""

import numpy as np

from sb3_paper_algos.envs.maze import Maze
from sb3_paper_algos.serialization.env_state import restore_env
from sb3_paper_algos.serialization.migrations.format_1_envs import migrate_env_state
from tests.serialization.state_checks import ScriptedEnv, start_env


def restore_format_1(env, attributes):
    attributes_by_layer = [("DummyVecEnv", {}), (type(env).__name__, attributes)]
    layers = [{"layer": name, "attributes": values, "simulator": None} for name, values in attributes_by_layer]
    restore_env(start_env(lambda: env), migrate_env_state({"layers": layers, "missed": []}))


def test_maze_subclass_restores_all_attributes():
    class CountingMaze(Maze):
        pass

    maze = CountingMaze()
    layout = {"rows": maze.rows, "cells": maze.cells, "starts": maze.starts, "pixels": False}
    restore_format_1(maze, layout | {"position": (3, 1), "goal_reward": 5.0, "visit_count": 9})
    assert (maze.position, maze.goal_reward, maze.visit_count) == ((3, 1), 5.0, 9)


def test_array_view_shares_memory_after_restoration():
    env = ScriptedEnv()
    env.state = np.zeros(2)
    env.position = env.state[:1]
    restore_format_1(env, {"state": np.array([1.0, 2.0]), "position": np.array([1.0])})
    env.position += 10
    assert env.state.tolist() == [11.0, 2.0]
