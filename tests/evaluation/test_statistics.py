import numpy as np
import pytest
from scipy import stats

from sb3_paper_algos.evaluation import published, statistics

SCORES = np.random.default_rng(0).lognormal(size=(9, 5))  # (n_games, n_runs)


@pytest.mark.parametrize(
    ("aggregate", "reference"),
    [
        (statistics.compute_median, lambda scores: np.median(scores.mean(axis=1), axis=0)),
        (statistics.compute_mean, lambda scores: scores.mean(axis=(0, 1))),
        (
            statistics.compute_interquartile_mean,
            lambda scores: np.sort(scores.reshape(45, -1), axis=0)[11:34].mean(axis=0),
        ),
    ],
)
def test_bootstrap_interval_matches_scipy(aggregate, reference):
    def compute_statistic(*games, axis):
        return reference(np.moveaxis(np.array(games), -1, 1))

    estimate = statistics.compute_bootstrap_interval(list(SCORES), aggregate, resamples=40_000)
    expected = stats.bootstrap(list(SCORES), compute_statistic, n_resamples=40_000, method="percentile", rng=1)
    assert estimate.value == pytest.approx(reference(SCORES).item())
    assert estimate[1:] == pytest.approx(expected.confidence_interval, rel=0.015)


def test_student_interval_matches_scipy():
    assert statistics.compute_student_interval(SCORES[0])[1:] == pytest.approx(
        stats.ttest_1samp(SCORES[0], 0).confidence_interval()
    )


def test_performance_profile_weights_games_equally():
    games = [np.array([1.0, 3.0]), np.array([2.0])]
    assert statistics.compute_performance_profile(games, np.array([0, 1, 2, 3])).tolist() == [1, 0.75, 0.25, 0]


def test_nature_table_reproduces_published_median():
    games = [
        np.array([published.compute_human_normalized_score(game, row["dqn_mean"])])
        for game, row in published.load_score_table("dqn2015").items()
    ]
    assert len(games) == 49 and statistics.compute_median(games) == pytest.approx(93.5, abs=0.05)


@pytest.mark.parametrize(
    ("algo", "env_id", "settings", "expected"),
    [
        ("mfec", "ALE/MsPacman-v5", {}, 3802.7),
        ("mfec", "MsPacmanNoFrameskip-v4", {}, 3802.7),
        ("dqn2015", "ALE/Breakout-v5", {}, 401.2),
        ("dqn2015", "ALE/Breakout-v5", {"target_network": False}, 240.7),
    ],
)
def test_published_score_is_found(algo, env_id, settings, expected):
    assert published.find_published_score(algo, env_id, settings).score == expected


@pytest.mark.parametrize(("algo", "settings"), [("dqn2015", {"experience_replay": False}), ("double_dqn", {})])
def test_unpublished_variant_has_no_score(algo, settings):
    assert published.find_published_score(algo, "ALE/Pong-v5", settings) is None
