"""The report: an HTML page, and the same results as CSV and Markdown."""

import dataclasses
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.evaluation.statistics import format_score
from sb3_paper_algos.experiments.run_directory import FAILURES_DIRECTORY
from sb3_paper_algos.reporting.charts import create_curve_charts, create_profile_charts
from sb3_paper_algos.reporting.logs import RunLog, find_runs, read_run
from sb3_paper_algos.reporting.output_formats import escape_markdown, format_markdown_table, write_csv, write_page
from sb3_paper_algos.reporting.results import AGGREGATES, RunGroup, compute_aggregate_rows, group_runs
from sb3_paper_algos.serialization.atomic_files import write_text_atomically

SCORES_CAPTION = (
    "A score is the mean over seeds of the final model under its preset's protocol, with a 95% Student's t "
    "interval. According to the released code, the published Nature DQN scores are those of the best checkpoint."
)
AGGREGATES_CAPTION = (
    "Scores are percentages, where 0 is random play and 100 is the human score of Mnih et al. 2015. Intervals are 95% "
    "stratified bootstrap intervals over seeds. IQM is the mean of the middle 50% of all runs."
)


@dataclasses.dataclass(frozen=True)
class Report:
    files: list[Path]
    scores: list[dict[str, Any]]
    problems: list[str]


def _read_runs(directory: Path) -> tuple[list[RunLog], list[str]]:
    runs = []
    failure_logs = [
        path.read_text(errors="replace").strip().splitlines()
        for path in sorted(directory.rglob(f"{FAILURES_DIRECTORY}/*.txt"))
    ]
    problems = [f"{lines[0]} {lines[-1]}" for lines in failure_logs if lines]
    for path in find_runs(directory):
        try:
            runs.append(read_run(path))
            problems += [f"{path.relative_to(directory)}: {problem}" for problem in runs[-1].problems]
        except (InputError, OSError) as error:
            problems.append(f"skipped: {error}".replace(f"{directory}/", ""))
    return [run for run in runs if run.score is not None], problems


def _format_interval(value: float | None, low: float | None, high: float | None) -> str:
    return format_score(value) + ("" if low is None else f" ({format_score(low)} to {format_score(high)})")


def _format_score_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "Env": row["env"],
        "Agent": row["agent"],
        "Score": _format_interval(row["score"], row["low"], row["high"]),
        "Note": f"Not comparable: {row['why_not']}" if row["why_not"] else "",
        "Published": format_score(row["published"]),
        "Seeds": row["seeds"],
        "Steps": f"{row['steps']:,}",
        "Source": row["source"] or "",
    }


def _format_aggregate_row(row: dict[str, Any]) -> dict[str, Any]:
    median, mean, iqm = (_format_interval(row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in AGGREGATES)
    incomparable_count = row["games_not_comparable"]
    return {
        "Agent": row["agent"],
        "Games": row["games"],
        "Median": median,
        "Note": f"Not comparable: see {incomparable_count} of its games" if incomparable_count else "",
        "Published median": format_score(row["published_median"]),
        "Mean": mean,
        "IQM": iqm,
    }


def _format_run_metadata(group: RunGroup) -> dict[str, Any]:
    def join_distinct_values(key: str) -> str:
        return "; ".join(dict.fromkeys(str(run.record[key]) for run in group.runs if run.record.get(key) is not None))

    seconds = [run.record["wall_seconds"] for run in group.runs if isinstance(run.record.get("wall_seconds"), float)]
    return {
        "Env": group.env,
        "Agent": group.agent,
        "Median": format_score(statistics.median(group.scores.tolist())),
        "Score by seed": ", ".join(f"{run.record.get('seed', '?')}: {format_score(run.score)}" for run in group.runs),
        "Minutes per run": f"{statistics.mean(seconds) / 60:,.1f}" if seconds else "",
        "Hardware": join_distinct_values("hardware"),
        "Threads": join_distinct_values("num_threads"),
        "Command": join_distinct_values("command"),
    }


def _collect_departures(groups: list[RunGroup]) -> dict[str, list[str]]:
    """Return each agent's distinct departures. One that applies to only some envs lists them."""
    envs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for group in groups:
        envs[group.agent].update()
        for departure in group.departures:
            envs[group.agent][departure].append(group.env)

    def format_departures(agent: str) -> list[str]:
        env_count = sum(group.agent == agent for group in groups)
        return [
            text if len(env_ids) == env_count else f"{text}, on {', '.join(env_ids)}"
            for text, env_ids in envs[agent].items()
        ]

    return {agent: format_departures(agent) or ["none recorded"] for agent in sorted(envs)}


def write_report(directory: Path, page: Path | None = None) -> Report:
    """Write a report on every run under ``directory``. The CSV and Markdown files are named after ``page``."""
    page = page or directory / "report.html"
    if page.suffix not in (".html", ".htm"):
        raise InputError(f"{page}: the output name must end in .html; the .csv and .md files are named after it")
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    runs, problems = _read_runs(directory)
    if not runs and not problems:
        raise InputError(f"{directory} holds no runs (expected <directory>/<algo>/<env>_<n>/)")
    if not runs:
        raise InputError(f"{directory} contains no run with a score: {'; '.join(problems)}")
    groups = group_runs(runs)
    problems += [
        f"{run.path.relative_to(directory)}: skipped, since it repeats seed {run.record['seed']} of "
        f"{group.agent} on {group.env}"
        for group in groups
        for run in group.duplicates
    ]
    scores, aggregates, departures = (
        [group.to_row() for group in groups],
        compute_aggregate_rows(groups),
        _collect_departures(groups),
    )
    score_table, aggregate_table = list(map(_format_score_row, scores)), list(map(_format_aggregate_row, aggregates))
    run_details = list(map(_format_run_metadata, groups))
    title = f"Results in {directory.resolve().name}"
    run_count = sum(len(group.runs) for group in groups)
    summary = f"Runs: {run_count}. Agents: {len(departures)}. Envs: {len({group.env for group in groups})}."
    write_page(
        page,
        "report.html",
        title=title,
        summary=summary,
        problems=problems,
        scores_caption=SCORES_CAPTION,
        scores=score_table,
        aggregates_caption=AGGREGATES_CAPTION,
        aggregates=aggregate_table,
        profiles=create_profile_charts(groups),
        curves=create_curve_charts(groups, held_out_q=False),
        held_out=create_curve_charts(groups, held_out_q=True),
        run_details=run_details,
        departures=departures,
    )

    sections = [f"# {escape_markdown(title)}\n\n{summary}\n"]
    sections += ["## Problems\n\n" + _format_bullet_list(problems)] if problems else []
    sections.append(f"## Scores\n\n{SCORES_CAPTION}\n\n{format_markdown_table(score_table)}")
    files = [page, page.with_suffix(".md"), page.with_suffix(".csv")]
    write_csv(files[2], scores)
    if aggregates:
        sections.append(
            f"## Human-normalized Atari scores\n\n{AGGREGATES_CAPTION}\n\n{format_markdown_table(aggregate_table)}"
        )
        files.append(page.with_name(f"{page.stem}-aggregates.csv"))
        write_csv(files[3], aggregates)
    sections += [
        f"## Run details\n\n{format_markdown_table(run_details)}",
        "## Departures\n",
        *(f"### {escape_markdown(agent)}\n\n{_format_bullet_list(lines)}" for agent, lines in departures.items()),
    ]
    write_text_atomically(files[1], "\n".join(sections))
    return Report(files, score_table, problems)


def _format_bullet_list(lines: list[str]) -> str:
    return "".join(f"- {escape_markdown(line)}\n" for line in lines)
