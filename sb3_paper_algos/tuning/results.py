"""The output of a study: the selected candidate, the table of trials and the HTML report."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_paper_algos.evaluation.statistics import IntervalEstimate, compute_student_interval, format_score
from sb3_paper_algos.reporting.output_formats import COLORS, Chart, write_csv, write_page
from sb3_paper_algos.tuning.search import FINISHED_STATES, is_preset_trial

RecheckScores = dict[int | None, list[float]]


def _format_estimate(estimate: IntervalEstimate) -> str:
    interval = (
        ""
        if np.isnan(estimate.low)
        else f" (95% interval {format_score(estimate.low)} to {format_score(estimate.high)})"
    )
    return format_score(estimate.value) + interval


def _format_candidate_name(key: int | None) -> str:
    return "preset" if key is None else f"trial {key}"


@dataclass
class Selection:
    """:param winner: Number of the selected trial, or None for the starting preset."""

    winner: int | None
    text: str


def select_best_candidate(recheck: RecheckScores) -> Selection:
    """Select the candidate with the highest mean score; on a tie, the starting preset."""
    estimates = {key: compute_student_interval(scores) for key, scores in recheck.items()}
    winner = max(estimates, key=lambda key: estimates[key].value)
    preset_score, seeds = _format_estimate(estimates[None]), f"{len(recheck[None])} new seeds"
    if winner is None:
        return Selection(
            None, f"No trial scored higher than the starting preset, which scores {preset_score} on {seeds}."
        )
    text = (
        f"Trial {winner} scores highest, with {_format_estimate(estimates[winner])} on {seeds}; the starting preset "
        f"scores {preset_score}."
    )
    difference = compute_student_interval(np.subtract(recheck[winner], recheck[None]).tolist())
    is_significant = difference.low > 0 or difference.value == np.inf
    return Selection(winner, text if is_significant else f"{text} The difference is not significant at the 95% level.")


def _format_trial_row(trial: FrozenTrial) -> dict[str, Any]:
    attributes = trial.user_attrs
    return {
        "trial": trial.number,
        "state": "diverged" if "diverged" in attributes else trial.state.name.lower(),
        "value": trial.value,
        "is_preset": is_preset_trial(trial),
        "seeds": " ".join(map(str, attributes.get("seeds", []))),
        "seconds": round(trial.duration.total_seconds(), 1) if trial.duration else None,
    } | trial.params


def _plot_history(trials: list[FrozenTrial]) -> Chart:
    chart = Chart("History")
    with chart.open_axes() as axes:
        for state, marker, color in ((TrialState.COMPLETE, "o", COLORS[0]), (TrialState.PRUNED, "x", "#8b949e")):
            points = [
                (trial.number, trial.value)
                for trial in trials
                if trial.state is state and np.isfinite(trial.value or 0)
            ]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=color, markersize=4, label=state.name.lower())
        complete = [trial for trial in trials if trial.state is TrialState.COMPLETE]
        best = np.maximum.accumulate([trial.values[0] for trial in complete])
        axes.step([trial.number for trial in complete], best, where="post", color=COLORS[1], label="best so far")
        axes.set(xlabel="trial", ylabel="objective")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return chart


def _plot_importances(study: optuna.Study) -> list[Chart]:
    complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    sampled = [trial for trial in complete if not is_preset_trial(trial) and np.isfinite(trial.values[0])]
    if len({trial.value for trial in sampled}) < 2:
        return []
    sampled_study = optuna.create_study(direction="maximize")  # the preset's trial may lack parameters
    sampled_study.add_trials(sampled)
    with warnings.catch_warnings(action="ignore"):
        importances = optuna.importance.get_param_importances(sampled_study)
    chart = Chart(f"Importances, from {len(sampled)} complete trials")
    with chart.open_axes() as axes:
        axes.barh(list(importances)[::-1], list(importances.values())[::-1], color=COLORS[0])
        axes.set(xlabel="importance")
    return [chart]


def _plot_recheck(recheck: RecheckScores) -> Chart:
    chart = Chart("Re-check: scores per seed, mean and 95% interval")
    with chart.open_axes() as axes:
        for index, scores in enumerate(recheck.values()):
            value, low, _ = compute_student_interval(scores)
            axes.plot([index - 0.15] * len(scores), scores, "o", color="#8b949e", markersize=3)
            if np.isfinite(value):
                axes.errorbar(index, value, np.nan_to_num(value - low), fmt="s", color=COLORS[0], capsize=4)
        axes.set(
            xticks=range(len(recheck)),
            xticklabels=map(_format_candidate_name, recheck),
            xlim=(-0.6, len(recheck) - 0.4),
            ylabel="objective",
        )
    return chart


def write_results(
    directory: Path, study: optuna.Study, recheck: RecheckScores, selection: Selection, command: str
) -> None:
    """Write ``trials.csv`` and ``tuning.html`` into ``directory``. ``command`` trains the selected config."""
    trials, attributes = study.get_trials(deepcopy=False), study.user_attrs
    rows = [_format_trial_row(trial) for trial in trials]
    write_csv(directory / "trials.csv", rows)
    columns = dict.fromkeys(key for row in rows for key in row if key not in ("is_preset", "seeds"))
    formatted_rows = [
        {key: f"{row[key]:.4g}" if isinstance(row.get(key), float) else row.get(key, "") for key in columns}
        for row in rows
    ]
    for row, trial in zip(formatted_rows, trials, strict=True):
        row |= {"trial": f"{trial.number}{' (preset)' * is_preset_trial(trial)}", "value": format_score(trial.value)}
    candidates = [
        {
            "Candidate": _format_candidate_name(key) + " (selected)" * (key == selection.winner),
            "Score": _format_estimate(compute_student_interval(scores)),
            "Score per seed": "; ".join(map(format_score, scores)),
        }
        for key, scores in recheck.items()
    ]
    write_page(
        directory / "tuning.html",
        "tuning.html",
        title=f"Tuning {attributes['algo']} on {attributes['env']}",
        summary=f"Study {study.study_name}: {sum(trial.state in FINISHED_STATES for trial in trials)} trials of "
        f"{attributes['config']['n_timesteps']:,} steps. Seeds per trial: {attributes['seeds_per_trial']}. "
        f"Objective: {attributes['objective']}.",
        verdict=selection.text,
        command=command,
        charts=[_plot_history(trials), *_plot_importances(study), *([_plot_recheck(recheck)] if recheck else [])],
        recheck=candidates,
        trials=formatted_rows,
    )
