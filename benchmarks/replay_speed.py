"""DQN and DDPG against SB3 and SBX, with the same network, batch size, update ratio, exploration and logging."""

import importlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from timing import compare_rates, find_trained_model, measure_step_rate, select_fastest

from sb3_paper_algos import NatureAtari, make
from sb3_paper_algos.presets import registry

BASELINES = {"SB3": "stable_baselines3", "SBX": "sbx"}
ALL_INTERFACES = ("class", "make", "command")


@dataclass
class Workload:
    """One benchmark case.

    :param shared_kwargs: SB3's keywords, passed to this package and to the baselines.
    :param extra_kwargs: Keywords passed only to this package.
    :param is_late: Whether to simulate a late stage of training, with a full replay buffer.
    """

    algo: str
    env_id: str
    shared_kwargs: dict
    extra_kwargs: dict = field(default_factory=dict)
    interfaces: tuple = ("class",)
    baselines: tuple = ("SB3",)
    n_envs: int = 1
    normalize: bool = False
    policy: str = "MlpPolicy"
    is_late: bool = False

    def with_kwargs(self, **shared_kwargs):
        return replace(
            self, shared_kwargs=self.shared_kwargs | shared_kwargs, interfaces=("class",), baselines=("SB3",)
        )


def wrap_dict_observation(env):
    subspaces = {name: gym.spaces.Box(-np.inf, np.inf, (2,)) for name in ("cart", "pole")}
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"cart": obs[:2], "pole": obs[2:]}, gym.spaces.Dict(subspaces)
    )


def create_envs(workload, is_baseline):
    if workload.policy == "CnnPolicy" and is_baseline:
        return VecFrameStack(make_atari_env(workload.env_id, workload.n_envs), 4)
    wrapper = {"CnnPolicy": NatureAtari, "MultiInputPolicy": wrap_dict_observation}.get(workload.policy)
    if workload.n_envs == 1 and not workload.normalize:
        return (wrapper or (lambda env: env))(gym.make(workload.env_id))
    envs = make_vec_env(workload.env_id, workload.n_envs, wrapper_class=wrapper)
    return VecNormalize(envs) if workload.normalize else envs


def count_warmup_steps(workload):
    return workload.shared_kwargs["learning_starts"] + 40 * workload.n_envs


def warm_up_model(model, workload, directory):
    model.set_logger(configure(tempfile.mkdtemp(dir=directory), ["csv"]))
    return model.learn(count_warmup_steps(workload))


def create_baseline_model(name, workload, device):
    kwargs = workload.shared_kwargs | {
        "policy_kwargs": dict(workload.shared_kwargs.get("policy_kwargs", {})),
        "device": device,
    }
    envs, library = create_envs(workload, is_baseline=True), importlib.import_module(BASELINES[name])
    if workload.algo != "ddpg2016":
        return library.DQN(workload.policy, envs, seed=0, **kwargs)
    kwargs["policy_kwargs"].setdefault("net_arch", [400, 300])
    noise = NormalActionNoise(np.zeros(envs.action_space.shape), np.full(envs.action_space.shape, 0.2))
    return library.DDPG(workload.policy, envs, seed=0, action_noise=noise, **kwargs)


def measure_command_rate(workload, conf, options):
    command = [sys.executable, "-m", "sb3_paper_algos", "train", "--trust"]
    command += ["--algo", workload.algo, "--env", workload.env_id]
    stopwatch = {
        "timing.Stopwatch": {"first_step": count_warmup_steps(workload), "seconds": options.seconds, "print_rate": True}
    }
    command += ["-conf", conf, "-f", options.directory, "--eval-freq", "-1", "-params", f"callback:{stopwatch}"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])}
    return float(
        subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL).split(b"rate ")[1].split()[0]
    )


def time_workload(workload, name, options):
    settings = workload.shared_kwargs | workload.extra_kwargs | {"device": options.device}
    conf = Path(options.directory, "workload.yml")
    wrapper = {"env_wrapper": ["sb3_paper_algos.NatureAtari"]} if workload.policy == "CnnPolicy" else {}
    conf.write_text(
        yaml.safe_dump({workload.env_id: {"policy": workload.policy, "n_timesteps": 100_000} | wrapper | settings})
    )
    builders = {
        "class": lambda: registry.get_algorithm_class(workload.algo)(
            workload.policy, create_envs(workload, is_baseline=False), seed=0, **settings
        ),
        "make": lambda: make(workload.algo, workload.env_id, seed=0, conf=conf),
    }
    interfaces, baselines = {}, {}
    for interface in workload.interfaces if options.device == "cpu" else ["class"]:
        if interface == "command":
            interfaces[interface] = partial(measure_command_rate, workload, conf, options)
        else:
            model = warm_up_model(builders[interface](), workload, options.directory)
            if workload.is_late:
                simulate_late_training(model, workload, options)
            interfaces[interface] = partial(measure_step_rate, model, options.seconds)
    for baseline in workload.baselines if options.device == "cpu" else ["SB3"]:
        model = warm_up_model(create_baseline_model(baseline, workload, options.device), workload, options.directory)
        if workload.is_late:
            fill_replay(model.replay_buffer)
        thread_counts = {1, th.get_num_threads()} if baseline == "SB3" else {None}
        baselines[baseline] = select_fastest(
            [partial(measure_step_rate, model, options.seconds, threads) for threads in thread_counts]
        )
    compare_rates(name, interfaces, baselines)


