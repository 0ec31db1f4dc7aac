"""Measures the memory of a full Atari replay buffer, and the time and memory of checkpointing it.

python benchmarks/full_replay.py [--game Breakout] [--size 1000000] [--compress]

A recorded sequence of random steps, including lost lives, is added repeatedly. A counter makes each frame unique.
"""

import argparse
import resource
import tempfile
import time

import numpy as np
import psutil
from timing import measure_step_rate

from sb3_paper_algos import Checkpointer, make, make_env
from sb3_paper_algos.callbacks.checkpointer import DEFAULT_INTERVAL_SECONDS


def generate_transitions(env_id, step_count=2000):
    """Yield (obs, next_obs, done) indefinitely, without duplicate frames."""
    env, rng, frames = make_env("dqn2015", env_id, training=True, seed=0), np.random.default_rng(0), []
    env.reset()
    for _ in range(step_count):
        obs, _, done, _ = env.step(rng.integers(env.action_space.n, size=1))
        frames.append((obs[0, -1], done))
    obs, frame_count = np.zeros((1, 4, 84, 84), np.uint8), 0

    def push_frame(stack, frame):
        nonlocal frame_count
        stack, frame_count = np.concatenate([stack[:, 1:], frame[None, None]], axis=1), frame_count + 1
        stack[0, -1, 0, :4] = np.frombuffer(frame_count.to_bytes(4), np.uint8)
        return stack

    while True:
        for frame, done in frames:
            next_obs = push_frame(obs, frame)
            yield obs, next_obs, done
            obs = push_frame(np.zeros_like(obs), frame) if done[0] else next_obs


def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main(game, size, compress, directory):
    env_id = f"{game}NoFrameskip-v4"
    settings = {"buffer_size": size, "replay_buffer_kwargs": {"compress": compress}}
    model = make("dqn2015", env_id, seed=0, learning_starts=0, exploration_initial_eps=0.1, **settings).learn(100)
    transitions, initial_bytes = generate_transitions(env_id), psutil.Process().memory_info().rss

    def add_transitions(step_count):
        for _, (obs, next_obs, done) in zip(range(step_count), transitions, strict=False):
            model.replay_buffer.add(obs, next_obs, np.zeros(1), np.zeros(1), done, [{}])

    add_transitions(size + size // 20)
    replay_bytes = psutil.Process().memory_info().rss - initial_bytes
    print(f"replay of {size:,} steps, after wraparound: {replay_bytes / 1e9:.2f} GB")
    rate, peak_bytes = measure_step_rate(model, 8), get_peak_bytes()
    checkpointer = Checkpointer(directory)
    model.learn(4, checkpointer, reset_num_timesteps=False)
    add_transitions(int(rate * DEFAULT_INTERVAL_SECONDS))
    start_time = time.perf_counter()
    checkpointer.save()
    seconds = time.perf_counter() - start_time
    fraction = seconds / DEFAULT_INTERVAL_SECONDS
    print(f"{rate:.0f} steps/s; a checkpoint takes {seconds:.2f} s, {fraction:.2%} of the interval")
    print(f"peak memory: {peak_bytes / 1e9:.2f} GB without checkpoints, {get_peak_bytes() / 1e9:.2f} GB with them")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Breakout")
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--compress", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.game, arguments.size, arguments.compress, temporary_directory)
