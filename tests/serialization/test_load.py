"""A setting given to ``load`` is used or rejected."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn

from sb3_paper_algos import DDPG2016, DQN2015, MFEC, Gorila, InputError
from tests.small_models import (
    SMALL_SETTINGS,
    RandomEnv,
    get_weights,
    is_bitwise_equal,
    make_random_env,
    make_small_model,
)


@pytest.fixture
def save_model(tmp_path):
    def save(model):
        model.save(tmp_path / "model.zip")
        return tmp_path / "model.zip"

    return save


@pytest.mark.parametrize("custom_objects", [{"learning_rate": 3e-6}, {"lr_schedule": lambda _: 3e-6}])
def test_custom_objects_set_both_ddpg_learning_rates(custom_objects, save_model):
    path = save_model(make_small_model("ddpg2016", actor_learning_rate=0.1, critic_learning_rate=0.2))
    model = DDPG2016.load(path, make_random_env("ddpg2016"), custom_objects=custom_objects).learn(10)
    assert [network.optimizer.param_groups[0]["lr"] for network in (model.actor, model.critic)] == [3e-6, 3e-6]


@pytest.mark.parametrize("algo", ["dqn2015", "mfec"])
def test_conventional_custom_objects_are_accepted(algo, save_model):
    model = make_small_model(algo)
    custom_objects = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "clip_range": lambda _: 0.0}
    assert is_bitwise_equal(
        get_weights(type(model).load(save_model(model), custom_objects=custom_objects)), get_weights(model)
    )


def test_custom_objects_replace_stored_attributes(save_model):
    model, space = make_small_model("dqn2015"), spaces.Box(-5, 5, (3,))
    model.note = lambda: 0
    loaded = DQN2015.load(save_model(model), custom_objects={"observation_space": space, "note": 1, "gamma": "0.5"})
    assert (loaded.observation_space, loaded.note, loaded.gamma) == (space, 1, 0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"custom_objects": {"gama": 0.5}}, "did you mean 'gamma'"),
        ({"custom_objects": {"gamma": 7}}, "gamma must be"),
        ({"custom_objects": {"gamma": 0.5}, "gamma": 0.6}, "as a keyword and 0.5 in custom_objects"),
        ({"custom_objects": {"lr_schedule": lambda _: 0.0}, "learning_rate": 0.1}, "contradicts learning_rate"),
        ({"custom_objects": {"device": "cpu"}}, "device is not a stored setting"),
        ({"exploration_steps": 5, "exploration_fraction": 0.1}, "exploration_steps has no effect"),
        ({"policy_kwargs": {"net_arch": [3]}}, "do not fit"),
    ],
)
def test_unusable_override_is_rejected(arguments, message, save_model):
    with pytest.raises(InputError, match=message):
        DQN2015.load(save_model(make_small_model("dqn2015")), **arguments)


def test_vae_weights_are_rejected_in_load(save_model):
    with pytest.raises(InputError, match="vae_weights has no effect in `load`"):
        MFEC.load(save_model(make_small_model("mfec")), vae_weights="vae.zip")


def test_subclass_keyword_without_attribute_is_rejected(save_model):
    class Scaled(DQN2015):
        def __init__(self, *args, scale=1, **kwargs):
            self._scale = scale
            super().__init__(*args, **kwargs)

    path = save_model(Scaled("MlpPolicy", RandomEnv(), scale=2))
    assert Scaled.load(path)._scale == DQN2015.load(path)._scale == 2
    with pytest.raises(InputError, match="cannot change scale"):
        Scaled.load(path, scale=3)


def test_policy_kwargs_change_only_given_keys(save_model):
    path = save_model(make_small_model("dqn2015", policy_kwargs={"activation_fn": th.nn.Tanh}))
    model = DQN2015.load(path, custom_objects={"policy_kwargs": {"optimizer_kwargs": {"eps": 0.5}}})
    assert type(model.q_net.q_net[1]) is th.nn.Tanh and model.policy.optimizer.param_groups[0]["eps"] == 0.5


def test_other_optimizer_class_starts_with_empty_state(save_model):
    path = save_model(make_small_model("dqn2015", policy_kwargs={"optimizer_kwargs": {"centered": False}}).learn(16))
    model = DQN2015.load(path, RandomEnv(), policy_kwargs={"optimizer_class": th.optim.Adam})
    assert type(model.policy.optimizer) is th.optim.Adam and not model.policy.optimizer.state


def test_stats_window_size_applies_to_stored_episodes(save_model):
    assert len(DQN2015.load(save_model(make_small_model("dqn2015").learn(24)), stats_window_size=2).ep_info_buffer) == 2


@pytest.mark.parametrize(("saved", "loaded", "is_exact"), [(4, 1000, True), (1000, 4, False)])
def test_exact_search_entries_apply_to_stored_tables(saved, loaded, is_exact, save_model):
    model = MFEC.load(
        save_model(make_small_model("mfec", exact_search_entries=saved).learn(35)), exact_search_entries=loaded
    )
    assert max(model.policy.tables.tables, key=len).index.is_exact is is_exact


def test_gorila_target_interval_applies_at_next_multiple(save_model):
    path = save_model(make_small_model("gorila", train_freq=1, target_interval_updates=1).learn(20))
    model = Gorila.load(path, RandomEnv(), target_interval_updates=12, learning_starts=0)
    before = model.q_net_target.q_net[0].weight.clone()
    assert not th.equal(before, model.learn(4, reset_num_timesteps=False).q_net_target.q_net[0].weight)


def test_discrete_dtype_is_preserved(save_model):
    env = RandomEnv(spaces.Discrete(5, dtype=np.int32))
    assert DQN2015.load(save_model(make_small_model("dqn2015", env)), env).observation_space.dtype == np.int32


def test_subclass_torch_variables_are_loaded(save_model):
    class Tempered(DQN2015):
        def _setup_model(self):
            super()._setup_model()
            self.temperature = th.zeros(1, requires_grad=True)

        def _get_torch_save_params(self):
            return super()._get_torch_save_params()[0], ["temperature"]

    model = Tempered("MlpPolicy", RandomEnv())
    model.temperature.data += 3
    assert Tempered.load(save_model(model)).temperature.item() == 3


def test_sb3_policy_class_maps_to_package_policy():
    assert make_small_model("dqn2015", policy=dqn.MlpPolicy).policy_class is DQN2015.policy_aliases["MlpPolicy"]


def test_sb3_policy_subclass_with_same_name_is_rejected():
    same_name_class = type("CnnPolicy", (dqn.MlpPolicy,), {"__module__": dqn.MlpPolicy.__module__})
    with pytest.raises(InputError, match="derive CnnPolicy from"):
        DQN2015(same_name_class, RandomEnv(), **SMALL_SETTINGS["dqn2015"])
