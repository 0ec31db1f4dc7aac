"""The SB3 API that every registered algorithm implements. docs/from-sb3.md lists the exceptions."""

import copy
import inspect
import io
import json
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, LogEveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from stable_baselines3.dqn import CnnPolicy
from stable_baselines3.her import HerReplayBuffer

from sb3_paper_algos import DivergenceError, InputError
from sb3_paper_algos.base.q_learning import QNetworkPolicy
from sb3_paper_algos.presets import registry
from sb3_paper_algos.settings import get_init_parameters
from tests.small_models import (
    IMAGE_SPACE,
    SMALL_SETTINGS,
    VECTOR_SPACE,
    RandomEnv,
    get_weights,
    is_bitwise_equal,
    make_action_space,
    make_random_env,
    make_small_model,
)

ALL_ALGORITHMS = list(registry.ALGORITHMS)
REPLAY_ALGORITHMS = [
    algo for algo in ALL_ALGORITHMS if "replay_buffer_class" in get_init_parameters(registry.get_algorithm_class(algo))
]
for_all_algorithms = pytest.mark.parametrize("algo", ALL_ALGORITHMS)
for_replay_algorithms = pytest.mark.parametrize("algo", REPLAY_ALGORITHMS)

OBS_BATCH = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
POLICIES_AND_SPACES = [
    ("MlpPolicy", VECTOR_SPACE),
    ("MlpPolicy", spaces.Box(-1, 1, (2, 3), np.float64)),
    ("MlpPolicy", spaces.Discrete(4, start=1)),
    ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
    ("MlpPolicy", spaces.MultiBinary(3)),
    ("CnnPolicy", IMAGE_SPACE),
    ("MultiInputPolicy", spaces.Dict(image=IMAGE_SPACE, vector=VECTOR_SPACE, choice=spaces.Discrete(3))),
]


def make_random_vec_env(algo, n_envs, space=VECTOR_SPACE):
    return make_vec_env(lambda: make_random_env(algo, space), n_envs)


def limit_env_count(algo, n_envs):
    """Algorithms with workers accept only one env; their own test files cover multiple workers."""
    return 1 if "n_workers" in SMALL_SETTINGS[algo] else n_envs


class EventRecorder(BaseCallback):
    def __init__(self, stop_step=None):
        super().__init__()
        self.events, self.stop_step = [], stop_step

    def _on_training_start(self):
        self.events.append("[")
        assert {"total_timesteps", "tb_log_name"} <= self.locals.keys()

    def _on_rollout_start(self):
        self.events.append("(")

    def _on_step(self):
        self.events.append(".")
        assert {"new_obs", "actions", "rewards", "dones", "infos"} <= self.locals.keys()
        return None if self.num_timesteps == self.stop_step else True

    def _on_rollout_end(self):
        self.events.append(")")

    def _on_training_end(self):
        self.events.append("]")


class LogCollector(KVWriter):
    def __init__(self):
        self.logged_values = {}

    def write(self, key_values, key_excluded, step=0):
        self.logged_values.update(key_values)


class CustomExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 2 * 19 * 19)
        self.convolution, self.calls = th.nn.Conv2d(3, 2, 3, 2), 0

    def forward(self, obs):
        self.calls += 1
        return self.convolution(obs).view(len(obs), -1)


class SpaceCase:
    """A model that is trained in one observation space."""

    def __init__(self, algo, policy, space):
        self.algo, self.space = algo, space
        self.model = make_small_model(algo, make_random_vec_env(algo, limit_env_count(algo, 2), space), policy)
        self.initial_weights = get_weights(self.model)
        self.trained_weights = get_weights(self.model.learn(32))
        self.obs_batch = make_random_vec_env(algo, 3, space).reset()  # images are channel-last here


@pytest.fixture(
    scope="module",
    params=[(algo, *case) for algo in ALL_ALGORITHMS for case in POLICIES_AND_SPACES],
    ids=lambda param: f"{param[0]}-{type(param[2]).__name__}{param[2].shape or ''}",
)
def space_case(request):
    return SpaceCase(*request.param)


@pytest.fixture(scope="module", params=ALL_ALGORITHMS)
def trained(request):
    """The algorithm's name and a trained model, which tests must not modify."""
    return request.param, make_small_model(request.param).learn(40)


def save_to_stream(model, **kwargs):
    model.save(stream := io.BytesIO(), **kwargs)
    return stream


