"""Scaling of the asynchronous workers, and A3C against SB3's A2C with the same network, rollout length and envs."""

from functools import partial

import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from timing import compare_rates, measure_step_rate, select_fastest

from sb3_paper_algos import A3C, Torso2013, make


def time_workers(name, options, build_model, interface, baseline=None):
    one_worker, two_workers = (
        partial(measure_step_rate, build_model(n_workers), options.seconds, 1, warmup_steps=1000)
        for n_workers in (1, 2)
    )
    compare_rates(
        name, {interface: two_workers}, {"one worker": one_worker} | ({"SB3's A2C": baseline} if baseline else {})
    )


def select_fastest_a2c(policy, make_envs, policy_kwargs, options):
    """Return the measurement of A2C with its fastest ``VecEnv`` class and thread count."""
    models = [
        A2C(policy, make_envs(vec_env_class), n_steps=5, policy_kwargs=dict(policy_kwargs))
        for vec_env_class in (DummyVecEnv, SubprocVecEnv)
    ]
    return select_fastest(
        [partial(measure_step_rate, model, options.seconds, threads, 20) for model in models for threads in (1, 2)]
    )


def time_cartpole(name, options):
    policy_kwargs = {"net_arch": [64, 64], "activation_fn": th.nn.Tanh}
    unshared_kwargs = policy_kwargs | {"share_features_extractor": False}  # A2C's MLPs are separate too
    baseline = select_fastest_a2c(
        "MlpPolicy",
        lambda vec_env_class: make_vec_env("CartPole-v1", 2, vec_env_cls=vec_env_class),
        policy_kwargs,
        options,
    )
    build_model = partial(A3C, "MlpPolicy", "CartPole-v1", policy_kwargs=unshared_kwargs)
    time_workers(name, options, lambda n_workers: build_model(n_workers=n_workers), "class", baseline)


def time_pong(name, options):
    env_id, policy_kwargs = "PongNoFrameskip-v4", {"features_extractor_class": Torso2013, "net_arch": []}
    baseline = select_fastest_a2c(
        "CnnPolicy",
        lambda vec_env_class: VecFrameStack(make_atari_env(env_id, 2, vec_env_cls=vec_env_class), 4),
        policy_kwargs,
        options,
    )
    time_workers(name, options, lambda n_workers: make("a3c", env_id, n_workers=n_workers), "make", baseline)


def time_value_method(algo, name, options):
    time_workers(name, options, lambda n_workers: make(algo, "CartPole-v1", n_workers=n_workers), "make")


CASES = {
    "A3C, CartPole": time_cartpole,
    "A3C, Pong": time_pong,
    "Async Q, CartPole": partial(time_value_method, "async_q"),
    "Async Sarsa, CartPole": partial(time_value_method, "async_sarsa"),
    "Async n-step Q, CartPole": partial(time_value_method, "async_nstep_q"),
}