def fill_replay(replay):
    """Fill the replay buffer to capacity by repeating the stored transitions."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        column = getattr(replay, name)
        column[:] = np.resize(column[: replay.pos], column.shape)
    replay.full = True


def simulate_late_training(model, workload, options):
    """Fill the replay buffer, and load the weights and optimizer state of the ``--trained`` model, if any."""
    fill_replay(model.replay_buffer)
    if path := find_trained_model(options, workload.env_id):
        model.set_parameters(path)


DQN_KWARGS = {"exploration_initial_eps": 0.1, "exploration_final_eps": 0.1, "buffer_size": 100_000}
# After this warm-up the replay buffer exceeds the CPU caches.
PONG = Workload("dqn2015", "PongNoFrameskip-v4", DQN_KWARGS | {"learning_starts": 2000}, policy="CnnPolicy")
CARTPOLE = Workload("dqn2015", "CartPole-v1", DQN_KWARGS | {"learning_starts": 500, "train_freq": 1, "batch_size": 64})
ZOO = CARTPOLE.with_kwargs(
    train_freq=256, gradient_steps=128, target_update_interval=10, policy_kwargs={"net_arch": [256, 256]}
)
ZOO.extra_kwargs = {
    "max_grad_norm": 10.0,
    "policy_kwargs": {"net_arch": [256, 256], "optimizer_class": "sb3_paper_algos.Adam"},
}
CHEETAH = Workload("ddpg2016", "HalfCheetah-v5", {"learning_starts": 100, "batch_size": 64})
WORKLOADS = {
    "DQN, Pong": replace(PONG, interfaces=ALL_INTERFACES),
    "DQN, Pong, compressed replay": replace(PONG, extra_kwargs={"replay_buffer_kwargs": {"compress": True}}),
    "DQN, Breakout": replace(PONG, env_id="BreakoutNoFrameskip-v4"),
    "DQN, Seaquest": replace(PONG, env_id="SeaquestNoFrameskip-v4"),
    "DQN, Enduro": replace(PONG, env_id="EnduroNoFrameskip-v4"),
    "DQN, Q*bert, batch 256, 16 envs": replace(
        PONG.with_kwargs(batch_size=256), env_id="QbertNoFrameskip-v4", n_envs=16
    ),
    "DQN, CartPole, 64-64": replace(CARTPOLE, interfaces=ALL_INTERFACES, baselines=tuple(BASELINES)),
    "DQN, CartPole, RL Zoo's settings": replace(ZOO, interfaces=ALL_INTERFACES, baselines=tuple(BASELINES)),
    "DQN, Acrobot, 16-16, batch 32": replace(
        CARTPOLE.with_kwargs(batch_size=32, policy_kwargs={"net_arch": [16, 16]}), env_id="Acrobot-v1"
    ),
    "DQN, CartPole, 1024-1024, batch 512": CARTPOLE.with_kwargs(
        batch_size=512, policy_kwargs={"net_arch": [1024, 1024]}
    ),
    "DQN, CartPole, 16 envs": replace(CARTPOLE, n_envs=16),
    "DQN, CartPole, Dict observations": replace(CARTPOLE, policy="MultiInputPolicy"),
    "DQN, CartPole, VecNormalize": replace(CARTPOLE, normalize=True),
    "DQN, CartPole, late": replace(CARTPOLE.with_kwargs(buffer_size=1_000_000), is_late=True),
    "Double DQN, CartPole": replace(CARTPOLE, algo="double_dqn"),
    "DQN 2013, CartPole": replace(CARTPOLE, algo="dqn2013"),
    "DDPG, HalfCheetah": replace(CHEETAH, interfaces=ALL_INTERFACES),
    "DDPG, HalfCheetah, late": replace(CHEETAH, is_late=True),
    "DDPG, Hopper": replace(CHEETAH, env_id="Hopper-v5"),
    "DDPG, Ant": replace(CHEETAH, env_id="Ant-v5"),
    "DDPG, Humanoid": replace(CHEETAH, env_id="Humanoid-v5"),
    "DDPG, Humanoid, late": replace(CHEETAH.with_kwargs(buffer_size=300_000), env_id="Humanoid-v5", is_late=True),
    "DDPG without batch norm, HalfCheetah": replace(
        CHEETAH, extra_kwargs={"batch_norm": False}, baselines=tuple(BASELINES)
    ),
    "DDPG, Walker2d, batch 512, 8 envs": replace(
        CHEETAH.with_kwargs(batch_size=512, learning_starts=600), env_id="Walker2d-v5", n_envs=8
    ),
    "DDPG, Pendulum, 64-64": replace(CHEETAH.with_kwargs(policy_kwargs={"net_arch": [64, 64]}), env_id="Pendulum-v1"),
}
CASES = {name: partial(time_workload, workload) for name, workload in WORKLOADS.items()}
