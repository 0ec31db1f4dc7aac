"""With user-defined wrappers, ``evaluate`` reproduces the training observations or reports the difference."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecNormalize

from sb3_paper_algos import DQN2015, evaluate, make
from sb3_paper_algos.errors import InputError

pytestmark = pytest.mark.filterwarnings("error:The evaluation env differs")


class CountingEnv(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return np.float32([100]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([100 + self.step_count]), 1.0, self.step_count == 3, False, {}


class RunningCenter(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = RunningMeanStd(shape=(1,))

    def observation(self, obs):
        self.moments.update(obs[None])
        return np.float32(obs - self.moments.mean)


class RunningMaximum(gym.ObservationWrapper):
    def observation(self, obs):
        self.maximum = np.maximum(obs, getattr(self, "maximum", obs))
        return obs / self.maximum


class Scale(gym.Wrapper):
    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs / 100, *rest


class VecScale(VecEnvWrapper):
    def reset(self):
        return self.venv.reset() / 100

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return obs / 100, *rest


class VecCenter(VecNormalize):
    def __init__(self, venv, factor):
        super().__init__(venv)
        self.factor = factor

    def _normalize_obs(self, obs, obs_rms):
        return self.factor * (obs - obs_rms.mean)


class Center(gym.wrappers.NormalizeObservation):
    def observation(self, obs):
        super().observation(obs)
        return np.float32(obs - self.obs_rms.mean)


def create_vec_env():
    return DummyVecEnv([CountingEnv])


def train_model(env):
    return DQN2015("MlpPolicy", env, seed=0, learning_starts=100, buffer_size=100).learn(8)


def reload_model(model, directory):
    model.save(directory / "model.zip")
    return DQN2015.load(directory / "model.zip")


def collect_observations(model, env):
    observations = []
    model.predict = lambda obs, *_, **__: (observations.append(obs.item()) or np.zeros(1, int), None)
    evaluate(model, env, episodes=1)
    return observations


def test_set_env_keeps_training_statistics():
    model = train_model(env := VecNormalize(create_vec_env()))
    model.set_env(create_vec_env())
    assert collect_observations(model, CountingEnv()) == pytest.approx(env.normalize_obs(np.arange(100, 103)))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_custom_normalizer_gets_frozen_training_moments(is_loaded, tmp_path):
    model, evaluation_env = train_model(env := RunningCenter(CountingEnv())), RunningCenter(CountingEnv())
    model = reload_model(model, tmp_path) if is_loaded else model
    assert collect_observations(model, evaluation_env) == pytest.approx(np.arange(100, 103) - env.moments.mean)
    assert evaluation_env.moments.count < 1


def test_different_array_in_observation_wrapper_warns():
    with pytest.warns(UserWarning, match="RunningMaximum.maximum differs from its training value"):
        evaluate(train_model(RunningMaximum(CountingEnv())), RunningMaximum(CountingEnv()), episodes=1)


@pytest.mark.parametrize(("cls", "create_env"), [(Scale, CountingEnv), (VecScale, create_vec_env)])
def test_custom_wrapper_warns_only_if_missing(cls, create_env):
    model = train_model(cls(create_env()))
    evaluate(model, cls(create_env()), episodes=1)
    with pytest.warns(UserWarning, match=f"lacks the wrapper {cls.__name__}"):
        evaluate(model, CountingEnv(), episodes=1)


@pytest.mark.parametrize("create_evaluation_env", [CountingEnv, lambda: VecNormalize(create_vec_env())])
@pytest.mark.parametrize(
    ("create_env", "factor"), [(lambda: VecCenter(create_vec_env(), 3), 3), (lambda: Center(CountingEnv()), 1)]
)
def test_normalizer_subclass_formula_is_applied(create_env, factor, create_evaluation_env):
    model = train_model(env := create_env())
    expected = factor * (np.arange(100, 103) - env.obs_rms.mean)
    assert collect_observations(model, create_evaluation_env()) == pytest.approx(expected)


def test_loaded_model_rejects_env_without_normalizer_subclass(tmp_path):
    model = reload_model(train_model(VecCenter(create_vec_env(), 3)), tmp_path)
    with pytest.raises(InputError, match="lacks the training env's wrapper VecCenter"):
        evaluate(model, CountingEnv(), episodes=1)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_default_env_is_rejected_after_training_in_different_env(is_loaded, tmp_path):
    model = make("dqn2015", "CartPole-v1", seed=0, buffer_size=100)
    model.set_env(gym.make("CartPole-v1", max_episode_steps=3))
    model.learn(4)
    with pytest.raises(InputError, match=r"trained in CartPole-v1 \(max_episode_steps=3\); pass env"):
        evaluate(reload_model(model, tmp_path) if is_loaded else model, episodes=1)


def test_default_env_is_accepted_after_training_in_equal_env():
    model = make("dqn2015", "CartPole-v1", seed=0, buffer_size=100)
    model.set_env(gym.make("CartPole-v1"))
    assert evaluate(model.learn(4), episodes=1) == evaluate(model, "CartPole-v1", episodes=1)
