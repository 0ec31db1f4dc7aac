"""The report's charts. Each is returned with its legend: the agent names and their line styles."""

from collections import defaultdict

import numpy as np

from sb3_paper_algos.evaluation.statistics import compute_performance_profile
from sb3_paper_algos.reporting.logs import CURVE_POINT_COUNT, Curve
from sb3_paper_algos.reporting.output_formats import Chart, get_line_style
from sb3_paper_algos.reporting.results import RunGroup, normalize_scores_by_agent

ChartWithLegend = tuple[Chart, list[tuple[str, dict[str, str]]]]


def compute_curve_band(curves: list[Curve]) -> tuple[np.ndarray, ...]:
    """Return steps up to the end of the longest run, and the mean, minimum and maximum of the runs at each."""
    steps = np.unique(np.concatenate([steps for steps, _ in curves]))
    if len(steps) > CURVE_POINT_COUNT:
        steps = np.linspace(steps[0], steps[-1], CURVE_POINT_COUNT)
    values = np.array([np.interp(steps, *curve, right=np.nan) for curve in curves])
    return steps, np.nanmean(values, axis=0), np.nanmin(values, axis=0), np.nanmax(values, axis=0)


def _assign_line_styles(groups: list[RunGroup]) -> dict[str, dict[str, str]]:
    return {agent: get_line_style(index) for index, agent in enumerate(sorted({group.agent for group in groups}))}


def _plot_curves(
    env: str, groups: list[RunGroup], kind: str, styles: dict[str, dict[str, str]]
) -> ChartWithLegend | None:
    from matplotlib.ticker import EngFormatter

    curves = {
        group.agent: agent_curves
        for group in groups
        if (agent_curves := [curve for run in group.runs if (curve := getattr(run, kind))])
    }
    if not curves:
        return None
    chart = Chart(env)
    with chart.open_axes() as axes:
        for agent, agent_curves in curves.items():
            steps, mean, minimum, maximum = compute_curve_band(agent_curves)
            axes.fill_between(steps, minimum, maximum, color=styles[agent]["color"], alpha=0.15, linewidth=0)
            axes.plot(steps, mean, linewidth=1.5, marker="o" if len(steps) == 1 else None, **styles[agent])
        for score in {group.published.score for group in groups if group.published and kind != "held_out_q"}:
            axes.axhline(score, color="#57606a", linestyle=":", linewidth=1)
        ylabel = {"evaluations": "evaluation return", "training": "training return", "held_out_q": "mean max Q"}[kind]
        axes.set(xlabel="steps", ylabel=ylabel, xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return chart, [(agent, styles[agent]) for agent in curves]


def create_curve_charts(groups: list[RunGroup], held_out_q: bool) -> list[ChartWithLegend]:
    """Create one chart per env, of evaluation returns if every run has several, else of training returns."""
    by_env, charts = defaultdict(list), []
    for group in groups:
        by_env[group.env].append(group)
    for env, env_groups in by_env.items():
        runs = [run for group in env_groups for run in group.runs]
        has_evaluations = all(run.evaluations and (len(run.evaluations[0]) > 1 or not run.training) for run in runs)
        kind = "held_out_q" if held_out_q else "evaluations" if has_evaluations else "training"
        charts.append(_plot_curves(env, env_groups, kind, _assign_line_styles(groups)))
    return [chart for chart in charts if chart is not None]


def create_profile_charts(groups: list[RunGroup]) -> list[ChartWithLegend]:
    by_agent, styles = normalize_scores_by_agent(groups), _assign_line_styles(groups)
    if not by_agent:
        return []
    all_scores = np.concatenate([scores for games in by_agent.values() for _, scores in games])
    thresholds = np.linspace(min(all_scores.min(), 0), min(max(1.05 * all_scores.max(), 100), 800), 400)
    chart = Chart("Performance profiles")
    with chart.open_axes() as axes:
        for agent, games in by_agent.items():
            axes.plot(
                thresholds, compute_performance_profile([scores for _, scores in games], thresholds), **styles[agent]
            )
        axes.set(xlabel="human-normalized score, %", ylabel="fraction of runs above", ylim=(-0.02, 1.02))
    return [(chart, [(agent, styles[agent]) for agent in by_agent])]
