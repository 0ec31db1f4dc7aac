"""For each wrapper on the allow-list, the score equals that of a reference evaluation loop."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from sb3_paper_algos import DQN2015, evaluate, make
from sb3_paper_algos.serialization import allow_list

VECTOR_SPACE, IMAGE_SPACE = gym.spaces.Box(0, 9, (3,)), gym.spaces.Box(0, 255, (36, 36, 3), np.uint8)
SPACES = {"vector": VECTOR_SPACE, "image": IMAGE_SPACE, "dict": gym.spaces.Dict(a=VECTOR_SPACE, b=VECTOR_SPACE)}


class ScriptedEnv(gym.Env):
    """A fixed 40-step episode. A life is lost every 15 steps, and each reward depends on the action."""

    def __init__(self, space="vector"):
        self.observation_space, self.action_space = copy.deepcopy(SPACES[space]), gym.spaces.Discrete(3)
        self.ale = SimpleNamespace(lives=lambda: 3 - self.step_count // 15)

    def get_action_meanings(self):
        return ["NOOP", "FIRE", "UP"]

    def reset(self, seed=None, options=None):
        super().reset(seed=0)
        self.step_count = 0
        self.observation_space.seed(0)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        reward = 2.0 + int(action) * self.step_count
        return self.observation_space.sample(), reward, self.step_count >= 40, False, {}


gym.register("Scripted-v0", ScriptedEnv)
# Wrapper name -> (observation type, keyword arguments). "atari" is Breakout, and "pixels" is CartPole.
WRAPPER_CASES = {
    "NatureAtari": ("atari", {"screen_size": 36, "noop_max": 0, "max_frames": 500}),
    "Atari2013": ("atari", {"max_frames": 500, "terminal_on_life_loss": True}),
    "EpisodicControlAtari": ("atari", {"screen_size": 36, "noop_max": 0, "max_frames": 500}),
    "AtariPreprocessing": (
        "atari",
        {"screen_size": 36, "noop_max": 0, "terminal_on_life_loss": True, "grayscale_newaxis": True},
    ),
    "RenderedPixels": ("pixels", {"screen_size": 36}),
    "AtariWrapper": ("image", {"screen_size": 36}),
    "ClipReward": ("vector", {"max_reward": 1.0}),
    "ClipRewardEnv": ("vector", {}),
    "DtypeObservation": ("vector", {"dtype": np.float64}),
    "EpisodicLifeEnv": ("vector", {}),
    "FilterObservation": ("dict", {"filter_keys": ["a"]}),
    "FireResetEnv": ("vector", {}),
    "FlattenObservation": ("dict", {}),
    "FrameStackObservation": ("vector", {"stack_size": 2}),
    "GrayscaleObservation": ("image", {}),
    "MaxAndSkipEnv": ("vector", {}),
    "MaxAndSkipObservation": ("vector", {}),
    "NoopResetEnv": ("vector", {}),
    "NormalizeObservation": ("vector", {}),
    "NormalizeReward": ("vector", {}),
    "RescaleObservation": ("vector", {"min_obs": np.float32(-1), "max_obs": np.float32(1)}),
    "ReshapeObservation": ("vector", {"shape": (3, 1)}),
    "ResizeObservation": ("image", {"shape": (40, 40)}),
    "StickyAction": ("vector", {"repeat_action_probability": 0.5}),
    "StickyActionEnv": ("vector", {"action_repeat_probability": 0.5}),
    "TimeAwareObservation": ("vector", {}),
    "TimeFeatureWrapper": ("vector", {}),
    "TimeLimit": ("vector", {"max_episode_steps": 7}),
    "WarpFrame": ("image", {"width": 36, "height": 36}),
    "VecExtractDictObs": ("dict", {"key": "a"}),
    "VecFrameStack": ("vector", {"n_stack": 2}),
    "VecNormalize": ("vector", {}),
    "VecTransposeImage": ("image", {}),
}
PASSTHROUGH_WRAPPERS = (
    "ClipAction",
    "RescaleAction",
    "VecCheckNan",
)  # they do not change observations, rewards or dones
ALLOWED_WRAPPERS = {
    name: cls
    for module in allow_list._ALLOWED_NAMES
    for name in allow_list._list_allowed_names(module)
    if isinstance(cls := allow_list.resolve_name(f"{module}.{name}"), type)
    and issubclass(cls, gym.Wrapper | VecEnvWrapper)
}
TASKS = {
    "atari": ("ALE/Breakout-v5", {"frameskip": 1, "repeat_action_probability": 0.0, "max_episode_steps": 500}),
    "pixels": ("CartPole-v1", {"max_episode_steps": 6}),
}


class RawRewardRecorder(gym.Wrapper):
    def reset(self, **kwargs):
        self.previous_rewards, self.rewards = getattr(self, "rewards", []), []
        return self.env.reset(**kwargs)

    def step(self, action):
        result = self.env.step(action)
        self.rewards.append(float(result[1]))
        return result


def record_observations(model):
    """Replace ``predict`` with a deterministic function, and return the list to which it appends its inputs."""
    observations = []

    def predict(obs, *_, **__):
        observations.append(np.concatenate([np.ravel(leaf) for leaf in obs.values()]) if isinstance(obs, dict) else obs)
        return np.array([int(1000 * np.abs(observations[-1]).sum() + len(observations)) % model.action_space.n]), None

    model.predict = predict
    return observations


def run_episode(model, env):
    obs, done = env.reset(), [False]
    while not done[0]:
        obs, _, done, _ = env.step(model.predict(obs)[0])


@pytest.mark.parametrize("name", sorted(ALLOWED_WRAPPERS.keys() - PASSTHROUGH_WRAPPERS))
def test_score_equals_reference_loop(name):
    cls, (task, kwargs) = ALLOWED_WRAPPERS[name], WRAPPER_CASES[name]
    env_id, env_kwargs = TASKS.get(task, ("Scripted-v0", {"space": task, "max_episode_steps": 50}))
    is_vec = issubclass(cls, VecEnvWrapper)
    is_package_wrapper = name in ("NatureAtari", "Atari2013", "EpisodicControlAtari")
    wrappers = {"env_wrapper": None, "vec_env_wrapper" if is_vec else "env_wrapper": [{cls: kwargs}]}
    given_kwargs = {"max_episode_steps": 500} if is_package_wrapper else env_kwargs
    settings = {"buffer_size": 100, "learning_starts": 100, "policy_kwargs": {"net_arch": [4]}}
    model = make("dqn2015", env_id, seed=0, env_kwargs=given_kwargs, **wrappers, **settings).learn(8)

    recorder = RawRewardRecorder(gym.make(env_id, **env_kwargs))
    full_game_kwargs = {"terminal_on_life_loss": False} if "Atari" in name else {}
    gym_env = recorder if is_vec or name == "EpisodicLifeEnv" else cls(recorder, **kwargs | full_game_kwargs)
    reference = cls(DummyVecEnv([lambda: gym_env]), **kwargs) if is_vec else DummyVecEnv([lambda: gym_env])
    if name == "VecNormalize":
        reference.obs_rms, reference.training = copy.deepcopy(model.env.obs_rms), False
    if name == "NormalizeObservation":
        gym_env.obs_rms, gym_env.update_running_mean = copy.deepcopy(model.env.get_attr("obs_rms")[0]), False
    reference = DQN2015._wrap_env(reference)
    reference.seed(int(np.random.default_rng([0xE7A1, 0]).integers(2**31)))
    expected_observations = record_observations(model)
    run_episode(model, reference)

    bare_envs = [gym.make(env_id, **env_kwargs)] if "Observation" in name or is_vec else []
    for env in (None, model.env, *bare_envs):
        observations = record_observations(model)
        score = evaluate(model, env, episodes=1, epsilon=0.0)
        assert (score.returns, score.lengths) == ([sum(recorder.previous_rewards)], [len(recorder.previous_rewards)])
        np.testing.assert_array_equal(observations, expected_observations)


def create_normalized_env():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))


def create_vec_env(create_env=lambda: gym.make("CartPole-v1")):
    return DummyVecEnv([create_env])


@pytest.fixture
def model():
    env = VecNormalize(VecFrameStack(VecNormalize(create_vec_env(create_normalized_env), clip_obs=1.0), 2))
    return DQN2015("MlpPolicy", env, seed=0, learning_starts=100, buffer_size=100).learn(30)


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: "CartPole-v1",
        lambda: gym.make("CartPole-v1"),
        create_normalized_env,
        lambda: VecFrameStack(create_vec_env(), 2),
        lambda: VecNormalize(VecFrameStack(create_vec_env(), 2)),
        lambda: VecFrameStack(VecNormalize(VecNormalize(create_vec_env())), 2),
        lambda: SubprocVecEnv([create_normalized_env], "fork"),
    ],
)
def test_any_env_yields_training_observations(model, create_env):
    reference = create_vec_env(create_normalized_env)
    reference.envs[0].obs_rms, reference.envs[0].update_running_mean = model.env.get_attr("obs_rms")[0], False
    inner = VecNormalize(reference, training=False, clip_obs=1.0)
    outer = VecNormalize(VecFrameStack(inner, 2), training=False)
    inner.obs_rms, outer.obs_rms = model.env.venv.venv.obs_rms, model.env.obs_rms
    outer.seed(int(np.random.default_rng([0xE7A1, 0]).integers(2**31)))
    expected = record_observations(model)
    run_episode(model, outer)
    observations = record_observations(model)
    evaluate(model, env := create_env(), episodes=1)
    np.testing.assert_array_equal(observations, expected)
    if not isinstance(env, str):
        env.close()


def test_evaluate_restores_passed_env(model):
    env = VecNormalize(create_vec_env(create_normalized_env))
    layers = [env, env.venv.envs[0], env.venv.envs[0].env]
    expected = [dict(vars(layer)) for layer in layers[:2]]
    evaluate(model, env, episodes=1)
    for layer, attributes in zip(layers, expected, strict=False):
        assert vars(layer).keys() == attributes.keys()
        assert all(vars(layer)[name] is attributes[name] for name in ("obs_rms", "epsilon"))
        assert layer.obs_rms.count < 1
    assert env.training and env.norm_reward and layers[1].env is layers[2] and env.reset().shape == (1, 4)


def test_evaluation_in_training_env_leaves_training_unchanged(model):
    expected = copy.deepcopy(vars(model.env.obs_rms)), model.env.get_attr("state")[0].copy()
    evaluate(model, model.env, episodes=2)
    np.testing.assert_equal((vars(model.env.obs_rms), model.env.get_attr("state")[0]), expected)
    assert model.learn(5, reset_num_timesteps=False).num_timesteps > 30
