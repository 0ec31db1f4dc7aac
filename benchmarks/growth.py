"""Speed and memory at ten times the usual replay size, table size and run length, each in a separate process."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import psutil
from replay_speed import fill_replay
from timing import format_rate, measure_step_rate

from sb3_paper_algos import DQN2015, MFEC

EPISODE_ENTRIES = 10_000


def get_rss_megabytes():
    return psutil.Process().memory_info().rss / 1e6


def measure_full_replay(size, seconds):
    model = DQN2015("MlpPolicy", "CartPole-v1", buffer_size=size, learning_starts=100, train_freq=1).learn(500)
    initial_megabytes = get_rss_megabytes()
    fill_replay(model.replay_buffer)
    return measure_step_rate(model, seconds, 1), get_rss_megabytes() - initial_megabytes


def measure_full_tables(size, seconds):
    """Fill the tables first, so that every new state evicts an entry."""
    model, rng = MFEC("MlpPolicy", "CartPole-v1", entries_per_action=size).learn(500), np.random.default_rng(0)
    initial_megabytes = get_rss_megabytes()
    for table in model.policy.tables.tables:
        for first_digest in range(0, size, EPISODE_ENTRIES):
            keys = rng.normal(size=(EPISODE_ENTRIES, 4)).astype(np.float32)
            table.write_entries(zip(range(first_digest, size), keys, rng.random(EPISODE_ENTRIES), strict=False))
    return measure_step_rate(model, seconds, 1), get_rss_megabytes() - initial_megabytes


def measure_long_run(steps, seconds):
    model = DQN2015("MlpPolicy", "CartPole-v1", buffer_size=10_000, learning_starts=100, exploration_steps=1000)
    model.learn(10_000)
    initial_megabytes = get_rss_megabytes()
    model.learn(steps - 10_000, reset_num_timesteps=False)
    return measure_step_rate(model, seconds, 1), get_rss_megabytes() - initial_megabytes


def time_growth(measure, base_size, name, options):
    for size in (base_size, 10 * base_size):
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            rate, added_megabytes = executor.submit(measure, size, options.seconds).result()
        print(
            f"| {name} {size:,} | class | {format_rate(rate)} | | | memory grew by {added_megabytes:.0f} MB |",
            flush=True,
        )


CASES = {
    "Growth, a full replay of": partial(time_growth, measure_full_replay, 1_000_000),
    "Growth, full tables of": partial(time_growth, measure_full_tables, 100_000),
    "Growth, a run of": partial(time_growth, measure_long_run, 60_000),
}
