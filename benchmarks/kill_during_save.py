"""Repeatedly kills a run while it writes a checkpoint, then compares its weights with an uninterrupted run's.

python benchmarks/kill_during_save.py [--kills 200]
"""

import argparse
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import torch as th
from tqdm import tqdm

from sb3_paper_algos import DQN2015
from sb3_paper_algos.cli.main import main as cli_main

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["sb3_paper_algos.cli.runs", "sb3_paper_algos.algorithms.dqn.dqn", "torch._dynamo"])


def run_logged_command(arguments, log_path):
    tqdm.set_lock(threading.RLock())  # its default lock is a named semaphore, which a killed process leaks
    with open(log_path, "w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    cli_main([str(argument) for argument in arguments])


def start_command(directory, *arguments):
    process = context.Process(target=run_logged_command, args=(arguments, directory / "output"))
    process.start()
    return process


def list_partial_files(run_directory):
    return {*run_directory.glob("checkpoints/*.partial"), *run_directory.glob("checkpoints/blocks/*.partial")}


def main(kill_count, directory):
    rng, run_directory, partial_write_count = random.Random(0), directory / "dqn2015" / "CartPole-v1_1", 0
    train_arguments = ["train", "--algo", "dqn2015", "--env", "CartPole-v1", "-f", directory, "--seed", 0]
    train_arguments += ["-n", 100 * kill_count + 2000, "--eval-freq", -1, "-params", "learning_starts:20"]
    for kill_index in range(kill_count):
        stale_files = list_partial_files(run_directory)
        process = start_command(
            directory, *(["resume", run_directory] if kill_index else [*train_arguments, "--checkpoint-freq", 100])
        )
        while not list_partial_files(run_directory) - stale_files:
            assert process.is_alive(), (
                f"kill {kill_index} left a run that does not resume: {(directory / 'output').read_text()}"
            )
            time.sleep(0.0002)
        time.sleep(rng.uniform(0, 0.012))  # from the first block write to the deletion of old blocks
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and "damaged" not in (directory / "output").read_text()
        partial_write_count += bool(list_partial_files(run_directory) - stale_files)
    for arguments in (["resume", run_directory], train_arguments):
        start_command(directory, *arguments).join()
    resumed_weights, expected_weights = (
        DQN2015.load(run_directory.with_name(f"CartPole-v1_{run_number}") / "CartPole-v1.zip").policy.state_dict()
        for run_number in (1, 2)
    )
    assert all(th.equal(resumed_weights[name], expected_weights[name]) for name in expected_weights)
    print(f"resumed after {kill_count} kills ({partial_write_count} left a partial file), to the same final weights")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args().kills, Path(temporary_directory))
