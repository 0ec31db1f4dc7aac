"""Grouping of runs by agent and env, and comparison with published scores."""

import dataclasses
import json
from collections import defaultdict
from typing import Any

import numpy as np

from sb3_paper_algos.evaluation import statistics
from sb3_paper_algos.evaluation.published import (
    ABLATION_SETTINGS,
    PublishedScore,
    compute_human_normalized_score,
    find_published_score,
)
from sb3_paper_algos.experiments.suites import format_agent_name
from sb3_paper_algos.presets.provenance import STANDING_PREFIX, flatten_settings, read_departures
from sb3_paper_algos.reporting.logs import RunLog

PAPER_EPISODES = 30
AGGREGATES = {
    "median": statistics.compute_median,
    "mean": statistics.compute_mean,
    "iqm": statistics.compute_interquartile_mean,
}


@dataclasses.dataclass
class RunGroup:
    """The runs of one agent on one env, which differ only in their seeds."""

    agent: str
    env: str
    runs: list[RunLog]
    duplicates: list[RunLog] = dataclasses.field(
        default_factory=list
    )  # excluded, since a run in `runs` has the same seed

    @property
    def scores(self) -> np.ndarray:
        return np.array([run.score for run in self.runs])

    @property
    def published(self) -> PublishedScore | None:
        record = self.runs[0].record
        return find_published_score(record["algo"], self.env, record.get("settings") or record["config"])

    @property
    def departures(self) -> list[str]:
        record = self.runs[0].record
        return (
            [f"made by {record['made_by']}, so its settings were not checked"]
            if "made_by" in record
            else read_departures(record)
        )

    @property
    def caveats(self) -> list[str]:
        """The reasons why the score is not comparable with the published one; empty if it is comparable."""
        published, reasons = self.published, []
        if unfinished := sum(run.record.get("finished") is False for run in self.runs):
            reasons.append(f"{unfinished} of {len(self.runs)} runs unfinished")
        reasons += [f"another protocol: {kind}" for kind in dict.fromkeys(run.score_kind for run in self.runs) if kind]
        if published is None:
            return [*reasons, "no published score available"]
        steps = min(run.steps for run in self.runs)
        if abs(steps / published.steps - 1) > 0.01:
            change = "shortened" if steps < published.steps else "lengthened"
            reasons.append(f"{change}: {steps:,} steps instead of {published.steps:,}")
        if any(
            run.protocol and run.protocol.get("max_frames") and run.protocol["episodes"] < PAPER_EPISODES
            for run in self.runs
        ):
            reasons.append(f"another protocol: fewer than {PAPER_EPISODES} episodes")
        if any(
            not departure.startswith(("n_timesteps", "made by", STANDING_PREFIX, *ABLATION_SETTINGS))
            for departure in self.departures
        ):
            reasons.append("departs from the reference settings")
        return reasons + [published.caveat] * (published.caveat is not None)  # type: ignore[list-item]

    def to_row(self) -> dict[str, Any]:
        estimate, published = statistics.compute_student_interval(self.scores.tolist()), self.published
        return {
            "agent": self.agent,
            "env": self.env,
            "seeds": len(self.runs),
            "steps": min(run.steps for run in self.runs),
            "score": estimate.value,
            "low": None if np.isnan(estimate.low) else estimate.low,
            "high": None if np.isnan(estimate.high) else estimate.high,
            "human_normalised": compute_human_normalized_score(self.env, estimate.value),
            "published": published and published.score,
            "source": published and published.source,
            "comparable": not self.caveats,
            "why_not": "; ".join(self.caveats),
        }


def _split_duplicates(runs: list[RunLog]) -> tuple[list[RunLog], list[RunLog]]:
    """Return one run per seed, and the duplicates. A run with a final score is preferred, then a longer run."""
    selected: dict[Any, RunLog] = {}
    for run in sorted(runs, key=lambda run: (run.score_kind is not None, -run.steps)):
        seed = run.record.get("seed")
        selected.setdefault(seed if isinstance(seed, int) and seed >= 0 else run.path, run)
    paths = {run.path for run in selected.values()}
    return [run for run in runs if run.path in paths], [run for run in runs if run.path not in paths]


def group_runs(runs: list[RunLog]) -> list[RunGroup]:
    """Group runs by agent, env and config. If an agent has several configs, its name lists the differing values."""
    by_agent: dict[tuple[str, str], dict[str, list[RunLog]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        record = run.record
        config = {
            key: value
            for key, value in flatten_settings(record["config"]).items()
            if key not in ("device", "seed", "verbose")
        }
        agent = format_agent_name(record["algo"], record.get("label") or record.get("preset") or record.get("made_by"))
        by_agent[agent, record["env"]][json.dumps(config, sort_keys=True, default=str)].append(run)
    groups = []
    for (agent, env), variants in by_agent.items():
        configs = [json.loads(config) for config in variants]
        keys = dict.fromkeys(key for config in configs for key in config)
        differing_keys = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
        for config, variant_runs in zip(configs, variants.values(), strict=True):
            suffix = ", ".join(f"{key}={config.get(key, 'default')}" for key in differing_keys)
            groups.append(RunGroup(f"{agent} [{suffix}]" if suffix else agent, env, *_split_duplicates(variant_runs)))
    return sorted(groups, key=lambda group: (group.env, group.agent))


def normalize_scores_by_agent(groups: list[RunGroup]) -> dict[str, list[tuple[RunGroup, np.ndarray]]]:
    """Return each agent's groups on the games of Mnih et al. 2015, with their human-normalized scores."""
    by_agent = defaultdict(list)
    for group in groups:
        if (scores := compute_human_normalized_score(group.env, group.scores)) is not None:
            by_agent[group.agent].append((group, scores))
    return by_agent


def compute_aggregate_rows(groups: list[RunGroup]) -> list[dict[str, Any]]:
    rows = []
    for agent, games in normalize_scores_by_agent(groups).items():
        row: dict[str, Any] = {"agent": agent, "games": len(games)}
        for name, aggregate in AGGREGATES.items():
            estimate = statistics.compute_bootstrap_interval([scores for _, scores in games], aggregate)
            row |= {
                key: None if np.isnan(value) else value
                for key, value in zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True)
            }
        published = [
            compute_human_normalized_score(group.env, group.published.score) for group, _ in games if group.published
        ]
        row["published_median"] = float(np.median(published)) if len(published) == len(games) else None
        rows.append(row | {"games_not_comparable": sum(bool(group.caveats) for group, _ in games)})
    return rows
