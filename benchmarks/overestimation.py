"""Predicted values against realized returns for DQN2015 and DoubleDQN on CartPole (van Hasselt et al. 2016, Figure 3).

python benchmarks/overestimation.py docs/overestimation.png
"""

import sys

import gymnasium as gym
import numpy as np
import torch as th
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_paper_algos import make
from sb3_paper_algos.equations.returns import discounted_returns
from sb3_paper_algos.reporting.output_formats import COLORS

AGENTS = {"dqn2015": "DQN2015", "double_dqn": "DoubleDQN"}
TARGETS = {10: "10-step targets (the default preset)", 1: "1-step targets (the papers')"}
SEEDS, EVALUATION_INTERVAL, EPISODE_COUNT, TIME_LIMIT = range(10), 2500, 3, 500
# The agents bootstrap through the time limit, so the true return extends beyond it, until gamma^t is below 1%.
EXTRA_STEPS = 1000


def run_greedy_episode(model, env, seed):
    """Run a greedy episode. Return the mean max Q, the mean discounted return and the score within the time limit."""
    (obs, _), values, done = env.reset(seed=seed), [], False
    while not done:
        action_values = model.policy.action_values(obs[None])[0]
        obs, _, terminated, truncated, _ = env.step(action_values.argmax())
        values.append(action_values.max())
        done = terminated or truncated
    returns = discounted_returns([1.0] * len(values), model.gamma)
    return np.mean(values[:TIME_LIMIT]), np.mean(returns[:TIME_LIMIT]), min(len(values), TIME_LIMIT)


def evaluate_during_training(algo, n_steps, seed):
    """Train with the default preset and return the results of ``run_greedy_episode``, shape (evaluation_count, 3)."""
    model, evaluations = make(algo, "CartPole-v1", seed=seed, n_steps=n_steps), []
    env = gym.make("CartPole-v1", max_episode_steps=TIME_LIMIT + EXTRA_STEPS)

    def run_evaluation(*_):
        if model.num_timesteps % EVALUATION_INTERVAL == 0:
            first_seed = 1_000_000 * seed + model.num_timesteps
            evaluations.append(
                np.mean(
                    [run_greedy_episode(model, env, first_seed + episode) for episode in range(EPISODE_COUNT)], axis=0
                )
            )
        return True

    model.learn(model.n_timesteps, run_evaluation)
    return evaluations


def format_median_range(per_seed):
    return "{:.0f} ({:.0f} to {:.0f})".format(*np.percentile(per_seed, [50, 0, 100]))


def main(output_path):
    th.set_num_threads(1)
    figure = Figure((9, 5), layout="constrained")
    print("| Targets | Agent | Predicted minus realized | Highest prediction | Swing | Last score |")
    for (n_steps, title), (value_axes, score_axes) in zip(
        TARGETS.items(), figure.subplots(2, 2, sharex=True).T, strict=True
    ):
        for (algo, name), color in zip(AGENTS.items(), COLORS, strict=False):
            predicted, realized, score = np.array(
                [evaluate_during_training(algo, n_steps, seed) for seed in SEEDS]
            ).transpose(2, 0, 1)
            steps = EVALUATION_INTERVAL * np.arange(1, score.shape[1] + 1)
            second_half = slice(score.shape[1] // 2, None)
            for axes, curves in ((value_axes, predicted), (score_axes, score)):
                axes.fill_between(steps, *np.percentile(curves, [10, 90], axis=0), color=color, alpha=0.15, linewidth=0)
                axes.plot(steps, np.median(curves, axis=0), color=color, label=f"{name}, predicted")
            value_axes.plot(steps, np.median(realized, axis=0), color=color, linestyle=":", label=f"{name}, realized")
            bias = (predicted - realized)[:, second_half].mean(axis=1)
            score_variation = np.abs(np.diff(score[:, second_half])).mean(axis=1)
            cells = map(format_median_range, (bias, predicted.max(axis=1), score_variation, score[:, -1]))
            print(f"| {n_steps}-step | `{name}` | {' | '.join(cells)} |", flush=True)
        value_axes.set(title=title, ylabel="discounted value")
        score_axes.set(xlabel="steps", ylabel="score", xlim=(0, None))
        score_axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(*value_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    main(sys.argv[1])
