"""Parsing of one run's logs, from this package or RL Zoo, into downsampled curves."""

import dataclasses
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from sb3_paper_algos.errors import InputError
from sb3_paper_algos.experiments.run_directory import RECORD_FILENAME, Run

CURVE_POINT_COUNT = 200  # maximum number of points per curve
FINAL_EPISODE_COUNT = 100
Curve = tuple[np.ndarray, np.ndarray]  # steps, values


@dataclasses.dataclass
class RunLog:
    """The curves and the score of one run.

    :param score_kind: None if ``score`` is the final model's under its protocol; otherwise it describes the fallback.
    """

    path: Path
    record: dict[str, Any]
    steps: int = 0
    score: float | None = None
    score_kind: str | None = None
    protocol: dict[str, Any] | None = None
    training: Curve | None = None
    evaluations: Curve | None = None
    held_out_q: Curve | None = None
    problems: list[str] = dataclasses.field(default_factory=list)


def find_runs(directory: Path) -> list[Path]:
    patterns = (RECORD_FILENAME, "evaluations.npz", "*monitor.csv")
    directories = {file.parent for pattern in patterns for file in directory.rglob(pattern)}
    return sorted(directories | {file.parents[1] for file in directory.glob("**/*/args.yml")})


def downsample_curve(steps: np.ndarray, values: np.ndarray) -> Curve | None:
    """Average ``values`` over equal step intervals. Each mean is assigned to the last step of its interval."""
    finite = np.isfinite(values)
    if not finite.any():
        return None
    steps, values = steps[finite], values[finite]
    if len(steps) <= CURVE_POINT_COUNT:
        return steps, values
    starts = np.unique(
        np.searchsorted(steps, np.linspace(0, steps[-1], CURVE_POINT_COUNT, endpoint=False), side="right").clip(
            max=len(steps) - 1
        )
    )
    starts[0] = 0
    ends = np.append(starts[1:], len(steps))
    return steps[ends - 1], np.add.reduceat(values, starts) / (ends - starts)


def _read_complete_lines(path: Path, problems: list[str]) -> bytes:
    content = path.read_bytes()
    if content and not content.endswith(b"\n"):
        problems.append(f"the last line of {path.name} is cut off and was skipped")
    return content[: content.rfind(b"\n") + 1]


def _read_episodes(path: Path, problems: list[str]) -> np.ndarray:
    """Return an array of shape (n_episodes, 3) with the columns return, length and time."""
    body = b"".join(_read_complete_lines(path, problems).split(b"\n", 2)[2:])
    if not body.strip():
        return np.zeros((0, 3))
    try:
        return np.loadtxt(io.BytesIO(body), delimiter=",", usecols=(0, 1, 2), ndmin=2)
    except ValueError:
        rows = re.findall(rb"^(-?\d+\.?\d*(?:e[-+]?\d+)?),(\d+),(\d+\.?\d*(?:e-\d+)?)(?:,.*)?\r?$", body, re.MULTILINE)
        problems.append(f"{len(body.splitlines()) - len(rows)} damaged lines of {path.name} were skipped")
        return np.array(rows, float).reshape(-1, 3)


def _get_action_repeat(record: dict[str, Any]) -> int:
    """Return the logged steps per agent step. ``Monitor`` is below the wrappers that repeat actions."""
    settings, is_atari = record.get("settings", {}), "NoFrameskip" in record["env"] or record["env"].startswith("ALE")
    has_wrapper = bool(record["config"].get("env_wrapper")) or not record["config"]
    return settings.get("frame_skip") or settings.get("action_repeat") or (4 if is_atari and has_wrapper else 1)


def _read_training_curve(log: RunLog) -> None:
    episodes = np.concatenate(
        [np.zeros((0, 3)), *(_read_episodes(file, log.problems) for file in log.path.glob("*monitor.csv"))]
    )
    if len(episodes):
        returns, lengths, _ = episodes[np.argsort(episodes[:, 2], kind="stable")].T
        steps = lengths.cumsum() / _get_action_repeat(log.record)
        steps *= min(log.record.get("steps", np.inf) / steps[-1], 1)  # no-op starts are frames but not steps
        log.training, log.steps = downsample_curve(steps, returns), int(steps[-1])
        log.score, log.score_kind = (
            float(returns[-FINAL_EPISODE_COUNT:].mean()),
            f"the mean of the last {FINAL_EPISODE_COUNT} training episodes",
        )


def _read_evaluations(log: RunLog) -> None:
    if not (log.path / "evaluations.npz").exists():
        return
    try:
        with np.load(log.path / "evaluations.npz") as stored:
            steps, means = stored["timesteps"].astype(float), stored["results"].mean(axis=1)
        log.evaluations, log.steps = downsample_curve(steps, means), max(log.steps, int(steps[-1]))
        log.score, log.score_kind = float(means[-1]), "the last periodic evaluation"
    except ValueError, KeyError, IndexError, EOFError, zipfile.BadZipFile:
        log.problems.append("evaluations.npz is damaged and was skipped")


def _read_held_out_q(log: RunLog) -> None:
    if not (log.path / "progress.csv").exists():
        return
    header, *lines = _read_complete_lines(log.path / "progress.csv", log.problems).splitlines() or [b""]
    names = header.split(b",")
    if b"train/held_out_q" in names and b"time/total_timesteps" in names:
        q_column, step_column = names.index(b"train/held_out_q"), names.index(b"time/total_timesteps")
        rows = (
            cells
            for line in lines
            if len(cells := line.split(b",")) == len(names) and cells[q_column] and cells[step_column]
        )
        try:
            log.held_out_q = downsample_curve(
                *np.array([(cells[step_column], cells[q_column]) for cells in rows], float).reshape(-1, 2).T
            )
        except ValueError:
            log.problems.append("progress.csv is damaged and was skipped")


def read_run(path: Path) -> RunLog:
    """Read the run directory ``path``. Raise ``InputError`` if its record is unreadable."""
    if (path / RECORD_FILENAME).exists() or any(path.glob("*/args.yml")):
        run = Run.open(path)
    else:
        inferred_record = {
            "algo": path.resolve().parent.name,
            "env": re.sub(r"_\d+$", "", path.resolve().name).replace("ALE-", "ALE/"),
        }
        run = Run(path, inferred_record | {"config": {}, "protocol": None, "made_by": "another runner"})
    log = RunLog(path, run.record)
    for read_log in (_read_training_curve, _read_evaluations, _read_held_out_q):
        read_log(log)
    log.steps = run.record["steps"] if run.record.get("finished") else log.steps
    try:
        if score := run.read_score():
            log.score, log.score_kind, log.protocol = float(score["mean_return"]), None, dict(score["protocol"])
    except InputError, KeyError, TypeError:
        log.problems.append("score.json is damaged and was skipped")
    if log.score is None:
        log.problems.append("the run has no finished episode yet")
    return log
