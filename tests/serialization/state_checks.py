"""Helpers for the tests of env state."""

import json

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_paper_algos.serialization.env_state import capture_env, restore_env, track_env
from sb3_paper_algos.serialization.json_codec import Decoder, Encoder


class ScriptedEnv(gym.Env):
    """Subclasses define their state in ``__init__``, and ``advance(action)``, which returns the observed number."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(1), {}

    def step(self, action):
        self.step_count += 1
        return np.array([float(self.advance(int(action)))]), 0.0, False, self.step_count >= 7, {}


def round_trip(state):
    """Encode ``state`` as JSON, and return the result of decoding it without trust."""
    arrays = []
    text = json.dumps(Encoder(lambda array: arrays.append(array.copy()) or len(arrays) - 1).encode(state))
    return Decoder(arrays.__getitem__, trust=False).decode(json.loads(text))


def start_env(factory, seed=0):
    """Create, seed, reset and track a VecEnv, as the start of training does."""
    env = factory()
    if isinstance(env, gym.Env):
        gym_env = env
        env = DummyVecEnv([lambda: gym_env])
    env.seed(seed)
    env.reset()
    track_env(env)
    return env


def run_steps(env, step_count, seed=0):
    """Take random actions, and return the bytes of the observations, rewards and done flags."""
    space = gym.vector.utils.batch_space(env.action_space, env.num_envs)
    space.seed(seed)
    return [[np.asarray(array).tobytes() for array in env.step(space.sample())[:3]] for _ in range(step_count)]


def assert_resumes_exactly(factory, step_count=10, before_capture=None, trust=False):
    """Compare a restored env with an uninterrupted one for ``step_count`` steps. Returns the restored env."""
    uninterrupted = start_env(factory)
    run_steps(uninterrupted, step_count)
    if before_capture is not None:
        before_capture(uninterrupted)
    state = round_trip(capture_env(uninterrupted))
    assert state["missed"] == []
    expected = run_steps(uninterrupted, step_count, seed=1)
    uninterrupted.close()
    resumed = start_env(factory)
    restore_env(resumed, state, trust)
    assert run_steps(resumed, step_count, seed=1) == expected
    return resumed
