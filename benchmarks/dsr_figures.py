"""Draws the DSR figure and prints its numbers, from the runs of `sb3-paper reproduce dsr -f DIRECTORY`.

python benchmarks/dsr_figures.py DIRECTORY docs/dsr.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imread

from sb3_paper_algos.reporting.output_formats import COLORS


def main(directory, output_path):
    figure = Figure((9, 3), layout="constrained")
    reward_axes, subgoal_axes = figure.subplots(1, 2)
    for algo, color in zip(("dsr", "dqn2015"), COLORS, strict=False):
        results = [json.loads(path.read_text()) for path in sorted(directory.glob(f"{algo}/*/reward_change.json"))]
        print(algo, "steps needed:", [result["steps_needed"] for result in results])
        for run_index, result in enumerate(results):
            relative_values = np.array(result["values"]) / result["level"]
            reward_axes.plot(
                np.arange(1, len(relative_values) + 1),
                relative_values,
                color=color,
                linewidth=1,
                label=None if run_index else algo,
            )
    reward_axes.axhspan(0.9, 1.1, color="gray", alpha=0.2, linewidth=0)
    reward_axes.set(
        xscale="log", xlabel="steps after the change", ylabel="start value / its new level", title="A changed reward"
    )
    reward_axes.legend(frameon=False)
    subgoal_paths = sorted(directory.glob("dsr/*/subgoals.json"))
    print("subgoals:", *(path.read_text() for path in subgoal_paths), sep="\n")
    subgoal_axes.imshow(imread(subgoal_paths[0].with_suffix(".png")))
    subgoal_axes.set(title="The top four subgoals of the first seed", xticks=[], yticks=[])
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
