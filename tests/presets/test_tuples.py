"""A tuple in a config reaches the env as a tuple."""

import gymnasium as gym
import pytest
import yaml

from sb3_paper_algos import make, make_env
from sb3_paper_algos.presets.tuple_encoding import dump_yaml
from sb3_paper_algos.presets.yaml_loader import parse_yaml
from tests.small_models import RandomEnv


@pytest.fixture
def received_goals(monkeypatch):
    """Register ``Goal-v0``, and return the ``goal`` argument of each instance."""
    goals = []

    def create_env(goal):
        goals.append(goal)
        return RandomEnv()

    monkeypatch.setitem(gym.registry, "Goal-v0", gym.envs.registration.EnvSpec("Goal-v0", create_env))
    return goals


@pytest.mark.parametrize("value", ["'dict(goal=(3, 4))'", "{goal: !!python/tuple [3, 4]}"])
def test_tuple_in_config_file_reaches_env(value, received_goals, tmp_path):
    (tmp_path / "config.yml").write_text(f"default:\n  env_kwargs: {value}")
    make_env("mfec", "Goal-v0", conf=tmp_path / "config.yml")
    assert received_goals == [(3, 4)]


def test_tuple_in_env_kwargs_flag_reaches_env_in_every_command(received_goals, cli, tmp_path):
    flags = ["--algo", "mfec", "--env", "Goal-v0", "--env-kwargs", "goal:(3,4)", "--eval-episodes", 1, "-f", tmp_path]
    run = tmp_path / "mfec" / "Goal-v0_1"
    for command in (["train", *flags, "-n", 20], ["resume", run, "-n", 40], ["evaluate", run]):
        received_goals.clear()
        assert cli(*command)[0] == 0
        assert received_goals and all(goal == (3, 4) for goal in received_goals)


def test_dump_yaml_keeps_tuple_in_env_kwargs():
    document = {"Goal-v0": {"env_kwargs": {"goal": (3, 4), "walls": [(1, 2)]}}}
    assert parse_yaml(dump_yaml(document)) == document


def test_dump_yaml_writes_other_tuples_without_tag():
    assert yaml.safe_load(dump_yaml({"train_freq": (1, "episode")})) == {"train_freq": [1, "episode"]}


def test_baseline_accepts_net_arch_tuple():
    assert make("td3", "Pendulum-v1", policy_kwargs="dict(net_arch=(4, 4))", buffer_size=10).policy.net_arch == [4, 4]