def predict_greedy(model_or_policy, obs):
    return model_or_policy.predict(obs, deterministic=True)[0]


@th.no_grad()
def compute_reference_actions(algo, policy, obs):
    """Deterministic actions that are computed without ``predict`` or ``act``."""
    if algo == "mfec":  # the mean value of the 2 nearest entries, for states that are not stored
        values = []
        for table in policy.tables.tables:
            distances = np.linalg.norm(obs[:, None] - table.index.keys, axis=2)
            values.append(table.values[distances.argsort(axis=1)[:, :2]].mean(axis=1))
        return np.argmax(values, axis=0)
    obs = th.as_tensor(obs, device=policy.device)
    if algo == "a3c":
        return policy.network.policy_head(policy.network.trunks[0].dense(obs)).argmax(dim=1).cpu().numpy()
    if algo == "ddpg2016":
        return policy.unscale_action(policy.actor(obs).cpu().numpy())
    return policy.q_net(obs).argmax(dim=1).cpu().numpy()


def test_constructor_has_sb3_keywords(trained):
    _, model = trained
    parameters = get_init_parameters(type(model))
    assert isinstance(model, BaseAlgorithm)
    assert list(parameters)[:2] == ["policy", "env"]
    assert {"stats_window_size", "tensorboard_log", "policy_kwargs", "verbose", "seed", "device"} <= parameters.keys()
    assert all(parameter.default is not inspect.Parameter.empty for parameter in list(parameters.values())[2:])


def test_get_settings_covers_constructor_keywords(trained):
    _, model = trained
    missing = get_init_parameters(type(model)).keys() - model.get_settings().keys()
    assert missing == {"policy", "env", "device", "_init_setup_model"}


@for_all_algorithms
def test_stats_window_size_limits_episode_buffer(algo):
    assert make_small_model(algo, stats_window_size=7).learn(30).ep_info_buffer.maxlen == 7


@for_all_algorithms
def test_constructor_accepts_env_id(algo):
    env_id = "CartPole-v1" if isinstance(make_action_space(algo), spaces.Discrete) else "Pendulum-v1"
    assert make_small_model(algo, env_id).learn(100).num_timesteps == 100


@for_all_algorithms
def test_constructor_rejects_unsupported_action_space(algo):
    with pytest.raises(AssertionError, match="MultiBinary"):
        make_small_model(algo, RandomEnv(action_space=spaces.MultiBinary(2)))


def test_learn_changes_weights(space_case):
    assert not is_bitwise_equal(space_case.initial_weights, space_case.trained_weights)


def test_predict_returns_valid_actions_without_changing_weights(space_case):
    model, obs = space_case.model, space_case.space.sample()
    for deterministic in (True, False):
        action, state = model.predict(obs, deterministic=deterministic)
        assert isinstance(action, np.ndarray) and action.shape == model.action_space.shape and state is None
        assert model.action_space.contains(action)
        actions, _ = model.predict(space_case.obs_batch, deterministic=deterministic)
        assert actions.shape == (3, *model.action_space.shape)
    assert is_bitwise_equal(space_case.trained_weights, get_weights(model))


def test_parameters_to_vector_covers_all_parameters(space_case):
    policy = space_case.model.policy
    element_count = sum(parameter.numel() for parameter in policy.parameters())
    assert space_case.algo == "mfec" or len(policy.parameters_to_vector()) == element_count


def test_model_save_load_round_trip(space_case, tmp_path):
    model, obs = space_case.model, space_case.obs_batch
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model")
    assert is_bitwise_equal(space_case.trained_weights, get_weights(loaded))
    np.testing.assert_array_equal(predict_greedy(loaded, obs), predict_greedy(model, obs))


def test_predict_matches_reference(trained):
    (algo, model), obs = trained, 10 * OBS_BATCH[:70]  # scaled, so that the greedy action varies
    expected = compute_reference_actions(algo, model.policy, obs)
    if isinstance(model.policy, QNetworkPolicy):  # a briefly trained Q-network may prefer one action everywhere
        q_values = model.q_net(th.as_tensor(obs, device=model.device)).numpy(force=True)
        np.testing.assert_allclose(model.policy.action_values(obs), q_values, atol=1e-4)
    else:
        assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(predict_greedy(model, obs), expected, atol=1e-5)
    np.testing.assert_allclose([predict_greedy(model, row) for row in obs], expected, atol=1e-5)


