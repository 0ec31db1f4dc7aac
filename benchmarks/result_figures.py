"""Draws the figure of the README and the results page, from run directories and the two CSV curves in benchmarks/.

python benchmarks/result_figures.py DIRECTORY docs/results.png
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_paper_algos.reporting.logs import find_runs, read_run
from sb3_paper_algos.reporting.output_formats import COLORS

PAPER_COLOR, FAST_COLOR, REFERENCE_COLOR = *COLORS[:2], "#57606a"


def load_curves(name):
    """Return the steps and curves of a CSV file. Each value is the mean of an interval, placed at its midpoint."""
    interval_ends, *curves = np.loadtxt(Path(__file__).with_name(name), delimiter=",").T
    return interval_ends - interval_ends[0] / 2, *curves


def main(directory, output_path):
    figure, runs = Figure((9, 3.2), layout="constrained"), [read_run(path) for path in find_runs(directory)]
    pong, cheetah = figure.subplots(1, 2)
    steps, lowest, median, highest = load_curves("dopamine_pong.csv")
    pong.fill_between(steps, lowest, highest, color=REFERENCE_COLOR, alpha=0.15, linewidth=0)
    pong.plot(steps, median, color=REFERENCE_COLOR, linestyle=":", label="Dopamine's DQN, in training")
    pong.plot(*load_curves("nature_pong.csv"), color=PAPER_COLOR, label="the paper's settings, in training")
    pong.set(title="DQN2015 on Pong", ylabel="return")
    cheetah.axhline(3306, color=REFERENCE_COLOR, linestyle=":", label="published: near the paper, and re-tuned")
    cheetah.axhline(8577, color=REFERENCE_COLOR, linestyle=":")
    cheetah.set(title="DDPG2016 on HalfCheetah")
    for axes, env in ((pong, "ALE/Pong-v5"), (cheetah, "HalfCheetah-v5")):
        for preset, label, color in (
            (None, "the paper's settings", PAPER_COLOR),
            ("fast", "--preset fast", FAST_COLOR),
        ):
            preset_runs = [run for run in runs if (run.record["env"], run.record["preset"]) == (env, preset)]
            for run_index, run in enumerate(preset_runs):
                steps, scores = run.evaluations
                is_before_end = steps < run.steps
                curve = np.append(steps[is_before_end], run.steps), np.append(scores[is_before_end], run.score)
                axes.plot(*curve, ".-", color=color, linewidth=1.2, markersize=4, label=None if run_index else label)
        axes.set(xlabel="steps", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
