"""Trials per hour against RL Zoo's tuner, with the same space, steps and evaluation, no pruning, including startup.

python benchmarks/tuning_speed.py [--trials 12] [--steps 10000]

RL Zoo tunes SB3's DQN in its fastest configuration: one single-threaded process per core, sharing a journal file.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sb3_paper_algos.system_resources import count_available_cores

CONFIG = """
CartPole-v1:
  {policy: MlpPolicy, n_timesteps: 1, learning_starts: 1000, buffer_size: 100000, train_freq: 1, max_grad_norm: 10,
   exploration_fraction: 0.2, exploration_final_eps: 0.05, target_update_interval: 250}
"""
SPACE = "{learning_rate: {low: 1.0e-4, high: 5.0e-3, log: true}, batch_size: [32, 64, 128], gamma: [0.98, 0.99]}"
ZOO_SCRIPT = """
import rl_zoo3.train
from rl_zoo3.hyperparams_opt import HYPERPARAMS_SAMPLER
HYPERPARAMS_SAMPLER["dqn"] = lambda trial, *_: dict(
    learning_rate=trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True),
    batch_size=trial.suggest_categorical("batch_size", [32, 64, 128]),
    gamma=trial.suggest_categorical("gamma", [0.98, 0.99]),
)
rl_zoo3.train.train()
"""


def time_commands(commands):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.yml").write_text(CONFIG)
        Path(directory, "space.yml").write_text(SPACE)
        start_time, redirections = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes = [
            subprocess.Popen([sys.executable, *command], cwd=directory, **redirections) for command in commands
        ]
        assert [process.wait() for process in processes] == [0] * len(commands)
        return time.perf_counter() - start_time


def main(trial_count, step_count, pair_count):
    core_count = count_available_cores()
    shared_arguments = f"--env CartPole-v1 -conf config.yml -n {step_count} --eval-episodes 5".split()
    shared_arguments += ["--pruner", "none", "--sampler", "random"]
    package_command = ["-m", "sb3_paper_algos", "tune", "--algo", "dqn2015", *shared_arguments]
    package_command += f"--space space.yml --n-trials {trial_count} --n-jobs {core_count} --recheck-seeds 0".split()
    zoo_command = ["-c", ZOO_SCRIPT, "--algo", "dqn", *shared_arguments, "--storage", "study.log", "--study-name", "s"]
    zoo_command += f"-optimize --n-trials {trial_count // core_count} --n-evaluations 1 --num-threads 1".split()
    zoo_command += ["--no-optim-plots"]
    for _ in range(pair_count):
        package_rate = 3600 * trial_count / time_commands([package_command])
        zoo_rate = 3600 * trial_count / time_commands([zoo_command] * core_count)
        print(f"trials per hour: {package_rate:,.0f} against {zoo_rate:,.0f}, {package_rate / zoo_rate:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=12)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--pairs", type=int, default=3)
    arguments = parser.parse_args()
    main(arguments.trials, arguments.steps, arguments.pairs)
