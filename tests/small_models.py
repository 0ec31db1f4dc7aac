"""Small envs and models for the tests."""

import copy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces

from sb3_paper_algos.presets import registry

IMAGE_SPACE = spaces.Box(0, 255, (40, 40, 3), np.uint8)
VECTOR_SPACE = spaces.Box(-1, 1, (3,), np.float32)
SMALL_SETTINGS = {
    "dqn2013": {"learning_starts": 10, "batch_size": 8, "held_out_states": 8},
    "dqn2015": {"learning_starts": 10, "batch_size": 8, "held_out_states": 8, "target_update_interval": 20},
    "double_dqn": {"learning_starts": 10, "batch_size": 8, "held_out_states": 8, "target_update_interval": 20},
    "gorila": {"n_workers": 1, "n_shards": 2, "train_freq": 4, "learning_starts": 10, "batch_size": 8}
    | {"held_out_states": 8, "target_interval_updates": 5},
    "mfec": {"k": 2},
    "dsr": {
        **{"learning_starts": 10, "batch_size": 8, "target_update_interval": 20},
        **{"reward_interval_steps": 16, "reward_updates": 4, "policy_kwargs": {"feature_size": 6, "head_arch": [8]}},
    },
    **{algo: {"n_workers": 1, "learning_rate": 7e-4} for algo in ("async_q", "async_sarsa", "async_nstep_q", "a3c")},
    "ddpg2016": {"batch_size": 8, "policy_kwargs": {"net_arch": [16, 12]}},
}


class RandomEnv(gym.Env):
    """Random observations and rewards. Episodes end alternately by truncation and by termination."""

    def __init__(self, observation_space=VECTOR_SPACE, action_space=None, length=7):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space or spaces.Discrete(3)
        self.length, self.episodes, self.actions = length, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.steps += 1
        is_done = self.steps == self.length
        self.episodes += is_done
        reward = float(3 * self.np_random.normal())
        return (
            self.observation_space.sample(),
            reward,
            is_done and self.episodes % 2 == 0,
            is_done and self.episodes % 2 == 1,
            {"is_success": reward > 0},
        )


def make_action_space(algo):
    is_continuous = spaces.Discrete not in registry.get_algorithm_class(algo).action_spaces
    return spaces.Box(np.float32([-1, 2]), np.float32([3, 2.5])) if is_continuous else spaces.Discrete(3)


def make_random_env(algo, observation_space=VECTOR_SPACE):
    return RandomEnv(observation_space, make_action_space(algo))


def make_small_model(algo, env=None, policy="MlpPolicy", **settings):
    """Create a model of ``algo`` that starts updating within a few dozen steps."""
    return registry.get_algorithm_class(algo)(
        policy, env or make_random_env(algo), **{"seed": 0} | SMALL_SETTINGS[algo] | settings
    )


def get_weights(model):
    return {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}


def is_bitwise_equal(first, second):
    return first.keys() == second.keys() and all(th.equal(first[name], second[name]) for name in first)


def get_traced_functions(model):
    """Return the traced functions of the model's updates, followed by those of its acting."""
    updates = (
        [model._traced_update]
        if hasattr(model, "_traced_update")
        else [traced_function for _, traced_function in model._traced_updates.values()]
    )
    return updates + [traced_function for _, traced_function in model.policy.inference._traced_functions.values()]
