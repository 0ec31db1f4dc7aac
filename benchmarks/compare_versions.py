"""Times five main rates in this checkout and in another copy of the package. Nothing else may run meanwhile.

git worktree add ../baseline COMMIT
python benchmarks/compare_versions.py ../baseline

Each version runs in its own process, and the two are interleaved. Only the public API is used.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

WORKLOADS = ("DQN, Pong", "DQN, CartPole", "DDPG, HalfCheetah", "A3C, CartPole", "predict")


@cache
def build_measurement(workload, seconds, log_directory):
    """A function that returns the workload's rate, in steps or calls per second."""
    import gymnasium as gym
    from stable_baselines3.common.logger import configure
    from timing import measure_call_rate, measure_step_rate

    from sb3_paper_algos import A3C, DDPG2016, DQN2015, NatureAtari

    dqn = partial(DQN2015, exploration_initial_eps=0.1, buffer_size=100_000, seed=0, device="cpu")
    if workload == "predict":
        model = dqn("MlpPolicy", "CartPole-v1")
        predict = partial(model.predict, model.env.reset()[0], deterministic=True)
        predict()
        return partial(measure_call_rate, predict, seconds)
    model = {
        "DQN, Pong": lambda: dqn("CnnPolicy", NatureAtari(gym.make("ale_py:PongNoFrameskip-v4")), learning_starts=2000),
        "DQN, CartPole": lambda: dqn("MlpPolicy", "CartPole-v1", learning_starts=500, train_freq=1, batch_size=64),
        "DDPG, HalfCheetah": lambda: DDPG2016("MlpPolicy", "HalfCheetah-v5", learning_starts=100, seed=0, device="cpu"),
        "A3C, CartPole": lambda: A3C("MlpPolicy", "CartPole-v1", n_workers=2, seed=0, device="cpu"),
    }[workload]()
    model.set_logger(configure(tempfile.mkdtemp(dir=log_directory), ["csv"]))
    model.learn(model.learning_starts + 40)
    return partial(measure_step_rate, model, seconds, *((1, 1000) if isinstance(model, A3C) else ()))


def serve_measurements(seconds):
    """Read workload names from stdin, and print a rate for each."""
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as log_directory:
        for line in sys.stdin:
            print(build_measurement(line.strip(), seconds, log_directory)(), flush=True)


def request_rate(process, workload):
    print(workload, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare_versions(baseline_directory, seconds, pair_count, workloads):
    command = [sys.executable, __file__, "--serve", "--seconds", str(seconds), "."]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    print("| Work | This checkout | Baseline | Ratio | Lowest | Highest |\n|---|---|---|---|---|---|")
    with ExitStack() as stack:
        processes = [
            stack.enter_context(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(root)}, **pipes))
            for root in (Path(__file__).resolve().parents[1], baseline_directory.resolve())
        ]
        medians = []
        for workload in workloads:
            pairs = [[request_rate(process, workload) for process in processes] for _ in range(pair_count)]
            ratios = sorted(rate / baseline_rate for rate, baseline_rate in pairs)
            medians.append(statistics.median(ratios))
            rates = " | ".join(f"{statistics.median(column):,.0f}" for column in zip(*pairs, strict=True))
            print(f"| {workload} | {rates} | {medians[-1]:.3f} | {ratios[0]:.3f} | {ratios[-1]:.3f} |", flush=True)
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(medians):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="the directory that holds the other sb3_paper_algos")
    parser.add_argument("--seconds", type=float, default=5.0, help="of one measurement")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve_measurements(options.seconds)
    else:
        compare_versions(options.baseline, options.seconds, options.pairs, options.workloads)
