"""The files in tests/fixtures/moved-names are of format 1. Their pickles name this package's classes."""

import pkgutil
from pathlib import Path

import numpy as np
from stable_baselines3 import DQN

from sb3_paper_algos import DQN2015, NatureTorso, Replay, RMSProp, Subgoals
from sb3_paper_algos.algorithms.ddpg.networks import Actor
from sb3_paper_algos.algorithms.dqn.policies import CnnPolicy
from sb3_paper_algos.serialization.allow_list import resolve_name
from sb3_paper_algos.serialization.moved_names import MOVED_NAMES

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/moved-names"
OBSERVATIONS = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def test_all_moved_names_resolve():
    for name in MOVED_NAMES.values():
        assert pkgutil.resolve_name(f"sb3_paper_algos.{name}").__name__ == name.rpartition(".")[2]


def test_model_file_resolves_moved_names():
    expected_q_values = np.load(FIXTURE_DIRECTORY / "q_values.npy")
    model = DQN2015.load(FIXTURE_DIRECTORY / "model.zip", device="cpu", trust=True)
    assert model.user_class.__bases__ == (Actor,)
    np.testing.assert_allclose(model.policy.action_values(OBSERVATIONS), expected_q_values, atol=1e-6)


def test_sb3_loads_policy_file_with_package_classes():
    policy = CnnPolicy.load(FIXTURE_DIRECTORY / "policy.pth", device="cpu")
    assert isinstance(policy.q_net.features_extractor, NatureTorso)
    assert isinstance(policy.optimizer, RMSProp)


def test_config_resolves_former_defining_module_without_trust():
    assert resolve_name("sb3_paper_algos.experiments.mazes.Subgoals") is Subgoals


def test_sb3_loads_model_with_package_classes():
    model = DQN.load(FIXTURE_DIRECTORY / "sb3_model.zip", device="cpu")
    assert isinstance(model.q_net.features_extractor, NatureTorso)
    assert model.replay_buffer_class is Replay


def test_sb3_loads_pickled_replay():
    model = DQN.load(FIXTURE_DIRECTORY / "sb3_model.zip", device="cpu")
    model.load_replay_buffer(FIXTURE_DIRECTORY / "sb3_replay.pkl")
    assert model.replay_buffer.size() == 4
    assert model.replay_buffer.sample(2).observations.shape == (2, 1, 36, 36)