def test_predict_matches_sb3_code_path(trained):
    _, model = trained
    expected, _ = BasePolicy.predict(model.policy, OBS_BATCH, deterministic=True)
    np.testing.assert_allclose(predict_greedy(model, OBS_BATCH), expected, atol=1e-5)


@pytest.mark.parametrize(("obs", "message"), [((OBS_BATCH[0], {}), "tuple"), (np.zeros(5), "shape")])
def test_predict_rejects_invalid_observation(trained, obs, message):
    with pytest.raises(ValueError, match=message):
        trained[1].predict(obs)


def test_predict_is_thread_safe(trained, request):
    (_, model), barrier = trained, threading.Barrier(2)
    obs_per_thread = [10 * OBS_BATCH, -10 * OBS_BATCH]

    def compute_outputs(row):
        q_values = model.policy.action_values(row[None]) if isinstance(model.policy, QNetworkPolicy) else []
        return np.append(predict_greedy(model, row), q_values)

    def predict_in_lockstep(obs):
        outputs = []
        try:
            for row in obs:
                barrier.wait()  # both threads enter every call together
                outputs.append(compute_outputs(row))
        except Exception:
            barrier.abort()
            raise
        return outputs

    expected = [[compute_outputs(row) for row in obs] for obs in obs_per_thread]
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)  # by default, a thread holds the GIL for longer than a call takes
    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(list(executor.map(predict_in_lockstep, obs_per_thread)), expected)


def test_training_is_independent_of_global_rng(trained):
    def consume_random_numbers(locals_, _):
        np.random.random(), th.rand(1), locals_["self"].predict(VECTOR_SPACE.sample())
        return True

    algo, expected = trained
    assert is_bitwise_equal(
        get_weights(make_small_model(algo).learn(40, consume_random_numbers)), get_weights(expected)
    )


def test_training_depends_on_seed(trained):
    algo, model = trained
    assert not is_bitwise_equal(get_weights(make_small_model(algo, seed=1).learn(40)), get_weights(model))


@for_all_algorithms
def test_continued_learn_equals_single_call(algo):
    model = make_small_model(algo).learn(24).learn(36, reset_num_timesteps=False)
    assert model.num_timesteps == 60
    assert is_bitwise_equal(get_weights(model), get_weights(make_small_model(algo).learn(60)))


@for_all_algorithms
def test_learn_resets_step_count_by_default(algo):
    model = make_small_model(algo).learn(24)
    update_count = model._n_updates
    assert model.learn(40).num_timesteps == 40 and model._n_updates > update_count


