"""A resume rejects or reports another configuration, and describing a run never changes it."""

import argparse
import functools
import random
import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward
from stable_baselines3.common.monitor import Monitor

from sb3_paper_algos import Checkpointer, InputError
from sb3_paper_algos.serialization.content_descriptions import Contents
from sb3_paper_algos.serialization.identity import describe_setting
from sb3_paper_algos.serialization.migrations import format_1, format_1_names
from tests.small_models import RandomEnv, get_weights, is_bitwise_equal, make_small_model

REWARD_SCALE = 1
CALL_COUNT = 0


def create_dqn(env=None, **settings):
    return make_small_model("dqn2015", env, policy_kwargs={"net_arch": [8]}, **settings)


def train_model(model, directory, total_steps=12):
    with Checkpointer(directory) as checkpointer:
        return model.learn(total_steps, checkpointer)


class ConfiguredEnv(RandomEnv):
    def __init__(self, config=0, goal=None, **options):
        super().__init__()
        self.config, self.goal, self.slip_probability = config, goal, options.get("slip")


class Config:
    def __init__(self, slip):
        self.probability, self.generator, self.cycle = slip, np.random.default_rng(), self


CONFIGS = {
    "SimpleNamespace": lambda variant: SimpleNamespace(slip=variant),
    "Namespace": lambda variant: argparse.Namespace(slip=variant, log_dir=str(random.SystemRandom().random())),
    "class": Config,
    "DataFrame": lambda variant: pd.DataFrame({"price": [*range(30), variant], "name": "a"}),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_config_object_is_compared_by_content(name, tmp_path):
    train_model(create_dqn(ConfiguredEnv(CONFIGS[name](1))), tmp_path)
    with pytest.raises(InputError, match="another run: its config"):
        train_model(create_dqn(ConfiguredEnv(CONFIGS[name](2))), tmp_path)
    with warnings.catch_warnings(action="error"):
        train_model(create_dqn(ConfiguredEnv(CONFIGS[name](1))), tmp_path)


def test_large_graph_description_is_bounded():
    graph = [0]
    for _ in range(50):
        graph = [graph] * 100
    assert len(Contents(SimpleNamespace(graph=graph)).text) < 300


def create_model_with_attribute(value):
    model = create_dqn()
    model.beta = value
    return model


ATTRIBUTES = {
    "goal": lambda variant: create_dqn(ConfiguredEnv(goal=variant)),
    "slip_probability": lambda variant: create_dqn(ConfiguredEnv(slip=variant)),
    "beta": create_model_with_attribute,
}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_unchanged_attribute_with_another_value_is_reported_at_every_resume(name, tmp_path):
    train_model(ATTRIBUTES[name](1), tmp_path)
    for total_steps in (16, 20):
        with pytest.warns(UserWarning, match=f"its {name} .* is 1, not 2. The stored value is used"):
            train_model(ATTRIBUTES[name](2), tmp_path, total_steps)


def test_changed_global_of_wrapper_function_is_reported(tmp_path, monkeypatch):
    def create_model():
        return create_dqn(TransformReward(RandomEnv(), lambda reward: reward * REWARD_SCALE))

    train_model(create_model(), tmp_path)
    monkeypatch.setitem(globals(), "REWARD_SCALE", 2)
    with pytest.warns(UserWarning, match="global REWARD_SCALE .* The new value is used"):
        train_model(create_model(), tmp_path)


def test_unseeded_run_with_other_monitor_file_resumes_without_warning(tmp_path):
    for filename in ("first", "second"):
        env = Monitor(RecordEpisodeStatistics(gym.make("CartPole-v1")), str(tmp_path / filename))
        with warnings.catch_warnings(action="error"):
            train_model(create_dqn(env, seed=None, exploration_steps=2), tmp_path / "checkpoints")


def create_instance_schedule():
    class Warmup:
        call_count = 0

        def __call__(self, _):
            self.call_count += 1
            return 1e-6 * self.call_count

    return Warmup()


def create_class_schedule():
    class Warmup:
        call_count = 0

        def get_rate(self, _):
            Warmup.call_count += 1
            return 1e-6 * Warmup.call_count

    return Warmup().get_rate


def create_closure_schedule():
    calls = []
    return lambda progress: calls.append(progress) or 1e-6 * len(calls)


def count_globally(rate, _):
    global CALL_COUNT
    CALL_COUNT += 1
    return rate * CALL_COUNT


def create_global_schedule():
    globals()["CALL_COUNT"] = 0
    return functools.partial(count_globally, 1e-6)


def create_generator_schedule():
    rates = (1e-6 * count for count in range(1, 10_000))
    return lambda _: next(rates)


def create_random_schedule():
    return lambda _: 1e-3 * np.random.rand()


@pytest.mark.parametrize(
    "create_schedule",
    [
        *(create_instance_schedule, create_class_schedule, create_closure_schedule),
        *(create_global_schedule, create_generator_schedule, create_random_schedule),
    ],
)
@pytest.mark.filterwarnings("ignore:A resume cannot restore")
def test_checkpointer_does_not_advance_stateful_schedule(create_schedule, tmp_path):
    expected = get_weights(create_dqn(learning_rate=create_schedule()).learn(24))
    assert is_bitwise_equal(
        get_weights(train_model(create_dqn(learning_rate=create_schedule()), tmp_path, 24)), expected
    )


@pytest.mark.parametrize("create_schedule", [create_instance_schedule, create_closure_schedule])
def test_stateful_schedule_resumes_exactly(create_schedule, tmp_path):
    expected = get_weights(create_dqn(learning_rate=create_schedule()).learn(32))
    train_model(create_dqn(learning_rate=create_schedule()), tmp_path, 20)
    assert is_bitwise_equal(
        get_weights(train_model(create_dqn(learning_rate=create_schedule()), tmp_path, 32)), expected
    )


@pytest.mark.parametrize(
    ("create_schedule", "name"),
    [(create_generator_schedule, "the state of learning_rate"), (create_global_schedule, "CALL_COUNT")],
)
def test_uncapturable_schedule_state_is_named_in_warning(create_schedule, name, tmp_path):
    with pytest.warns(UserWarning, match=f"cannot restore.*{name}"):
        train_model(create_dqn(learning_rate=create_schedule()), tmp_path, 20)


def test_checkpoint_does_not_call_assigned_schedule(tmp_path):
    models = [create_dqn().learn(12), create_dqn().learn(12)]
    call_counts = []
    for model, callback in zip(models, (None, Checkpointer(tmp_path, every_steps=4)), strict=True):
        create_global_schedule()
        model.lr_schedule = lambda progress: count_globally(1e-6, progress)
        with warnings.catch_warnings(action="ignore"):
            model.learn(24, callback)
        call_counts.append(CALL_COUNT)
    assert call_counts[0] == call_counts[1] > 0


def test_schedule_object_is_compared_by_values():
    class Decay:
        def __init__(self, options):
            self.options = options

        def __call__(self, progress):
            return np.interp(progress, [0, 1], [0, self.options.rate])

    expected = describe_setting("learning_rate", lambda progress: 0.5 * progress)
    assert describe_setting("learning_rate", Decay(argparse.Namespace(rate=0.5))) == expected


def test_format_1_model_without_action_noise_migrates():
    """Format 1 omitted an instance of a user's subclass of ``ActionNoise``."""
    migrated = format_1._migrate_model({"num_timesteps": 7}, format_1_names.DDPG)
    assert 7 in migrated["fields"].values() and "action_noise" not in migrated["attributes"]["patches"]["root"]
