import csv
import json

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_paper_algos import DQN2015, InputError, evaluate, make, make_env
from sb3_paper_algos.evaluation.protocol import Score
from tests.small_models import get_weights, is_bitwise_equal, make_small_model


def set_constant_action(model, action):
    output_layer = model.q_net.q_net[-1]
    output_layer.weight.data.zero_()
    output_layer.bias.data.copy_(th.eye(len(output_layer.bias))[action])
    return model


@pytest.fixture(scope="module")
def noop_breakout_model():
    """It never selects FIRE, so only a random action launches the ball."""
    return set_constant_action(make("dqn2015", "ALE/Breakout-v5", seed=0, screen_size=36), 0)


def test_greedy_noop_policy_reaches_frame_limit(noop_breakout_model):
    score = evaluate(noop_breakout_model, episodes=1, epsilon=0.0)
    assert (score.returns, score.lengths, score.protocol["epsilon"]) == ([0], [18_000], 0)


def test_default_epsilon_comes_from_protocol(noop_breakout_model):
    score = evaluate(noop_breakout_model, episodes=1)
    assert score.protocol["epsilon"] == 0.05 and score.lengths[0] < 18_000


def test_atari_score_is_raw_full_game_return():
    model = set_constant_action(make("dqn2015", "ALE/MsPacman-v5", seed=0, screen_size=36), 3)
    for env in (None, make_env("dqn2015", "ALE/MsPacman-v5", training=True, screen_size=36)):
        score = evaluate(model, env, episodes=2)
        assert (
            all(episode_return >= 60 and episode_return % 10 == 0 for episode_return in score.returns)
            and min(score.lengths) > 1500
        )


@pytest.fixture(scope="module")
def mfec_model():
    return make("mfec", "CartPole-v1", seed=0).learn(500)


def test_seed_determines_episodes(mfec_model):
    first, repeated, other = (evaluate(mfec_model, seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other and len(first.returns) == 20


def test_score_summarizes_returns(mfec_model):
    score = evaluate(mfec_model, episodes=3)
    assert (score.mean_return, score.std_return) == (np.mean(score.returns), np.std(score.returns))


def test_evaluate_preserves_weights(mfec_model):
    expected = get_weights(mfec_model)
    evaluate(mfec_model, episodes=3)
    assert is_bitwise_equal(expected, get_weights(mfec_model))


def test_evaluate_preserves_global_rng(mfec_model):
    np.random.seed(0)  # a state that no earlier evaluation can have left
    expected = np.random.get_state()
    evaluate(mfec_model, episodes=3)
    np.testing.assert_equal(np.random.get_state(), expected)


def test_loaded_model_is_evaluated_with_stored_env_config(tmp_path):
    model = make("dqn2015", "CartPole-v1", seed=0, normalize=True, env_kwargs={"max_episode_steps": 40}).learn(4000)
    model.save(tmp_path / "model")
    score = evaluate(DQN2015.load(tmp_path / "model"))
    assert score == evaluate(model) and max(score.lengths) == 40


@pytest.mark.parametrize("create_env", [str, gym.make, lambda env_id: make_vec_env(env_id, 3)])
def test_evaluate_accepts_each_env_type(create_env):
    model = make_small_model("dqn2015", "CartPole-v1")
    assert len(evaluate(model, create_env("CartPole-v1"), episodes=7).returns) == 7


def test_model_without_run_metadata_requires_env():
    with pytest.raises(InputError, match="pass `evaluate` an env"):
        evaluate(make_small_model("dqn2015", "CartPole-v1"))


def test_env_with_other_spaces_is_rejected():
    with pytest.raises(InputError, match="spaces do not match the model's"):
        evaluate(make_small_model("dqn2015", "CartPole-v1"), "Acrobot-v1")


@pytest.mark.parametrize("name", ["model.predict", "policy.predict", "policy._predict"])
def test_instance_override_of_prediction_is_scored(name):
    model = set_constant_action(make("dqn2015", "CartPole-v1", seed=0), 0)
    expected = evaluate(set_constant_action(make("dqn2015", "CartPole-v1", seed=0), 1), episodes=5)
    assert evaluate(model, episodes=5) != expected
    owner, method = name.split(".")
    result = th.ones(1, dtype=th.int64) if method == "_predict" else (np.ones(1, int), None)
    setattr(model if owner == "model" else model.policy, method, lambda *_, **__: result)
    assert evaluate(model, episodes=5) == expected


def test_score_is_printed_with_significant_digits():
    assert str(Score(0.974, 0.00123, [0.974], [1], {"epsilon": 0})).startswith("0.974 +/- 0.00123 ")


@pytest.mark.parametrize(
    "overrides", [{"env_kwargs": {"obs_type": "ram"}}, {"env_kwargs": {"frameskip": 2}, "frame_skip": 3}]
)
def test_env_kwargs_that_atari_wrapper_overrides_are_rejected(overrides):
    with pytest.raises(InputError, match="env_kwargs"):
        make_env("dqn2015", "ALE/Pong-v5", **overrides)


def train_mfec(cli, directory):
    cli("train", "--algo", "mfec", "--env", "CartPole-v1", "-n", 50, "--seed", 7, "--eval-episodes", 3, "-f", directory)


def test_evaluate_command_repeats_recorded_score(cli, tmp_path):
    train_mfec(cli, tmp_path)
    run = tmp_path / "mfec" / "CartPole-v1_1"
    score = json.loads(cli("evaluate", run, "--json")[1])
    assert score == json.loads((run / "score.json").read_text()) and score["protocol"]["seed"] == 7


def test_report_counts_duplicate_seed_once(cli, tmp_path):
    for _ in range(2):
        train_mfec(cli, tmp_path)
    assert "repeats seed 7" in cli("report", tmp_path)[2]
    assert [row["seeds"] for row in csv.DictReader((tmp_path / "report.csv").read_text().splitlines())] == ["1"]
