"""A setting that the user gives is used or rejected."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_paper_algos import DDPG2016, DQN2013, DQN2015, AdaGrad, InputError, NatureAtari, RMSProp, make, make_env
from sb3_paper_algos.envs import registration
from sb3_paper_algos.experiments.suites import load_suite
from sb3_paper_algos.presets import registry
from sb3_paper_algos.presets.factory import build_model, pin_policy
from sb3_paper_algos.presets.run_config import load_run_config, run_config_from_block
from sb3_paper_algos.rl_zoo import find_overridden_keys
from sb3_paper_algos.setting_conflicts import CONFLICT_RULES
from sb3_paper_algos.settings import get_init_parameters, get_package_base_class
from tests.small_models import IMAGE_SPACE, RandomEnv, make_random_env

NOISE = NormalActionNoise(np.zeros(1), np.ones(1))
UNUSED_SETTING_CASES = [
    ("dqn2015", {"exploration_fraction": 0.5, "exploration_steps": 10}, "exploration_steps"),
    ("dqn2015", {"exploration_fraction": 0.5, "exploration_starts": 10}, "exploration_starts"),
    ("dqn2015", {"n_steps": 2, "replay_buffer_kwargs": {"n_steps": 4}}, "n_steps"),
    ("dqn2015", {"gamma": 0.5, "replay_buffer_kwargs": {"gamma": 0.9}}, "gamma"),
    ("dqn2015", {"replay_buffer_kwargs": {"buffer_size": 9}}, "buffer_size"),
    ("dqn2015", {"policy": "CnnPolicy", "policy_kwargs": {"activation_fn": th.nn.ELU}}, "activation_fn"),
    ("dqn2013", {"target_update_interval": 5}, "target_update_interval"),
    ("dqn2013", {"tau": 0.5}, "tau"),
    ("ddpg2016", {"action_noise": NOISE, "ou_sigma": 0.5}, "ou_sigma"),
    ("ddpg2016", {"learning_rate": 0.1, "actor_learning_rate": 0.2, "critic_learning_rate": 0.3}, "learning_rate"),
    ("ddpg2016", {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.5}}}, "weight_decay"),
    ("ddpg2016", {"decay_form": "decoupled", "policy_kwargs": {"optimizer_class": RMSProp}}, "decay_form"),
    ("ddpg2016", {"decay_form": "coupled", "policy_kwargs": {"optimizer_class": th.optim.AdamW}}, "decay_form"),
    ("ddpg2016", {"critic_weight_decay": 0.5, "policy_kwargs": {"optimizer_class": AdaGrad}}, "critic_weight_decay"),
    ("mfec", {"vae_steps": 10}, "vae_steps"),
    ("mfec", {"embedding": "projection", "vae_updates": 10}, "vae_updates"),
    ("mfec", {"embedding": "identity", "key_size": 8}, "key_size"),
    ("mfec", {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}}, "features_extractor_kwargs"),
    ("gorila", {"n_workers": 4, "n_actors": 2, "n_learners": 1}, "n_workers"),
]


def get_env_id(algo):
    return "Hopper-v5" if algo == "ddpg2016" else "CartPole-v1"


@pytest.fixture
def write_yaml(tmp_path):
    def write_document(document):
        (tmp_path / "file.yml").write_text(document if isinstance(document, str) else yaml.safe_dump(document))
        return tmp_path / "file.yml"

    return write_document


@pytest.fixture
def image_env_id(monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Image-v0", gym.envs.registration.EnvSpec("Image-v0", lambda: RandomEnv(IMAGE_SPACE))
    )
    return "Image-v0"


@pytest.mark.parametrize(("algo", "settings", "name"), UNUSED_SETTING_CASES)
def test_constructor_rejects_unused_setting(algo, settings, name):
    with pytest.raises(InputError, match=f"{name} has no effect"):
        registry.get_algorithm_class(algo)(**{"policy": "MlpPolicy", "env": make_random_env(algo)} | settings)


@pytest.mark.parametrize(("algo", "settings", "name"), UNUSED_SETTING_CASES)
def test_make_rejects_unused_override(algo, settings, name):
    with pytest.raises(InputError, match=f"{name} has no effect"):
        make(algo, get_env_id(algo), **settings)


@pytest.mark.parametrize(
    ("algo", "env_id", "settings", "message"),
    [
        ("ddpg2016", "Pendulum-v1", {"batch_norm_momentum": 0.5}, "batch_norm_momentum has no effect"),
        ("ddpg2016", "Pendulum-v1", {"decay_form": "coupled"}, "decay_form has no effect"),
        ("ddpg2016", "Pendulum-v1", {"noise_type": "normal", "noise_std": 1, "ou_sigma": 1}, "ou_sigma has no effect"),
        ("ddpg2016", "Pendulum-v1", {"noise_type": "normal", "noise_std": 1, "action_noise": None}, "with noise_type"),
        ("dsr", "PaperMaze-Rooms-v0", {"exploration_final_eps": 0.5}, "successor_policy='random'"),
        ("dqn", "CartPole-v1", {"n_steps": 5, "replay_buffer_class": "NStepReplayBuffer"}, "n_steps=5 has no effect"),
        ("tqc", "Pendulum-v1", {"sde_sample_freq": 4}, "use_sde=False"),
        ("dqn2015", "CartPole-v1", {"callback": "sb3_paper_algos.RewardChange"}, "pass it to `learn`"),
        ("dqn2015", "CartPole-v1", {"policy_kwargs": {"net_arch": [2]}, "policy_kwargs.net_arch": [3]}, "given twice"),
    ],
)
def test_make_rejects_override_that_conflicts_with_preset_or_runner_key(algo, env_id, settings, message):
    with pytest.raises(InputError, match=message):
        make(algo, env_id, **settings)


def test_conflict_rules_name_existing_keywords():
    classes = [
        get_init_parameters(registry.get_algorithm_class(algo)) for algo in registry.ALGORITHMS | registry.BASELINES
    ]
    for rule in CONFLICT_RULES:
        names = {rule.keyword, *(name.partition(".")[0] for name in rule.settings)}
        assert any(names <= parameters.keys() for parameters in classes), rule


def test_feature_can_be_disabled_with_parameters_given():
    models = [
        DQN2015("MlpPolicy", "CartPole-v1", target_network=False, target_update_interval=5),
        make("dqn2015", "CartPole-v1", target_network=False),
    ]
    assert all(model.q_net_target is model.q_net for model in models)


def test_subclass_default_does_not_count_as_given():
    assert DQN2013("MlpPolicy", "CartPole-v1", exploration_fraction=0.5).exploration_fraction == 0.5


def test_get_settings_result_is_accepted():
    settings = DQN2015("MlpPolicy", "CartPole-v1", exploration_fraction=0.5).get_settings()
    assert DQN2015("MlpPolicy", "CartPole-v1", **settings).get_settings() == settings


def test_overridden_preset_is_valid_config(write_yaml):
    run_config = load_run_config("ddpg2016", "MountainCarContinuous-v0").apply_overrides(
        {"noise_type": "normal", "noise_std": 1}
    )
    conf = write_yaml({"default": run_config.config})
    assert isinstance(make("ddpg2016", run_config.env_id, conf=conf).action_noise, NormalActionNoise)


def test_config_file_rejects_unused_setting(write_yaml):
    with pytest.raises(InputError, match=r"file\.yml.*vae_steps has no effect"):
        load_run_config("mfec", "CartPole-v1", conf=write_yaml({"default": {"vae_steps": 10}}))


def test_stored_run_keeps_unused_setting():
    run_config = run_config_from_block("mfec", "CartPole-v1", {"vae_steps": 10}, None, None, trust=False)
    assert build_model(run_config.with_overrides({"device": "cpu"}), 0).vae_steps == 10


def test_top_level_setting_is_rejected(write_yaml):
    with pytest.raises(InputError, match="gamma is outside every block"):
        load_run_config("mfec", "CartPole-v1", conf=write_yaml("default:\n  k: 3\ngamma: 0.5"))


def test_top_level_anchor_is_accepted(write_yaml):
    conf = write_yaml("gamma: &gamma 0.5\ndefault:\n  gamma: *gamma")
    assert load_run_config("mfec", "CartPole-v1", conf=conf).config["gamma"] == 0.5


def test_thousands_separator_in_list_is_rejected(write_yaml):
    with pytest.raises(InputError, match="write 1024"):
        load_run_config("dqn2015", "CartPole-v1", conf=write_yaml("default: {policy_kwargs: {net_arch: [1,024, 512]}}"))


@pytest.mark.parametrize("order", [1, -1])
def test_optimizer_kwargs_survive_class_override_in_any_order(order):
    pairs = [("policy_kwargs.optimizer_kwargs.eps", 0.5), ("policy_kwargs.optimizer_class", RMSProp)]
    assert make("dqn2015", "CartPole-v1", **dict(pairs[::order])).policy.optimizer.defaults["eps"] == 0.5


@pytest.mark.parametrize("order", [1, -1])
def test_wrapper_keyword_reaches_overriding_wrapper_in_any_order(order):
    pairs = [("noop_max", 3), ("env_wrapper", NatureAtari)]
    run_config = load_run_config("dqn2013", "ALE/Pong-v5").apply_overrides(dict(pairs[::order]))
    assert run_config.config["env_wrapper"] == [{NatureAtari: {"noop_max": 3}}]


def test_explicit_policy_is_used_on_images(image_env_id, write_yaml):
    for source in ({"policy": "MlpPolicy"}, {"conf": write_yaml({"default": {"policy": "MlpPolicy"}})}):
        assert type(make("dqn2015", image_env_id, **source).q_net.features_extractor) is FlattenExtractor


def test_setting_unused_by_inferred_policy_is_rejected(image_env_id):
    with pytest.raises(InputError, match="activation_fn has no effect"):
        make("dqn2015", image_env_id, policy_kwargs={"activation_fn": th.nn.ELU})


def test_pin_policy_sets_inferred_policy(image_env_id):
    assert pin_policy(load_run_config("dqn2015", image_env_id), IMAGE_SPACE).config["policy"] == "CnnPolicy"


def test_suite_distinguishes_explicit_from_inferred_policy(image_env_id, write_yaml):
    entries = [{"algo": "dqn2015"}, {"algo": "dqn2015", "params": {"policy": "MlpPolicy"}}]
    suite = write_yaml({"envs": [image_env_id, "FrozenLake-v1"], "entries": entries})
    jobs = load_suite(str(suite), 1, [], {}, trust=False)
    assert sorted(job.run_config.env_id for job in jobs) == ["FrozenLake-v1", image_env_id, image_env_id]


def test_conflicting_seeds_are_rejected():
    with pytest.raises(InputError, match="seed is given twice"):
        build_model(load_run_config("mfec", "CartPole-v1").apply_overrides({"seed": 1}), seed=2)


def test_seed_in_suite_entry_is_rejected(write_yaml):
    suite = write_yaml({"envs": ["CartPole-v1"], "entries": [{"algo": "mfec", "params": {"seed": 3}}]})
    with pytest.raises(InputError, match="entry 1: seed has no effect"):
        load_suite(str(suite), 1, [], {}, trust=False)


def test_make_env_takes_defaults_from_config(write_yaml):
    env = make_env("dqn2015", "CartPole-v1", training=True, conf=write_yaml({"default": {"n_envs": 2, "seed": 3}}))
    assert np.array_equal(env.reset(), make_env("dqn2015", "CartPole-v1", n_envs=2, seed=3).reset())


def test_make_env_rejects_algorithm_setting():
    with pytest.raises(InputError, match="batch_size has no effect on an env"):
        make_env("dqn2015", "CartPole-v1", batch_size=4)


def test_make_env_rejects_training_setting_for_evaluation():
    with pytest.raises(InputError, match="clip_reward has no effect"):
        make_env("dqn2015", "ALE/Pong-v5", clip_reward=True)


def test_zoo_params_remove_superseded_keys():
    overrides = {"learning_rate": 0.1, "noise_type": "normal", "noise_std": 0.1}
    settings = load_run_config("ddpg2016", "MountainCarContinuous-v0").config | overrides
    expected = {"actor_learning_rate", "critic_learning_rate", "ou_theta", "ou_sigma"}
    assert find_overridden_keys("ddpg2016", settings, overrides) == expected


def test_class_is_identified_by_identity():
    same_named_class = type("DQN2015", (DDPG2016,), {"__module__": DQN2015.__module__})
    assert (
        get_package_base_class(same_named_class),
        registry.get_algorithm_name(object.__new__(same_named_class)),
    ) == (
        DDPG2016,
        "ddpg2016",
    )


def test_env_class_name_does_not_select_atari_block():
    assert not registration.is_atari(gym.envs.registration.EnvSpec("Mine-v0", type("AtariEnv", (RandomEnv,), {})))


def test_policy_subclass_reads_undeclared_keywords_from_kwargs():
    class ScaledPolicy(DQN2015.policy_aliases["MlpPolicy"]):
        def __init__(self, *args, **kwargs):
            scale = kwargs.pop("scale")
            super().__init__(*args, **kwargs)
            self.scale = scale

    assert DQN2015(ScaledPolicy, "CartPole-v1", policy_kwargs={"scale": 2}).policy.scale == 2