@for_all_algorithms
def test_callback_events_follow_sb3_order(algo):
    model, recorder = make_small_model(algo), EventRecorder()
    model.learn(41, recorder)
    rollout = "(" + "." * model.train_freq.frequency + ")"
    assert "".join(recorder.events) == "[" + rollout * -(-41 // model.train_freq.frequency) + "]"
    assert recorder.n_calls == model.num_timesteps >= 41


@for_all_algorithms
def test_callback_stops_training(algo):
    recorder = EventRecorder(stop_step=22)
    assert make_small_model(algo).learn(100, recorder).num_timesteps == 22 and recorder.events[-2:] == [".", "]"]


@for_all_algorithms
def test_learn_supports_sb3_monitoring_tools(algo, tmp_path):
    evaluation = EvalCallback(
        Monitor(make_random_env(algo)),
        eval_freq=10,
        n_eval_episodes=2,
        best_model_save_path=tmp_path,
        log_path=tmp_path,
    )
    callbacks = [evaluation, CheckpointCallback(15, tmp_path, save_replay_buffer=True), LogEveryNTimesteps(20)]
    model = make_small_model(
        algo, make_random_vec_env(algo, limit_env_count(algo, 2)), tensorboard_log=tmp_path / "tb"
    ).learn(64, callbacks, progress_bar=True)
    assert evaluation.evaluations_timesteps == list(range(10 * model.n_envs, 64, 10 * model.n_envs))
    assert type(model).load(tmp_path / "rl_model_30_steps").num_timesteps == 30
    assert list((tmp_path / "tb" / f"{type(model).__name__}_1").glob("events.*"))
    assert np.isfinite(evaluate_policy(type(model).load(tmp_path / "best_model"), Monitor(make_random_env(algo)), 2)[0])


@for_all_algorithms
def test_custom_logger_receives_sb3_keys(algo):
    model, collector = make_small_model(algo), LogCollector()
    model.set_logger(Logger(None, [collector]))
    model.learn(60)
    expected = {"rollout/ep_rew_mean", "rollout/ep_len_mean", "rollout/success_rate", "train/n_updates"}
    expected |= {"time/fps", "time/time_elapsed", "time/total_timesteps", "time/episodes"}
    expected |= {
        "mfec": {"rollout/exploration_rate", "rollout/exact_match_rate", "tables/entries", "tables/evictions"},
        "dsr": {"train/loss", "train/reward_loss", "train/decoder_loss", "train/feature_spread"},
        "a3c": {"train/policy_loss", "train/value_loss", "train/entropy_loss", "train/learning_rate"},
        **dict.fromkeys(
            ("async_q", "async_sarsa", "async_nstep_q"), frozenset({"train/loss", "rollout/exploration_rate"})
        ),
        "ddpg2016": {"train/actor_loss", "train/critic_loss", "train/learning_rate"},
    }.get(algo, {"train/loss", "train/learning_rate", "rollout/exploration_rate", "train/held_out_q"})
    assert expected <= collector.logged_values.keys()


def test_model_file_has_sb3_zip_layout(trained):
    with zipfile.ZipFile(save_to_stream(trained[1])) as archive:
        assert {"data", "policy.pth", "_stable_baselines3_version"} <= set(archive.namelist())
        assert json.loads(archive.read("sb3_paper_algos.json"))["format"] == 2


@for_all_algorithms
def test_model_file_stores_user_attributes_without_pickle(algo):
    model = make_small_model(algo).learn(40)
    model.note, model.scratch = (1, {2: "b"}), 3
    with zipfile.ZipFile(stream := save_to_stream(model, exclude=["scratch"])) as archive:
        data = archive.read("data").decode()
    assert ":serialized:" not in data and "sb3_paper_algos.algorithms" not in data
    loaded = type(model).load(stream)
    assert loaded.note == (1, {2: "b"}) and not hasattr(loaded, "scratch")


def test_loaded_model_continues_with_overrides(trained):
    algo, model = trained
    n_envs = limit_env_count(algo, 3)
    loaded = type(model).load(save_to_stream(model), env=make_random_vec_env(algo, n_envs), gamma="0.5")
    assert (loaded.gamma, loaded.n_envs, loaded.num_timesteps) == (0.5, n_envs, 40)
    assert loaded.get_settings() == model.get_settings() | {"gamma": 0.5}
    assert loaded.learn(48, reset_num_timesteps=False).num_timesteps == 88


def test_load_rejects_unknown_setting(trained):
    _, model = trained
    with pytest.raises(InputError, match="did you mean 'gamma'"):
        type(model).load(save_to_stream(model), gama=0.5)


def test_set_parameters_replaces_traced_weights(trained):
    algo, source = trained
    model = make_small_model(algo, seed=1).learn(40)
    model.predict(OBS_BATCH)
    model.set_parameters(copy.deepcopy(source.get_parameters()))
    assert is_bitwise_equal(get_weights(model), get_weights(source))
    np.testing.assert_array_equal(predict_greedy(model.policy, OBS_BATCH), predict_greedy(source, OBS_BATCH))


@for_all_algorithms
def test_set_parameters_rejects_mismatched_state(algo):
    model = make_small_model(algo)
    with pytest.raises(ValueError):
        model.set_parameters({"unknown_module": {}})
    with pytest.raises(RuntimeError):
        model.set_parameters(model.get_parameters() | {"policy": {}})


def test_policy_copy_predicts_same_actions(trained, tmp_path):
    _, model = trained
    model.policy.save(tmp_path / "policy.pt")
    for policy in (type(model.policy).load(tmp_path / "policy.pt"), copy.deepcopy(model.policy)):
        np.testing.assert_array_equal(predict_greedy(policy, OBS_BATCH), predict_greedy(model, OBS_BATCH))


@pytest.fixture(params=ALL_ALGORITHMS)
def loaded_without_env(request):
    model = make_small_model(request.param)
    return request.param, type(model).load(save_to_stream(model))


def test_learn_requires_env(loaded_without_env):
    algo, model = loaded_without_env
    with pytest.raises(InputError, match="no env"):
        model.learn(10)
    model.set_env(make_random_env(algo))
    assert model.learn(40)._n_updates > 0


def test_set_env_rejects_mismatched_env(loaded_without_env):
    algo, model = loaded_without_env
    with pytest.raises(AssertionError):
        model.set_env(make_random_vec_env(algo, 2))
    with pytest.raises(ValueError):
        model.set_env(make_random_env(algo, spaces.Box(-1, 1, (4,))))


@pytest.fixture(scope="module", params=ALL_ALGORITHMS)
def custom_extractor_model(request):
    env, policy_kwargs = make_random_env(request.param, IMAGE_SPACE), {"features_extractor_class": CustomExtractor}
    return make_small_model(request.param, env, "CnnPolicy", policy_kwargs=policy_kwargs).learn(40)


def test_custom_extractor_runs_in_every_update(custom_extractor_model):
    model = custom_extractor_model
    extractor = next(module for module in model.policy.modules() if isinstance(module, CustomExtractor))
    assert extractor.calls >= model._n_updates > 0


def test_custom_extractor_loads_only_with_trust(custom_extractor_model):
    model, stream = custom_extractor_model, save_to_stream(custom_extractor_model)
    with pytest.raises(InputError, match="trust=True"):
        type(model).load(stream)
    assert is_bitwise_equal(get_weights(model), get_weights(type(model).load(stream, trust=True)))


@for_all_algorithms
@pytest.mark.parametrize("source", ["observation", "reward"])
def test_nan_from_env_raises_divergence_error(algo, source):
    class NanEnv(RandomEnv):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            offset = np.nan if len(self.actions) == 17 else 0
            return (
                obs + (offset if source == "observation" else 0),
                reward + (offset if source == "reward" else 0),
                *rest,
            )

    with pytest.raises(DivergenceError, match=f"step 17: .* {source}"):
        make_small_model(algo, NanEnv(action_space=make_action_space(algo))).learn(40)


@for_all_algorithms
def test_learn_without_updates_warns(algo):
    with pytest.warns(UserWarning, match="made no update"):
        make_small_model(algo).learn(4)


@for_all_algorithms
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.5}, "did you mean 'gamma'"),
        ({"gamma": 1.5}, "gamma must be a number of at least 0 and at most 1"),
        ({"gamma": "0,99"}, "write 0.99"),
        ({"seed": 1.5}, "seed must be a whole number"),
        ({"device": "gpu"}, "unknown device"),
        ({"policy_kwargs": {"normalise_images": True}}, "did you mean 'normalize_images'"),
    ],
)
def test_invalid_setting_is_rejected(algo, settings, message):
    with pytest.raises(InputError, match=message):
        make_small_model(algo, **settings)


