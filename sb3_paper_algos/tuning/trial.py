"""The job of a tuning worker: train and evaluate one run config on a list of seeds."""

import dataclasses
import warnings
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.envs.registration import EnvSpec

from sb3_paper_algos.callbacks.checkpointer import Checkpointer, wait_for_unlock
from sb3_paper_algos.callbacks.monitoring import PeriodicEvalCallback
from sb3_paper_algos.distributed.scheduler import RequestFunction
from sb3_paper_algos.errors import DivergenceError
from sb3_paper_algos.evaluation.protocol import evaluate
from sb3_paper_algos.presets.factory import build_model
from sb3_paper_algos.presets.kwargs_resolution import resolve_class_entries
from sb3_paper_algos.presets.run_config import RunConfig

Objective = Literal["final", "auc"]


@dataclasses.dataclass(frozen=True)
class TrialConfig:
    """The settings that all jobs of a study share.

    :param spec: The env's registration, which a worker process may lack.
    :param evaluation_count: Evaluations per run, at equal intervals, including the final one.
    :param checkpoint_directory: If given, each run writes checkpoints to ``<job name>/<seed>`` under it.
    """

    spec: EnvSpec
    objective: Objective
    evaluation_count: int
    thread_count: int
    checkpoint_directory: Path | None = None


def run_trial(
    send_request: RequestFunction,
    job_name: str,
    run_config: RunConfig,
    seeds: list[int],
    trial_config: TrialConfig,
    prunable: bool,
) -> dict[str, Any]:
    """Return the trial's attributes: "scores", with the objective of each seed, or "pruned".

    After each evaluation, a ``prunable`` trial sends ``(step, mean objective)``, and stops if the response is False.
    """
    gym.registry.setdefault(trial_config.spec.id, trial_config.spec)
    th.set_num_threads(trial_config.thread_count)
    curves: list[list[float]] = []
    for seed in seeds:
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # overflows of a diverging trial
                curve = _run_seed(send_request if prunable else None, job_name, run_config, seed, trial_config, curves)
        except DivergenceError as error:
            return {"scores": [-np.inf], "diverged": str(error)}
        if curve is None:
            return {"pruned": True}
        curves.append(curve)
    return {"scores": [_compute_objective(curve, trial_config.objective) for curve in curves]}


def _compute_objective(curve: list[float], objective: Objective) -> float:
    return float(np.mean(curve)) if objective == "auc" else curve[-1]


def _run_seed(
    send_request: RequestFunction | None,
    job_name: str,
    run_config: RunConfig,
    seed: int,
    trial_config: TrialConfig,
    previous_curves: list[list[float]],
) -> list[float] | None:
    """Return the mean return of each evaluation, or None if the trial was pruned."""
    total_steps, pruned = run_config.config["n_timesteps"], False
    interval = -(-total_steps // trial_config.evaluation_count)

    def report_objective(evaluation: PeriodicEvalCallback) -> bool:
        nonlocal pruned
        evaluation_count = len(evaluation.mean_returns)
        if send_request is not None:
            objectives = [
                _compute_objective(curve[:evaluation_count], trial_config.objective)
                for curve in (*previous_curves, evaluation.mean_returns)
            ]
            pruned = not send_request(
                (len(previous_curves) * total_steps + evaluation_count * interval, float(np.mean(objectives)))
            )
        return not pruned

    evaluation = PeriodicEvalCallback(
        run_config, interval, run_config.protocol["interval_episodes"], report_objective, before_evaluation=total_steps
    )
    callbacks = [
        cls(**kwargs) for cls, kwargs in resolve_class_entries(run_config.config.get("callback"), run_config.trust)
    ]
    model = build_model(run_config, seed)
    with closing(model.env), ExitStack() as cleanup:
        if trial_config.checkpoint_directory is not None:
            wait_for_unlock(directory := trial_config.checkpoint_directory / job_name / str(seed))
            callbacks.append(cleanup.enter_context(Checkpointer(str(directory))))
        model.learn(
            total_steps, callbacks + [evaluation] * (send_request is not None or trial_config.objective == "auc")
        )
    return None if pruned else [*evaluation.mean_returns, evaluate(model, seed=seed).mean_return]
