import json

import gymnasium as gym
import pytest

from sb3_paper_algos import DQN2015, evaluate, make
from tests.evaluation.test_wrappers import record_observations

WRAPPERS = {
    "env_wrapper": "gymnasium.wrappers.NormalizeObservation",
    "vec_env_wrapper": [
        "stable_baselines3.common.vec_env.VecNormalize",
        {"stable_baselines3.common.vec_env.VecFrameStack": {"n_stack": 2}},
    ],
    "normalize": True,
}


def get_scored_observations(model, env=None):
    observations = record_observations(model)
    evaluate(model, env, episodes=1)
    del model.predict
    return [obs.tolist() for obs in observations]


@pytest.mark.parametrize("has_env", [False, True])
def test_loaded_model_receives_training_observations(tmp_path, has_env):
    model = make("dqn2015", "CartPole-v1", seed=0, **WRAPPERS).learn(50)
    model.save(tmp_path / "model")
    loaded = DQN2015.load(tmp_path / "model", make("dqn2015", "CartPole-v1", **WRAPPERS).env if has_env else None)
    expected = get_scored_observations(model)
    assert get_scored_observations(loaded) == expected == get_scored_observations(loaded, gym.make("CartPole-v1"))


def test_loaded_baseline_repeats_recorded_score(tmp_path, cli):
    params = [f"{key}:{value!r}" for key, value in WRAPPERS.items()]
    flags = ["--algo", "a2c", "--env", "CartPole-v1", "-n", 80, "--eval-episodes", 3, "--seed", 0, "-f", tmp_path]
    assert cli("train", *flags, "-params", *params)[0] == 0
    run = tmp_path / "a2c" / "CartPole-v1_1"
    assert json.loads(cli("evaluate", run, "--json", "--trust")[1]) == json.loads((run / "score.json").read_text())