# MFEC has no optimizer, and rejects a VecNormalize in training mode. Gorila's shards support only this package's
# optimizers. These two, DSR and the asynchronous methods have no replay_buffer_class.


@pytest.mark.parametrize("algo", [algo for algo in ALL_ALGORITHMS if algo not in ("mfec", "gorila")])
def test_policy_kwargs_apply_with_learning_rate_schedule(algo):
    policy_kwargs = {
        "net_arch": [5, 6],
        "activation_fn": th.nn.Tanh,
        "optimizer_class": th.optim.SGD,
        "optimizer_kwargs": {"momentum": 0.5},
    }
    model = make_small_model(
        algo, policy_kwargs=policy_kwargs, learning_rate=lambda remaining: 1e-4 * (1 + remaining)
    ).learn(84)
    assert [layer.out_features for layer in model.policy.modules() if isinstance(layer, th.nn.Linear)][:2] == [5, 6]
    for name in model._get_torch_save_params()[0][1:]:
        for group in model.get_parameters()[name]["param_groups"]:
            assert (group["momentum"], group["lr"]) == (0.5, pytest.approx(1e-4))


@pytest.mark.parametrize("algo", [*REPLAY_ALGORITHMS, "dsr"])
def test_update_count_matches_sb3(algo):
    def count_updates(env=None, **settings):
        return make_small_model(algo, env, learning_starts=8, **settings).learn(56)._n_updates

    assert count_updates(train_freq=4) == 12
    assert count_updates(make_random_vec_env(algo, 2), train_freq=4) == 6
    assert count_updates(make_random_vec_env(algo, 2), train_freq=4, gradient_steps=-1) == 48
    assert count_updates(train_freq=(2, "episode"), gradient_steps=3) == 12


@pytest.mark.parametrize("algo", [*REPLAY_ALGORITHMS, "dsr"])
def test_episodic_train_freq_rejects_multiple_envs(algo):
    with pytest.raises(InputError, match="single env"):
        make_small_model(algo, make_random_vec_env(algo, 2), train_freq=(1, "episode"))


