"""Aggregates over games, with the intervals that Agarwal et al. 2021 recommend for few runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
# One array per game, of shape (..., n_runs). n_runs may differ between games.
GameScores = Sequence[np.ndarray]


class IntervalEstimate(NamedTuple):
    """A point estimate and its confidence bounds, which are NaN for a single run."""

    value: float
    low: float
    high: float


def format_score(value: float | None) -> str:
    """Format ``value`` with at least three significant digits, or as an empty string if it is None or NaN."""
    if value is None or np.isnan(value):
        return ""
    magnitude = abs(value)
    return f"{value:,.0f}" if magnitude >= 1000 else f"{value:.1f}" if magnitude >= 10 else f"{value:#.3g}"


def compute_median(games: GameScores) -> np.ndarray:
    """Return the median of the per-game mean scores."""
    return np.median([runs.mean(axis=-1) for runs in games], axis=0)


def compute_mean(games: GameScores) -> np.ndarray:
    return np.mean([runs.mean(axis=-1) for runs in games], axis=0)


def compute_interquartile_mean(games: GameScores) -> np.ndarray:
    """Return the mean of the middle 50% of the runs of all games."""
    return stats.trim_mean(np.concatenate(games, axis=-1), 0.25, axis=-1)


def compute_bootstrap_interval(
    games: GameScores, aggregate: Callable[[GameScores], np.ndarray], resamples: int = 10_000
) -> IntervalEstimate:
    """Return a stratified bootstrap percentile interval: each game's runs are resampled with replacement."""
    if all(len(runs) == 1 for runs in games):
        return IntervalEstimate(float(aggregate(games)), np.nan, np.nan)
    rng = np.random.default_rng(0)
    resampled = aggregate([rng.choice(runs, (resamples, len(runs))) for runs in games])
    return IntervalEstimate(
        float(aggregate(games)), *np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    )


def compute_performance_profile(games: GameScores, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of runs that score above each threshold, with all games weighted equally."""
    return np.mean([(runs[:, None] > thresholds).mean(axis=0) for runs in games], axis=0)


def compute_student_interval(values: Sequence[float]) -> IntervalEstimate:
    """Return the mean of independent runs, with its Student's t interval."""
    mean = float(np.mean(values))
    if len(values) < 2 or not np.isfinite(mean):
        return IntervalEstimate(mean, np.nan, np.nan)
    half_width = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5)
    return IntervalEstimate(mean, mean - half_width, mean + half_width)
