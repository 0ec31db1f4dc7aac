"""MFEC's step rate as a fraction of the emulator's alone, its memory per entry, and the recall of its search.

Agent and emulator runs are interleaved, and the emulator replays the actions that the agent has just taken.
"""

import time
from functools import partial

import faiss
import gymnasium as gym
import numpy as np
import psutil
from timing import find_trained_model

from sb3_paper_algos import MFEC, make, make_env
from sb3_paper_algos.algorithms.mfec.index import NeighborQuery

STEPS = 250_000
SAMPLE_STEPS = 500  # emulator steps timed in each round


def time_emulator_step(ale, state, actions):
    """Return the seconds per step of four frames, without reading the screen, starting from the ALE ``state``."""
    ale.restoreState(state)
    start_time = time.perf_counter()
    for action in actions:
        for _ in range(4):
            ale.act(action)
        if ale.game_over():
            ale.reset_game()
    return (time.perf_counter() - start_time) / len(actions)


def measure_recall(table, queries):
    query, recalls = NeighborQuery(queries.shape[1], table.k), []
    for key, nearest in zip(queries, faiss.knn(queries, table.index.keys, table.k)[1], strict=True):
        query.key[:] = key
        table.index.search_neighbors(query)
        recalls.append(np.isin(query.rows, nearest).mean())
    return np.mean(recalls)


def time_game(game, is_late, name, options):
    path = is_late and find_trained_model(options, game)
    if is_late and not path:
        return print(f"| {name} | | | | | needs a model from 9M frames in --trained |")
    env_id = f"{game}NoFrameskip-v4"
    reference_ale, model = gym.make(env_id).unwrapped.ale, make("mfec", env_id, seed=0)
    make("mfec", env_id).learn(3000)  # loads the Numba kernels, which must not count as memory per entry
    initial_bytes = psutil.Process().memory_info().rss
    if path:
        model = MFEC.load(path, make_env("mfec", env_id, training=True))
    model.learn(1000, reset_num_timesteps=False)
    ale = model.env.get_attr("ale")[0]
    ale_actions = reference_ale.getMinimalActionSet()
    agent_seconds = []
    emulator_seconds = []
    keys = []
    for _ in range(STEPS // 10_000):
        state, actions = ale.cloneState(include_rng=True), []

        def record_action(locals_, _, actions=actions):
            if len(actions) < SAMPLE_STEPS:
                actions.append(ale_actions[locals_["actions"][0]])
            return True

        start_time = time.perf_counter()
        model.learn(10_000, record_action, reset_num_timesteps=False)
        agent_seconds.append((time.perf_counter() - start_time) / 10_000)
        emulator_seconds.append(time_emulator_step(reference_ale, state, actions))
        keys += [key for _, key, *_ in model._episodes[0][::10]]

    tables = model.policy.tables.tables
    entry_count, largest_table = sum(map(len, tables)), max(tables, key=len)
    bytes_per_entry = (psutil.Process().memory_info().rss - initial_bytes) / entry_count
    recall = measure_recall(largest_table, np.array(keys))
    rates = f"{1 / np.mean(agent_seconds):,.0f} | the emulator | {1 / np.mean(emulator_seconds):,.0f}"
    table_summary = f"{entry_count:,} entries of {bytes_per_entry:.0f} bytes, recall {recall:.3f}"
    fraction = np.mean(emulator_seconds) / np.mean(agent_seconds)
    print(f"| {name} | make | {rates} | {fraction:.0%}; {table_summary} |", flush=True)


CASES = {
    f"MFEC, {game}, {'last tenth' if is_late else 'first 1M frames'}": partial(time_game, game, is_late)
    for game in ("MsPacman", "Qbert", "SpaceInvaders")
    for is_late in (False, True)
}