@for_replay_algorithms
def test_vec_normalize_applies_at_sampling_time(algo):
    offset_space = spaces.Box(100, 101, (3,), np.float32)
    model = make_small_model(algo, VecNormalize(make_random_vec_env(algo, 2, offset_space)), n_steps=2).learn(80)
    replay = model.replay_buffer
    assert replay.observations[:40].min() >= 100 and replay.next_observations[:40].min() > 99.99
    assert np.abs(model._sample_batch(8).obs).max() < 5


@pytest.mark.parametrize("algo", ["a3c", "async_q"])
def test_async_method_trains_with_frame_stack_over_vec_normalize(algo):
    env = VecFrameStack(VecNormalize(make_random_vec_env(algo, 1)), 2)
    assert make_small_model(algo, env).learn(40)._n_updates > 0


@pytest.mark.parametrize("algo", [*REPLAY_ALGORITHMS, "dsr", "gorila"])
def test_frame_stack_over_vec_normalize_stores_policy_inputs(algo):
    env = VecFrameStack(VecNormalize(make_random_vec_env(algo, 1, spaces.Box(100, 101, (3,), np.float32))), 2)
    model, policy_inputs = make_small_model(algo, env), []
    model.learn(40, lambda *_: policy_inputs.append(model._last_obs.copy()) or True)
    np.testing.assert_array_equal(model.replay_buffer.observations[:40], policy_inputs)
    assert {tuple(row) for row in model._sample_batch(8).obs} <= {tuple(obs[0]) for obs in policy_inputs}


@for_replay_algorithms
def test_her_training_continues_after_load(algo, tmp_path):
    env = BitFlippingEnv(3, continuous=algo == "ddpg2016", max_steps=3)
    her_settings = {
        "replay_buffer_class": HerReplayBuffer,
        "replay_buffer_kwargs": {"n_sampled_goal": 2},
        "buffer_size": 100,
    }
    model = make_small_model(algo, env, "MultiInputPolicy", **her_settings | {"learning_starts": 10}).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    assert type(model).load(tmp_path / "model").predict(env.reset()[0])[0].shape == env.action_space.shape
    loaded = type(model).load(tmp_path / "model", env=env)
    loaded.load_replay_buffer(tmp_path / "replay", truncate_last_traj=False)
    np.testing.assert_array_equal(loaded.replay_buffer.rewards, model.replay_buffer.rewards)
    assert loaded.learn(20, reset_num_timesteps=False)._n_updates > model._n_updates


@pytest.mark.parametrize("algo", [*REPLAY_ALGORITHMS, "dsr", "gorila"])
def test_replay_buffer_save_load_round_trip(algo, tmp_path):
    model = make_small_model(algo, make_random_env(algo, IMAGE_SPACE), "CnnPolicy", buffer_size=20).learn(28)
    model.save_replay_buffer(tmp_path / "replay")
    other = make_small_model(algo, make_random_env(algo, IMAGE_SPACE), "CnnPolicy", buffer_size=500)
    other.load_replay_buffer(tmp_path / "replay")
    for expected, actual in zip(
        *(each.replay_buffer.gather_transitions(np.arange(20)) for each in (model, other)), strict=True
    ):
        np.testing.assert_array_equal(expected, actual)
    sample = other.replay_buffer.sample(5)
    assert sample.rewards.shape == sample.dones.shape == (5, 1) and sample.observations.shape == (5, 3, 40, 40)


def test_small_settings_cover_all_algorithms():
    assert set(SMALL_SETTINGS) == set(ALL_ALGORITHMS)


@for_all_algorithms
def test_sb3_policy_class_selects_equivalent_policy(algo):
    model = make_small_model(algo, make_random_env(algo, IMAGE_SPACE), CnnPolicy)
    assert type(model.policy) is model.policy_aliases["CnnPolicy"]


@for_all_algorithms
def test_policy_subclass_is_used(algo):
    class CustomPolicy(registry.get_algorithm_class(algo).policy_aliases["MlpPolicy"]):
        pass

    assert type(make_small_model(algo, policy=CustomPolicy).learn(20).policy) is CustomPolicy


@for_all_algorithms
def test_sb3_policy_subclass_is_rejected(algo):
    class CustomPolicy(CnnPolicy):
        pass

    with pytest.raises(InputError, match="derive CustomPolicy from"):
        make_small_model(algo, policy=CustomPolicy)
