"""The time, memory and size of a report on generated logs of 49 games x 5 seeds x 50M steps.

python benchmarks/large_report.py [--keep DIRECTORY]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from sb3_paper_algos.evaluation.published import load_score_table, normalize_task_name
from sb3_paper_algos.experiments.run_directory import create_run_directory
from sb3_paper_algos.experiments.suites import load_suite

STEPS, EPISODES = 50_000_000, 100_000


def generate_runs(directory):
    rng = np.random.default_rng(0)
    learning_curve = 1 - np.exp(-np.linspace(0, 4, EPISODES))
    rows = "".join(
        f"{value:.1f},{4 * STEPS // EPISODES},{index}.123456\n" for index, value in enumerate(100 * learning_curve)
    )
    (directory / "episodes").write_text(f'#{{"t_start": 0}}\nr,l,t\n{rows}')
    columns = ["time/total_timesteps", *(f"other/{index}" for index in range(11)), "train/held_out_q"]
    rows = "".join(
        f"{500 * (index + 1)},{'0.123456789,' * 11}{'' if index % 20 else 3 * q}\n"
        for index, q in enumerate(learning_curve)
    )
    (directory / "progress").write_text(",".join(columns) + f"\n{rows}")
    for job in load_suite("dqn2015", 5, [], {}, trust=False):
        run_directory = create_run_directory(directory / "dqn2015", job.run_config.env_id)
        published_scores = load_score_table("dqn2015")[normalize_task_name(job.run_config.env_id)]
        os.link(directory / "episodes", run_directory / "0.monitor.csv")
        os.link(directory / "progress", run_directory / "progress.csv")
        gain = (published_scores["dqn_mean"] - published_scores["random"]) * rng.lognormal(0, 0.2)
        results = published_scores["random"] + gain * learning_curve[::500, None] * rng.lognormal(0, 0.2, (200, 10))
        np.savez(run_directory / "evaluations.npz", timesteps=250_000 * np.arange(1, 201), results=results)
        protocol = {"episodes": 30, "max_frames": 18_000}
        (run_directory / "score.json").write_text(json.dumps({"mean_return": results[-1].mean(), "protocol": protocol}))
        record = {"format": 1, "algo": "dqn2015", "env": job.run_config.env_id, "config": job.run_config.config}
        (run_directory / "run.json").write_text(
            json.dumps(record | {"protocol": protocol, "finished": True, "steps": STEPS})
        )


def main(directory):
    directory.mkdir(parents=True, exist_ok=True)
    generate_runs(directory)
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "sb3_paper_algos", "report", directory], check=True, stdout=subprocess.DEVNULL
    )
    seconds = time.perf_counter() - start_time
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    page_bytes = (directory / "report.html").stat().st_size
    print(f"{seconds:.0f} s, {peak_bytes / 1e9:.2f} GB, a page of {page_bytes / 1e6:.1f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY")
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parser.parse_args().keep or Path(temporary_directory))
